"""The folders in which the user keeps models, and the files in them."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from impasto.models.extra_paths import ExtraPaths, read_extra_paths
from impasto.models.folder import INDEXES
from impasto.models.names import SHARD
from impasto_system.documents import load_json
from impasto_system.errors import Refused, require_known_format
from impasto_system.files import write_atomically
from impasto_system.home import data_folder
from impasto_system.paths import can_be_path

FORMAT = 1
_SUFFIXES = (".safetensors", ".sft", ".gguf", ".ckpt")
# What ComfyUI, Forge and their like call the folders of a model's parts.
_PART_FOLDERS = {"vae", "text_encoders", "text_encoder", "textencoders", "clip", "clip_vision"}
# These can hold thousands of files, and none is a model.
_SKIPPED = {"lora", "loras", "lycoris", "embeddings", "controlnet", "site-packages", "__macosx"}
# From models/diffusion_models/MAKER/MODEL up to models.
_LEVELS_UP = 4


def library_folders() -> list[Path]:
    try:
        stored = load_json(_file().read_bytes())
        require_known_format(stored["format"], FORMAT, _file())
        if not all(can_be_path(each) and Path(each).is_absolute() for each in stored["folders"]):
            raise ValueError("These are not folders.")
        return [Path(folder) for folder in stored["folders"]]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise Refused(
            f"The list of model folders, {_file()}, is damaged.",
            "Delete it, and add the folders again.",
        ) from error


def add_folder(folder: Path) -> Path:
    folder = folder.expanduser().resolve()
    if not folder.is_dir():
        cause = f"There is no folder {folder}."
        raise Refused(cause, "Name the folder of ComfyUI or Forge, or any that holds models.")
    _store(dict.fromkeys([*library_folders(), folder]))
    return folder


def remove_folder(folder: Path) -> None:
    """From the list. Nothing on disk is touched."""
    folder, folders = folder.expanduser().resolve(), library_folders()
    if folder not in folders:
        raise Refused(f"{folder} is not in the library.", "`impasto models` lists its folders.")
    _store(each for each in folders if each != folder)


def files_in(folders: Iterable[Path]) -> list[Path]:
    """Weight files and diffusers folders, at any depth. What is linked twice is listed once."""
    seen: set[Path] = set()
    places = (place for folder in folders for place in _model_folders(folder))
    return [file for place in places for file in _walk(place, seen)]


def files_called(name: str) -> list[Path]:
    """In the library. The name may lack its ending, and case does not count."""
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
    """The path as it is given, or failing that the library's file of that name."""
    path = Path(name).expanduser().absolute()
    return path if os.path.exists(path) else only_file_called(str(name)) or path  # noqa: PTH110


def files_near(place: Path) -> list[Path]:
    """Where the other parts of a model would be: beside it, or in ComfyUI's or Forge's folders."""
    beside = [each for each in _children(place) if each.suffix.lower() in _SUFFIXES]
    folders = [
        folder
        for parent in (place, *place.parents)[:_LEVELS_UP]
        for folder in _children(parent)
        if folder.name.lower() in _PART_FOLDERS
    ]
    for parent in (place, *place.parents)[: _LEVELS_UP + 1]:
        folders += read_extra_paths(parent).parts
    return [*files_in(folders), *beside]


def holds_models(folder: Path) -> bool:
    """Whether it is one for the library. It looks no deeper than ComfyUI keeps its files."""
    if any((folder / name).is_file() for name in INDEXES):
        return False
    # A diffusers folder that has lost its index has a config beside each file of weights.
    places = (folder, *_children(folder))
    files = (f for p in places if not os.path.exists(p / "config.json") for f in _children(p))  # noqa: PTH110
    return bool(_installation_in(folder)) or any(f.suffix.lower() in _SUFFIXES for f in files)


def _installation_in(folder: Path) -> Path | None:
    """ComfyUI's or Forge's own folder, if this is one, or a portable build around one."""
    for inner in (folder, folder / "ComfyUI", folder / "webui"):
        if os.path.isdir(inner / "models") and any(inner.glob("*.py")):  # noqa: PTH112
            return inner
    return None


def problems() -> list[str]:
    """Why the library may lack models that ComfyUI has."""
    return [problem for folder in library_folders() for problem in _extra_paths(folder).problems]


def _model_folders(folder: Path) -> list[Path]:
    """An installation holds much else, such as its Python and its pictures."""
    inner = _installation_in(folder)
    return [inner / "models" if inner else folder, *_extra_paths(folder).folders]


def _extra_paths(folder: Path) -> ExtraPaths:
    return read_extra_paths(
        folder.parent if folder.name == "models" else _installation_in(folder) or folder
    )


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
        is_wanted = is_weights or (child.name.lower() not in _SKIPPED and os.path.isdir(child))  # noqa: PTH112
        if is_wanted and (real := Path(os.path.realpath(child))) not in seen:
            seen.add(real)
            yield from [child] if is_weights else _walk(child, seen)


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(child for child in folder.iterdir() if not child.name.startswith("."))
    except OSError:  # As when its drive is unplugged.
        return []


def _file() -> Path:
    return data_folder() / "library.json"


def _store(folders: Iterable[Path]) -> None:
    write_atomically(_file(), json.dumps({"format": FORMAT, "folders": [*map(str, folders)]}))


def comfyui_loras(chosen: Path) -> Path:
    """The `loras` folder, from itself or from any folder of ComfyUI's above it."""
    if chosen.name.lower() == "loras" and chosen.is_dir():
        return chosen
    for below in ("loras", "models/loras", "ComfyUI/models/loras"):
        if (chosen / below).is_dir():
            return chosen / below
    raise Refused(
        f"{chosen} has no models/loras folder.", "Choose the folder that ComfyUI is installed in."
    )
