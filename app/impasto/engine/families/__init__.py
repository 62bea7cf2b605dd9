"""One module for each family, named as its data folder, with a `FAMILY` class."""

import importlib

from impasto.engine.families.base import Family
from impasto.models.folder import ModelFolder
from impasto.settings.resolved import ResolvedSettings


def family_for(model: ModelFolder, settings: ResolvedSettings) -> Family:
    module = importlib.import_module(f"{__name__}.{model.spec.name.replace('-', '_')}")
    cls: type[Family] = module.FAMILY
    return cls(model, settings)
