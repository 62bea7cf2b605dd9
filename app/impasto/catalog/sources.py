"""From what the user named (a catalog name, a hub id, a folder or a file) to a model folder."""

import difflib
import re
from pathlib import Path

from impasto.catalog import hub
from impasto.catalog.families import catalog_models
from impasto.catalog.model_folder import ModelFolder
from impasto.catalog.single_file import open_checkpoint
from impasto_common.errors import Refused
from impasto_common.progress import SILENT, Reporter


def normalise_source(source: str) -> str:
    """An absolute path or a hub id: a name that means the same from any working folder."""
    path = Path(source).expanduser()
    # A run or data folder that happens to be called "sdxl" must not hide the catalog's model.
    if source.lower() in catalog_models() and not (path / "model_index.json").exists():
        return catalog_models()[source.lower()].hub_id
    if path.exists():
        return str(path.absolute())
    hub_id = source.removeprefix("https://huggingface.co/").rstrip("/")
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", hub_id, re.ASCII):
        return hub_id
    nearest = difflib.get_close_matches(source.lower(), catalog_models(), n=1)
    raise Refused(
        f"The model {source} was not found.",
        "".join(f"Did you mean {name}? " for name in nearest)
        + f"Name a file, a folder, a Hugging Face id or one of {', '.join(catalog_models())}.",
    )


def describe_model(source: str) -> ModelFolder:
    """The model's index and configs. Of a hub model nothing else is downloaded yet."""
    source = normalise_source(source)
    if Path(source).is_file():
        model = open_checkpoint(Path(source))
    elif Path(source).is_absolute():
        model = ModelFolder.open(Path(source))
        model.check_complete()
    else:
        model = hub.fetch_description(source)
    model.check_supported()
    return model


def fetch_model(source: str, reporter: Reporter = SILENT) -> ModelFolder:
    """The whole model, downloaded first if need be."""
    source = normalise_source(source)
    model = describe_model(source)
    return model if Path(source).is_absolute() else hub.fetch_weights(source, model, reporter)
