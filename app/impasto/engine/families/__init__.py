"""One module for each family, named as its spec file, with a `FAMILY` class."""

import importlib

from impasto.catalog.model_folder import ModelFolder
from impasto.engine.families.base import Family
from impasto.settings.model import Settings


def family_for(model: ModelFolder, settings: Settings) -> Family:
    module = importlib.import_module(f"{__name__}.{model.spec.name.replace('-', '_')}")
    cls: type[Family] = module.FAMILY
    return cls(model, settings)
