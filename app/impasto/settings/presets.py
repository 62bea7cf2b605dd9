"""Ready-made layers of settings: the built-in purposes, and the user's own TOML files."""

import functools
import tomllib
from dataclasses import dataclass
from pathlib import Path

import tomlkit

from impasto.settings.config_file import FORMAT
from impasto.settings.overrides import Overrides, build_settings, require_unicode
from impasto_resources import RESOURCES
from impasto_system.files import write_atomically
from impasto_system.home import data_folder


@dataclass(frozen=True)
class Purpose:
    title: str
    summary: str
    advice: str
    rank_factor: float
    settings: Overrides
    plain_prompt: str
    scenes: dict[str, str]


@functools.cache
def purposes() -> dict[str, Purpose]:
    tables = tomllib.loads((RESOURCES / "purposes.toml").read_text(encoding="utf-8"))
    return {name: Purpose(**table) for name, table in tables.items()}


def presets_folder() -> Path:
    return data_folder() / "presets"


def saved_presets() -> list[Path]:
    return sorted(presets_folder().glob("*.toml"), key=lambda path: path.stem.casefold())


def write_preset(path: Path, layer: Overrides) -> None:
    """Only what `layer` sets, so that the rest stays Impasto's to choose."""
    settings = build_settings(layer)
    require_unicode(settings)
    chosen = settings.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    write_atomically(path, tomlkit.dumps({"format": FORMAT} | chosen))


_BY_OPTIMIZER = {
    # The decay makes up for its lower rate.
    "lion": {"beta2": 0.99, "weight_decay": 0.05},
    "prodigy": {"beta2": 0.99},
}


def defaults_for(method: str, optimizer: str) -> Overrides:
    layer: Overrides = {"train": dict(_BY_OPTIMIZER.get(optimizer, {}))}
    if method == "embedding":
        # Zero is no neutral value for a word's vectors, as it is for an adapter.
        layer["train"]["weight_decay"] = 0.0
    # Each checkpoint is as large as the model.
    return layer | ({"save": {"keep": 1}} if method == "full" else {})
