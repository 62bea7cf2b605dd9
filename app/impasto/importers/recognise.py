"""Tells whose config a file is, and converts it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from impasto.importers import ai_toolkit, kohya, kohya_gui, onetrainer
from impasto.importers.conversion import Conversion, Here
from impasto.importers.files import read_document
from impasto.importers.folders import settle_folders
from impasto.settings.schema import Settings
from impasto_system.errors import Refused
from impasto_system.paths import quoted

_CONVERTERS = {
    "sd-scripts": kohya.convert,
    "kohya_ss": kohya_gui.convert,
    "OneTrainer": onetrainer.convert,
    "ai-toolkit": ai_toolkit.convert,
}
_KOHYA_KEYS = {kohya.MODEL, "network_module", "network_dim", "optimizer_type", "train_batch_size"}
_ONETRAINER_KEYS = {"base_model_name", "training_method", "concept_file_name"}


def convert_file(
    path: Path, identify: Callable[[str], str | None], here: Here | None = None
) -> Conversion:
    document = read_document(path)
    conversion = Conversion(path, identify, _tool(path, document), here=here)
    _CONVERTERS[conversion.tool](conversion, document)
    settle_folders(conversion)
    return conversion


def refuse_if_foreign(path: Path) -> None:
    """For a file that was given as one of our own."""
    try:
        tool = _tool(path, read_document(path))
    except Refused:
        return
    raise Refused(
        f"{path.name} is a config of {tool}.",
        f"`impasto import {quoted(path)} --out CONFIG` makes one of Impasto's from it.",
    )


def _tool(path: Path, document: Any) -> str:
    top = set(document) if isinstance(document, dict) else set()
    is_toml = path.suffix.lower() == ".toml"
    if {"job", "config"} <= top:
        return "ai-toolkit"
    if top & _ONETRAINER_KEYS:
        return "OneTrainer"
    if top & _KOHYA_KEYS and not is_toml:
        return "kohya_ss"
    keys = top.union(*(document[key] for key in top if isinstance(document[key], dict)))
    if {"settings", "folders"} <= top:
        cause = f"{path.name} holds the defaults of kohya_ss's window, and describes no run."
        raise Refused(cause, "Name a JSON file that was saved from that window.")
    if "dit" in keys:
        cause = f"{path.name} is for musubi-tuner, whose files are not read."
        raise Refused(cause, "Choose its model and folders with --model and --data.")
    if keys & _KOHYA_KEYS or "datasets" in top:
        return "sd-scripts"
    if top and top <= {"format", *Settings.model_fields} and is_toml:
        raise Refused(f"{path.name} is an Impasto config already.", "Give it to `impasto train`.")
    raise Refused(
        f"{path.name} is not a training config of {', '.join(_CONVERTERS)}.",
        "Name the main config. Its data set, concepts and samples are found from there.",
    )
