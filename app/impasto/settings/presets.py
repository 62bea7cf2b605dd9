"""Ready-made overrides: the built-in purposes and defaults, and the user's own TOML files."""

import functools
import math
import tomllib
from dataclasses import dataclass
from pathlib import Path

from impasto.settings.clip_lengths import ClipLengths
from impasto.settings.config_file import write_config
from impasto.settings.overrides import Overrides, build_settings, merge
from impasto_resources import RESOURCES
from impasto_system.home import data_folder

_BY_OPTIMIZER = {
    # Lion needs more weight decay to make up for its lower learning rate.
    "lion": {"train": {"beta2": 0.99, "weight_decay": 0.05}},
    "prodigy": {"train": {"beta2": 0.99}},
}
_BY_METHOD: dict[str, Overrides] = {
    # Decay towards zero is neutral for an adapter, but not for an embedding.
    "embedding": {"train": {"weight_decay": 0.0}},
    # Each checkpoint is as large as the model.
    "full": {"save": {"keep": 1}},
}


@dataclass(frozen=True)
class Purpose:
    title: str
    summary: str
    advice: str
    rank_factor: float
    settings: Overrides
    plain_prompt: str
    scenes: dict[str, str]
    frames_factor: float = 1

    def data_for(self, usual: Overrides, lengths: ClipLengths) -> Overrides:
        """Lengthen a video recipe's clips, and shrink them so that a step has no more tokens."""
        if "frames" not in usual or self.frames_factor == 1:
            return usual
        side = usual["resolution"] / math.sqrt(self.frames_factor)
        frames = lengths.at_most(round((usual["frames"] - 1) * self.frames_factor / 8) * 8 + 1)
        return usual | {"frames": frames, "resolution": max(32, int(side) // 32 * 32)}


@functools.cache
def purposes() -> dict[str, Purpose]:
    tables = tomllib.loads((RESOURCES / "purposes.toml").read_text(encoding="utf-8"))
    return {name: Purpose(**table) for name, table in tables.items()}


def presets_folder() -> Path:
    return data_folder() / "presets"


def saved_presets() -> list[Path]:
    return sorted(presets_folder().glob("*.toml"), key=lambda path: path.stem.casefold())


def write_preset(path: Path, overrides: Overrides) -> None:
    """Write only what `overrides` sets, so that the rest stays Impasto's to choose."""
    write_config(path, build_settings(overrides), only_given=True)


def defaults_for(method: str, optimizer: str) -> Overrides:
    """Return the defaults that differ from the schema's for this method and optimizer."""
    return merge(_BY_OPTIMIZER.get(optimizer, {}), _BY_METHOD.get(method, {}))
