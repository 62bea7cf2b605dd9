"""Points a run at its pictures and its model after they have moved."""

import os
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any

from impasto.runs import history
from impasto.runs.checkpoints import last_checkpoint
from impasto.runs.folder import RunFolder
from impasto.runs.processes.launch import claimed
from impasto.runs.starting.provenance import check_weights, weights_if_there
from impasto.settings.config_file import read_tables, require_known_config, write_tables
from impasto.settings.overrides import BadSetting, Overrides, build_settings, require_unicode
from impasto.settings.paths import map_paths
from impasto.settings.project_paths import project_of
from impasto_system.actions import action
from impasto_system.errors import Refused
from impasto_system.progress import SILENT

# Tables whose paths must exist. Not `adapter`: adapter.start is unused after the first save.
_NEEDED = ("data", "model", "sample")


class Moved(BadSetting):
    """Something that a run needs is no longer where it was."""

    def __init__(self, run: RunFolder, key: str, path: str) -> None:
        what = "pictures are" if key == "data.folders" else f"{key} is"
        super().__init__(
            key,
            f"The run's {what} no longer at {path}.",
            "Connect that drive, if it is unplugged.",
            action("name the new place", "relink", run.path, path, "NEW"),
        )
        self.path = path


def relink(run: RunFolder, old: str, new: Path) -> dict[str, str]:
    """Make the run's paths that begin with `old` begin with `new`. Returns what each became."""
    files = [file for file in (run.choices, run.config) if file.exists()]
    for file in files:
        require_known_config(file)
    new = normalised(new)
    with claimed(run, SILENT):
        config = read_tables(run.config)
        paths = _absolute_paths(config)
        moves = {path: to for path in paths if (to := moved_path(path, old, new)) != path}
        if not moves and run not in _moved_runs(old, new).values():
            raise Refused(
                f"No path of {run.path} begins with {old}.", f"Its paths are {', '.join(paths)}."
            )
        for path, to in moves.items():
            if paths[path] != "adapter.start" and not os.path.lexists(to):
                raise Refused(f"{path} would become {to}, which does not exist.", "Check the path.")
        relinked = {file: with_moved(read_tables(file), old, new) for file in files}
        for tables in relinked.values():
            require_unicode(build_settings({k: v for k, v in tables.items() if k != "format"}))
        _check_same_model(run, config, relinked[run.config])
        # Write the config last, so that an interrupted relink can be run again.
        for file, tables in relinked.items():
            write_tables(file, tables, project_of(file))
    history.remember(run)
    return moves


def relink_with_neighbours(run: RunFolder, old: str, new: Path) -> None:
    """Relink one path, and then any other missing one that has moved along with it."""
    relink(run, old, new)
    for was, now in zip(_parsed(old).parents, new.parents, strict=False):
        for path in missing_paths(run):
            if (
                path in missing_paths(run)
                and (to := Path(moved_path(path, str(was), now))).exists()
            ):
                relink(run, path, to)


def find_moved_run(given: Path, old: str, new: Path) -> RunFolder:
    """Find a run by its folder or name, also where it has itself moved from `old` to `new`."""
    try:
        return history.find_run(given)
    except Refused:
        for was, run in _moved_runs(old, new.absolute()).items():
            if given in (was, Path(was.name)) and run.exists():
                return run
        raise


def missing_paths(run: RunFolder) -> list[str]:
    return list(_missing(run, {}, _NEEDED))


def paths_within(run: RunFolder, folder: Path) -> list[Path]:
    """Return the paths among a run's settings that lie in `folder`, or none if it is unreadable."""
    try:
        paths = [Path(os.path.realpath(path)) for path in _absolute_paths(read_tables(run.config))]
    except (Refused, ValueError):
        return []
    return [path for path in paths if path.is_relative_to(folder)]


def require_in_place(run: RunFolder, changes: Overrides, tables: tuple[str, ...] = _NEEDED) -> None:
    """Raise `Moved` if a path in these tables leads nowhere, unless `changes` replaces it."""
    if missing := _missing(run, changes, tables):
        path = next(iter(missing))
        raise Moved(run, missing[path], path)


def with_moved(overrides: Overrides, old: str, new: Path) -> Overrides:
    """Return a copy in which the paths that began with `old` begin with `new`."""
    return map_paths(overrides, lambda path, _: moved_path(path, old, new))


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


def _check_same_model(run: RunFolder, before: Overrides, after: Overrides) -> None:
    """Refuse to relink a 0.1.0 run to other weights. It has no digests, so hash its old model."""
    last = last_checkpoint(run)
    if last and not last.metadata.base_weights and before.get("model") != after.get("model"):
        then, now = (build_settings({"model": tables["model"]}).model for tables in (before, after))
        if digests := weights_if_there(then):
            check_weights(digests, weights_if_there(now))


def _moved_runs(old: str, new: Path) -> dict[Path, RunFolder]:
    """Map the old path of each known run below `old` to its new folder."""
    moves = {path: moved_path(path, old, new) for path in history.RUN_PATHS.read()}
    return {Path(was): RunFolder.at(Path(now)) for was, now in moves.items() if now != was}


def _missing(run: RunFolder, changes: Overrides, tables: tuple[str, ...]) -> dict[str, str]:
    stored = read_tables(run.config)
    kept = {
        table: {key: value for key, value in values.items() if key not in changes.get(table, {})}
        for table in tables
        if isinstance(values := stored.get(table), dict)
    }
    paths = _absolute_paths(kept)
    return {path: key for path, key in paths.items() if not os.path.exists(path)}  # noqa: PTH110


def _absolute_paths(overrides: Overrides) -> dict[str, str]:
    """Return each absolute path with the key of its setting."""
    keys: dict[str, str] = {}
    map_paths(overrides, keys.setdefault)  # Only to note them: the copy is not used.
    return {
        path: "data.folders" if key.startswith("data.folders") else key
        for path, key in keys.items()
        if _parsed(path).is_absolute()
    }


def moved_path(path: str, old: str, new: Path) -> str:
    start = _parsed(old) if _parsed(old).is_absolute() else normalised(Path(old))
    # A path that was typed as ../photos is stored with its dots.
    for form in (_parsed(path), _parsed(os.path.normpath(path))):
        if form.is_absolute() and form.is_relative_to(start):
            return str(new.joinpath(*form.relative_to(start).parts))
    return path


def normalised(path: Path) -> Path:
    """Make a path absolute and drop its dots, but unlike `resolve`, leave links as they are."""
    return Path(os.path.abspath(path.expanduser()))  # noqa: PTH100


def _parsed(path: str) -> PurePath:
    """Parse a Windows or POSIX path, since the run may come from another OS."""
    return PureWindowsPath(path) if PureWindowsPath(path).drive else PurePosixPath(path)
