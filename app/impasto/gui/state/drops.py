"""Sorts what is dropped onto the window by what it is."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from impasto.dataset.folders.archives import is_zip
from impasto.dataset.media.formats import names_media
from impasto.importers.recognise import refuse_if_foreign
from impasto.models.folder import INDEXES
from impasto_system.errors import Refused
from impasto_system.files import explaining_paths

_CONFIGS = (".toml", ".json", ".yaml", ".yml")
_WHAT_TO_DROP = "Drop a folder, pictures, a zip, a config, a run, a project or a .safetensors LoRA."


@dataclass
class Drop:
    # Each may be a data set, a run or a project.
    folders: list[Path] = field(default_factory=list)
    # The folders that hold the dropped pictures and clips.
    picture_folders: list[Path] = field(default_factory=list)
    zips: list[Path] = field(default_factory=list)
    adapters: list[Path] = field(default_factory=list)
    own_config: Path | None = None
    foreign_config: Path | None = None


def sort_drop(paths: Sequence[Path]) -> Drop:
    """Sort the paths, or raise Refused. Other files beside usable ones, such as captions, pass."""
    drop, configs = Drop(), []
    for path in paths:
        with explaining_paths():
            path.stat()
        if any((path / name).is_file() for name in INDEXES):
            raise Refused(f"{path.name} is a base model.", "Choose it as the Train page's model.")
        if path.is_dir():
            drop.folders.append(path)
        elif names_media(path.name):
            drop.picture_folders.append(path.parent)
        elif is_zip(path):
            drop.zips.append(path)
        elif path.suffix.lower() == ".safetensors":
            drop.adapters.append(path)
        elif path.suffix.lower() in _CONFIGS:
            configs.append(path)
    drop.picture_folders = list(dict.fromkeys(drop.picture_folders))
    if drop == Drop() and not configs:
        raise Refused(f"Impasto cannot open {paths[0].name}.", _WHAT_TO_DROP)
    return _as_config(configs) if drop == Drop() else drop


def _as_config(configs: list[Path]) -> Drop:
    if len(configs) > 1:
        raise Refused("Only one config can be opened at a time.", "Drop the main one alone.")
    return Drop(own_config=configs[0]) if _is_own(configs[0]) else Drop(foreign_config=configs[0])


def _is_own(config: Path) -> bool:
    try:
        refuse_if_foreign(config)
    except Refused:
        return False
    return config.suffix.lower() == ".toml"
