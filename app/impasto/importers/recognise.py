"""Recognises which trainer a config file is for."""

from pathlib import Path
from typing import Any

from impasto.importers.files import read_document
from impasto.settings.schema import Settings
from impasto_system.actions import action
from impasto_system.errors import Refused

_KOHYA_KEYS = {
    "pretrained_model_name_or_path", "network_module", "network_dim", "optimizer_type",
    "train_batch_size",
}  # fmt: skip
_MUSUBI_DATA_KEYS = {"image_directory", "image_jsonl_file", "video_directory", "video_jsonl_file"}


def recognise_tool(path: Path, document: Any) -> str:
    """Name the trainer that a config is for. Raises Refused if it is none that can be imported."""
    top = set(document) if isinstance(document, dict) else set()
    is_toml = path.suffix.lower() == ".toml"
    if {"job", "config"} <= top:
        return "ai-toolkit"
    if top & {"base_model_name", "training_method", "concept_file_name"}:
        return "OneTrainer"
    if top & _KOHYA_KEYS and not is_toml:
        return "kohya_ss"
    keys = top.union(*(document[key] for key in top if isinstance(document[key], dict)))
    if {"settings", "folders"} <= top:
        cause = f"{path.name} holds the defaults of kohya_ss's window, and describes no run."
        raise Refused(cause, "Name a JSON file that was saved from that window.")
    if keys & {"dit", "dit_high_noise"} or is_musubi_data_set(document):
        return "musubi-tuner"
    if keys & _KOHYA_KEYS or "datasets" in top:
        return "sd-scripts"
    if top and top <= {"format", *Settings.model_fields} and is_toml:
        cause = f"{path.name} is an Impasto config already."
        raise Refused(cause, "", action("use it", "train", path))
    raise Refused(
        f"{path.name} is not a training config of sd-scripts, kohya_ss, musubi-tuner, OneTrainer "
        "or ai-toolkit.",
        "Name the main config. Its data set, concepts and samples are found from there.",
    )


def is_musubi_data_set(document: Any) -> bool:
    data_sets = document.get("datasets") if isinstance(document, dict) else None
    tables = data_sets if isinstance(data_sets, list) else ()
    return any(isinstance(each, dict) and _MUSUBI_DATA_KEYS & set(each) for each in tables)


def refuse_if_foreign(path: Path) -> None:
    """Refuse another trainer's config that was given as one of our own."""
    try:
        tool = recognise_tool(path, read_document(path))
    except Refused:
        return
    convert = action("make one of Impasto's from it", "import", path, "--out", "CONFIG")
    raise Refused(f"{path.name} is a config of {tool}.", "", convert)
