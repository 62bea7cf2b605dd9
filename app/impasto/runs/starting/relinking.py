"""Points a run at its pictures and its model after they have moved."""

import copy
import os
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any

import tomlkit

from impasto.models.lookup import describe_model
from impasto.runs import history
from impasto.runs.checkpoints import list_checkpoints
from impasto.runs.folder import RunFolder
from impasto.runs.processes.launch import claimed
from impasto.runs.starting.provenance import check_weights
from impasto.settings.config_file import parse_toml, read_text, require_known_config
from impasto.settings.overrides import BadSetting, Overrides, build_settings, require_unicode
from impasto_system.errors import ImpastoError, Refused
from impasto_system.files import write_atomically
from impasto_system.paths import quoted_if_need_be
from impasto_system.progress import SILENT

PATH_KEYS = {
    "model": ("source", "vae", "text_encoders", "tokenizer", "low_noise"),
    "data": ("folders",),
    "adapter": ("start",),
    "sample": ("picture",),
}
# A run has taken all that it needs from adapter.start by its first save.
_NEEDED = ("data", "model", "sample")
_FOLDER_KEYS = ("path", "masks", "before", "caption_list")


class Moved(BadSetting):
    """Something that a run needs is no longer where it was."""

    def __init__(self, run: RunFolder, key: str, path: str) -> None:
        what = "pictures are" if key == "data.folders" else f"{key} is"
        super().__init__(
            key,
            f"The run's {what} no longer at {path}.",
            "Connect that drive, or name the new place: "
            f"`{run.command_line('relink')} {quoted_if_need_be(Path(path))} NEW`.",
        )
        self.path = path


def relink(run: RunFolder, old: str, new: Path) -> dict[str, str]:
    """Make the run's paths that begin with `old` begin with `new`. Returns what each became."""
    files = [file for file in (run.config, run.choices) if file.exists()]
    for file in files:
        require_known_config(file)
    new = Path(os.path.abspath(new.expanduser()))  # noqa: PTH100 (it leaves links as they are)
    with claimed(run, SILENT):
        layers = {file: parse_toml(read_text(file), file) for file in files}
        paths = dict(_paths(layers[run.config]))
        moves = {path: to for path in paths if (to := _moved(path, old, new)) != path}
        if not moves and not history.was_moved(run, lambda path: _moved(path, old, new)):
            raise Refused(
                f"No path of {run.path} begins with {old}.", f"Its paths are {', '.join(paths)}."
            )
        for path, to in moves.items():
            if paths[path] != "adapter.start" and not os.path.lexists(to):
                raise Refused(f"{path} would become {to}, which does not exist.", "Check the path.")
        relinked = {file: with_moved(layer, old, new) for file, layer in layers.items()}
        for layer in relinked.values():
            require_unicode(build_settings({k: v for k, v in layer.items() if k != "format"}))
        _check_same_model(run, layers[run.config], relinked[run.config])
        # The config last: until it is written, the same command can be given again.
        for file in reversed(files):
            write_atomically(file, tomlkit.dumps(relinked[file]))
    history.remember(run)
    return moves


def _check_same_model(run: RunFolder, before: Overrides, after: Overrides) -> None:
    """A run of 0.1.0 has no digests, so only the old path can show that the weights are others."""
    saves = list_checkpoints(run)
    if not saves or saves[-1].about.base_weights or before.get("model") == after.get("model"):
        return
    models = [build_settings({"model": layer["model"]}).model for layer in (before, after)]
    try:
        then, now = [describe_model(each.source or "", each).weight_digests() for each in models]
    except ImpastoError:
        return
    check_weights(then, now)


def relink_with_neighbours(run: RunFolder, old: str, new: Path) -> None:
    """Relink one path, and then any other missing one that has moved along with it."""
    relink(run, old, new)
    for was, now in zip(_parsed(old).parents, new.parents, strict=False):
        for path in missing_paths(run):
            if path in missing_paths(run) and (to := Path(_moved(path, str(was), now))).exists():
                relink(run, path, to)


def find_moved_run(given: Path, old: str, new: Path) -> RunFolder:
    """Find a run by its folder or name, also where it has itself moved from `old` to `new`."""
    try:
        return history.find_run(given)
    except Refused:
        for path in history.listed_paths():
            moved = RunFolder.at(Path(_moved(path, old, new.absolute())))
            if given in (Path(path), Path(Path(path).name)) and moved.exists():
                return moved
        raise


def missing_paths(run: RunFolder) -> list[str]:
    return [path for path, _ in _missing(run, {}, _NEEDED)]


def require_in_place(run: RunFolder, changes: Overrides, tables: tuple[str, ...] = _NEEDED) -> None:
    """Raise `Moved` if a path of the run leads nowhere, unless `changes` replaces it."""
    for path, key in _missing(run, changes, tables):
        raise Moved(run, key, path)


def _missing(run: RunFolder, changes: Overrides, tables: tuple[str, ...]) -> list[tuple[str, str]]:
    stored = parse_toml(read_text(run.config), run.config)
    kept = {
        table: {key: value for key, value in values.items() if key not in changes.get(table, {})}
        for table in tables
        if isinstance(values := stored.get(table), dict)
    }
    return [(path, key) for path, key in _paths(kept) if not os.path.exists(path)]  # noqa: PTH110


def with_moved(layer: Overrides, old: str, new: Path) -> Overrides:
    layer = copy.deepcopy(layer)
    _each_path(layer, lambda path, _: _moved(path, old, new))
    return layer


def with_folder_options(stored: list[Overrides], given: list[Any]) -> list[Any]:
    """Give a folder that is named by its path alone the options that the run had for it.

    A new path stands for the run's folder of that name that is gone, or for the only one gone.
    """
    paths = [Path(folder["path"]) for folder in stored]
    gone = [p for p in paths if not p.exists() and not any(other in p.parents for other in paths)]
    folders = []
    for entry in given:
        if isinstance(entry, dict) and len(entry) > 1:
            folders.append(entry)
            continue
        new = Path(entry["path"] if isinstance(entry, dict) else entry).expanduser().absolute()
        olds = [new] if new in paths else [old for old in gone if old.name == new.name] or gone
        if len(olds) != 1:
            folders.append(entry)
            continue
        within = [f for f, path in zip(stored, paths, strict=True) if path.is_relative_to(olds[0])]
        moved = with_moved({"data": {"folders": within}}, str(olds[0]), new)["data"]["folders"]
        folders += [folder for folder in moved if folder not in folders]
    return folders


def _paths(layer: Overrides) -> Iterator[tuple[str, str]]:
    """Each absolute path in a layer, with its setting."""
    found: list[tuple[str, str]] = []

    def note(path: str, key: str) -> str:
        found.append((path, key))
        return path

    _each_path(copy.deepcopy(layer), note)
    return ((path, key) for path, key in found if _parsed(path).is_absolute())


def _each_path(layer: Overrides, change: Callable[[str, str], str]) -> None:
    def changed(value: Any, key: str) -> Any:
        if isinstance(value, list | tuple):
            return [changed(each, key) for each in value]
        if isinstance(value, dict):
            return value | {
                name: changed(value[name], key) for name in _FOLDER_KEYS if name in value
            }
        return change(str(value), key) if isinstance(value, str | Path) else value

    for table, names in PATH_KEYS.items():
        for name in filter(layer.get(table, {}).__contains__, names):
            layer[table][name] = changed(layer[table][name], f"{table}.{name}")


def _moved(path: str, old: str, new: Path) -> str:
    before, start = _parsed(path), _parsed(old)
    if not start.is_absolute():
        start = Path(os.path.abspath(Path(old).expanduser()))  # noqa: PTH100
    # A path that was typed as ../photos is stored with its dots.
    for form in (before, _parsed(os.path.normpath(path))):
        if form.is_absolute() and form.is_relative_to(start):
            return str(new.joinpath(*form.relative_to(start).parts))
    return path


def _parsed(path: str) -> PurePath:
    """A run may have come from another system."""
    return PureWindowsPath(path) if PureWindowsPath(path).drive else PurePosixPath(path)
