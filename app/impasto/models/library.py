"""The folders in which the user keeps models, and the files in them."""

# ruff: noqa: PTH110, PTH111, PTH112 (unlike pathlib, os.path never raises for a forbidden folder)

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from os.path import exists, expanduser, expandvars, isdir, realpath
from pathlib import Path
from typing import Any

from impasto.models.folder import INDEXES
from impasto.models.names import FILE_ENDINGS, SHARD
from impasto.settings.config_file import read_text
from impasto_system.actions import action
from impasto_system.errors import Refused
from impasto_system.home import data_folder
from impasto_system.paths import can_be_path
from impasto_system.store import DamagedStore, Store
from impasto_system.yaml_text import load_yaml

_SUFFIXES = (*FILE_ENDINGS, ".ckpt")
# What ComfyUI, Forge and their like call the folders of a model's parts.
_PART_FOLDERS = {"vae", "text_encoders", "text_encoder", "textencoders", "clip", "clip_vision"}
# These can hold thousands of files, and none is a model.
_SKIPPED = {"lora", "loras", "lycoris", "embeddings", "controlnet", "site-packages", "__macosx"}
# From models/diffusion_models/MAKER/MODEL up to models.
_LEVELS_UP = 4
# The kinds of folder in extra_model_paths.yaml. Its others hold adapters, upscalers and the like.
_EXTRA_MODELS = ("checkpoints", "diffusion_models", "unet", "diffusers")
_EXTRA_PARTS = ("vae", "text_encoders", "clip", "clip_vision")


@dataclass(frozen=True)
class _ExtraPaths:
    """The folders that ComfyUI shares with other programs, by its extra_model_paths.yaml."""

    models: list[Path] = field(default_factory=list)
    parts: list[Path] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def library_folders() -> list[Path]:
    def parse(stored: dict[str, Any]) -> list[Path]:
        if not all(can_be_path(each) and Path(each).is_absolute() for each in stored["folders"]):
            raise ValueError("These are not folders.")
        return [Path(folder) for folder in stored["folders"]]

    try:
        return _store().read(parse) or []
    except (DamagedStore, OSError) as error:
        cause = f"The list of model folders, {_store().path}, is damaged."
        raise Refused(cause, "Delete it, and add the folders again.") from error


def add_folder(folder: Path) -> Path:
    folder = folder.expanduser().resolve()
    if not folder.is_dir():
        cause = f"There is no folder {folder}."
        raise Refused(cause, "Name the folder of ComfyUI or Forge, or any that holds models.")
    _store().write({"folders": [*map(str, dict.fromkeys([*library_folders(), folder]))]})
    return folder


def remove_folder(folder: Path) -> None:
    """Take a folder off the list. Nothing on disk is touched."""
    folder, folders = folder.expanduser().resolve(), library_folders()
    if folder not in folders:
        raise Refused(f"{folder} is not in the library.", "", action("list its folders", "models"))
    _store().write({"folders": [str(each) for each in folders if each != folder]})


def files_in(folders: Iterable[Path]) -> list[Path]:
    """List weight files and diffusers folders at any depth, once each however they are linked."""
    seen: set[Path] = set()
    places = (place for folder in folders for place in _model_folders(folder))
    return [file for place in places for file in _walk(place, seen)]


def files_called(name: str) -> list[Path]:
    """Search the library for a name, with or without its extension and in any case."""
    files = files_in(library_folders())
    return [f for f in files if name.casefold() in (f.name.casefold(), f.stem.casefold())]


def only_file_called(name: str) -> Path | None:
    match files_called(name):
        case [first, second, *_]:
            cause = f"Several files in the library are called {name}: {first} and {second}."
            raise Refused(cause, "Give the whole path.")
        case found:
            return next(iter(found), None)


def locate(name: str | Path) -> Path:
    """Return the path as it is given, or failing that the library's file of that name."""
    path = Path(name).expanduser().absolute()
    return path if exists(path) else only_file_called(str(name)) or path


def files_near(place: Path) -> list[Path]:
    """List the files beside a model, and in ComfyUI's or Forge's VAE and text encoder folders."""
    beside = [each for each in _children(place) if each.suffix.lower() in _SUFFIXES]
    folders = [
        folder
        for parent in (place, *place.parents)[:_LEVELS_UP]
        for folder in _children(parent)
        if folder.name.lower() in _PART_FOLDERS
    ]
    for parent in (place, *place.parents)[: _LEVELS_UP + 1]:
        folders += _read_extra_paths(parent).parts
    return [*files_in(folders), *beside]


def holds_models(folder: Path) -> bool:
    """Tell whether a folder is a collection of models, looking no deeper than ComfyUI would."""
    if any((folder / name).is_file() for name in INDEXES):
        return False
    # A diffusers folder that has lost its index has a config beside each file of weights.
    places = (folder, *_children(folder))
    files = (f for p in places if not exists(p / "config.json") for f in _children(p))
    return bool(_installation_in(folder)) or any(f.suffix.lower() in _SUFFIXES for f in files)


def problems() -> list[str]:
    """Say why the library may lack models that ComfyUI has."""
    return [problem for folder in library_folders() for problem in _extra_paths(folder).problems]


def comfyui_loras(chosen: Path) -> Path:
    """Find ComfyUI's `loras` folder, given that folder or one above it."""
    if chosen.name.lower() == "loras" and chosen.is_dir():
        return chosen
    for below in ("loras", "models/loras", "ComfyUI/models/loras"):
        if (chosen / below).is_dir():
            return chosen / below
    raise Refused(
        f"{chosen} has no models/loras folder.", "Choose the folder that ComfyUI is installed in."
    )


def _store() -> Store:
    return Store(data_folder() / "library.json")


def _installation_in(folder: Path) -> Path | None:
    """Return ComfyUI's or Forge's own folder, if this is one or a portable build around one."""
    for inner in (folder, folder / "ComfyUI", folder / "webui"):
        if isdir(inner / "models") and any(inner.glob("*.py")):
            return inner
    return None


def _model_folders(folder: Path) -> list[Path]:
    installation, extra = _installation_in(folder), _extra_paths(folder)
    # An installation holds much else, such as its Python and its pictures.
    return [installation / "models" if installation else folder, *extra.models, *extra.parts]


def _extra_paths(folder: Path) -> _ExtraPaths:
    installation = folder.parent if folder.name == "models" else _installation_in(folder) or folder
    return _read_extra_paths(installation)


def _read_extra_paths(installation: Path) -> _ExtraPaths:
    """Read extra_model_paths.yaml, if it exists. Damage is reported in `problems`, not raised."""
    file, found = installation / "extra_model_paths.yaml", _ExtraPaths()
    if not exists(file):
        return found
    try:
        for section in filter(None, (load_yaml(read_text(file)) or {}).values()):
            base = installation / expandvars(expanduser(section.get("base_path") or ""))
            for kinds, folders in ((_EXTRA_MODELS, found.models), (_EXTRA_PARTS, found.parts)):
                lines = (line for kind in kinds for line in (section.get(kind) or "").splitlines())
                folders += [base / line.strip() for line in lines if line.strip()]
    except (Refused, AttributeError, TypeError, ValueError):
        found.problems.append(f"{file} cannot be read. Mend it, or add its folders one by one.")
    if (named := found.models + found.parts) and not any(map(isdir, named)):
        found.problems.append(f"No folder that {file} names is there now: {named[0]}")
    return found


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    children = _children(folder)
    if any(child.name in INDEXES for child in children):
        yield folder
        return
    # A set of shards is listed once, by its first.
    sets: dict[str, Path] = {}
    for child in children:
        sets.setdefault(SHARD.sub(r"-of-\2", child.name), child)
    for child in sets.values():
        is_weights = child.suffix.lower() in _SUFFIXES
        is_wanted = is_weights or (child.name.lower() not in _SKIPPED and isdir(child))
        if is_wanted and (real := Path(realpath(child))) not in seen:
            seen.add(real)
            yield from [child] if is_weights else _walk(child, seen)


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(child for child in folder.iterdir() if not child.name.startswith("."))
    except OSError:  # As when its drive is unplugged.
        return []
