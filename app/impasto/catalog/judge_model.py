"""Finds the model that judges likeness, and downloads it the first time."""

import functools
from pathlib import Path

import huggingface_hub

from impasto.catalog import resumable
from impasto.catalog.token import token_for_downloads
from impasto_common.progress import Reporter

_FILES = ("model.safetensors", "config.json")
_STAGE = "Downloading the model that judges likeness"


def fetch_judge_model(name: str, reporter: Reporter) -> Path | None:
    """Return its folder, or None for "none". What is in the cache is used with no network."""
    if name == "none":
        return None
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    for file in _FILES:
        if not isinstance(huggingface_hub.try_to_load_from_cache(name, file), str):
            report = functools.partial(reporter.progress, _STAGE)
            resumable.download(name, file, token_for_downloads(), report)
    return Path(huggingface_hub.hf_hub_download(name, _FILES[0], local_files_only=True)).parent
