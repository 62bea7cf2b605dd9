"""Moves the folder of models, or the cache, to another place.

All is copied first, then the new place is recorded, and only then is the old one emptied. So one
of the two is whole at any moment, and the same move finishes one that was interrupted.
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from impasto.machine import cache
from impasto.machine.folder_users import require_no_user
from impasto.models.hub import storage
from impasto.runs import history
from impasto.runs.processes import queue
from impasto.settings.paths import map_paths
from impasto_system.actions import action
from impasto_system.copying import copy_files, files_at, require_room
from impasto_system.errors import ImpastoError, Refused
from impasto_system.files import WriteFailed, explaining_paths, remove_partial_files
from impasto_system.home import data_folder, places, usual_cache_folder
from impasto_system.places import Movable, Place
from impasto_system.progress import Reporter


@dataclass(frozen=True)
class Whereabouts:
    folder: Path
    is_usual: bool
    # It was moved to a drive that is not there now.
    is_missing: bool
    # The folder that an interrupted move has not emptied yet.
    left_behind: Path | None

    @property
    def warning(self) -> str:
        if self.is_missing:
            return "It is not there now. Connect its drive, or move it to another place."
        if self.left_behind:
            return f"{self.left_behind} is yet to be emptied. Move it to the same place again."
        return ""


def whereabouts(what: Movable) -> Whereabouts:
    place = places().read(what)
    folder = Path(place.folder) if place.folder else _usual_folder(what)
    is_missing = place.folder is not None and not os.path.isdir(folder)  # noqa: PTH112
    left_behind = Path(place.earlier[0]) if place.is_unfinished else None
    return Whereabouts(folder, place.folder is None, is_missing, left_behind)


def model_sizes() -> dict[str, int]:
    """Return the bytes of each downloaded model that a move would take, by its hub id."""
    return {
        storage.hub_id_of(each): sum(file.stat().st_size for file in storage.files_of(each))
        for each in _repositories(storage.models_folder())
    }


def destination(what: Movable, chosen: Path | None) -> Path:
    """Return the folder to move to: one of Impasto's own in `chosen`, or else the usual one."""
    if chosen is None:
        return _usual_folder(what)
    chosen, name = chosen.expanduser().absolute(), f"impasto-{what}"
    return chosen if chosen.name == name else chosen / name


def move_folder(what: Movable, chosen: Path | None, reporter: Reporter) -> Path:
    """Move the models or the cache to their `destination`, and return that."""
    with explaining_paths(), _one_move_at_a_time():
        now, new = whereabouts(what), destination(what, chosen)
        is_there = new.resolve() == now.folder.resolve()
        if is_there and not (now.left_behind or now.is_missing):
            raise Refused(f"The {what} folder is {new} already.", "Choose another place.")
        if chosen and not new.parent.is_dir():
            raise Refused(f"There is no folder {new.parent}.", "Make it, or connect its drive.")
        old = now.folder
        if what == "cache" and now.is_missing:
            # The usual folder has stood in for it.
            old = usual_cache_folder()
        if new.resolve() != old.resolve() and new.resolve().is_relative_to(old.resolve()):
            raise Refused(f"{new} is inside the folder that would move.", "Choose another place.")
        _require_unused(what)
        with cache.no_set_up() if what == "cache" else contextlib.nullcontext():
            # An earlier move that was interrupted is finished along with this one.
            olds = [each for each in (old, now.left_behind) if each and each.is_dir()]
            _move(what, [each for each in olds if each.resolve() != new.resolve()], new, reporter)
    if now.is_missing and not is_there:
        reporter.notice(f"{now.folder} is not there, so nothing was taken from it.")
    return new


def _move(what: Movable, olds: list[Path], new: Path, reporter: Reporter) -> None:
    try:
        new.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise WriteFailed(new, error) from error
    # The second pass takes what a download or a scan has added during the first.
    for old in olds * 2:
        _copy(what, old, new, reporter)
    _require_unused(what)
    before, was = places().read(what), whereabouts(what).folder
    # The usual folder is listed even while it is in use, so that `followed` looks there.
    earlier = [*map(str, olds), str(was), *before.earlier, str(_usual_folder(what))]
    folder = None if new == _usual_folder(what) else str(new)
    place = Place(folder, [each for each in dict.fromkeys(earlier) if each != folder], bool(olds))
    places().write(what, place)
    for old in olds:
        try:
            _empty(what, old)
        except OSError as error:
            raise ImpastoError(
                f"The {what} folder is now {new}, but {old} could not be emptied: "
                f"{error.strerror or error}.",
                "Close any program that uses it, then move it to the same place again.",
            ) from error
    places().write(what, replace(place, is_unfinished=False))


def _copy(what: Movable, old: Path, new: Path, reporter: Reporter) -> None:
    if what == "models":
        files = [file for each in _repositories(old) for file in storage.files_of(each)]
    else:
        names = [name for part in cache.PARTS.values() for name in part.names]
        files = [file for n in names if n not in cache.UNMOVABLE for file in files_at(old / n)]
    copies = {new / file.relative_to(old): file for file in files}
    for folder in {copy.parent for copy in copies}:
        remove_partial_files(folder)
    copies = {
        copy: file
        for copy, file in copies.items()
        if not (copy.is_file() and copy.stat().st_size == file.stat().st_size)
    }
    if not _is_on_one_drive(old, new):
        require_room(new, sum(file.stat().st_size for file in copies.values()))
    copy_files(copies, reporter, f"Moving the {what}", may_link=True)


def _is_on_one_drive(old: Path, new: Path) -> bool:
    return old.stat().st_dev == new.stat().st_dev


def _empty(what: Movable, old: Path) -> None:
    if what == "models":
        storage.delete_repositories(old, _repositories(old))
    else:
        cache.delete_parts(old, cache.PARTS)
    if old != _usual_folder(what):
        with contextlib.suppress(OSError):  # It holds something of the user's.
            old.rmdir()


def _repositories(folder: Path) -> list[Path]:
    """List the models to move. Other programs keep theirs in the usual folder too."""
    if folder.name == destination("models", folder).name:
        return sorted(folder.glob("models--*"))
    named = {storage.repository_name(hub_id) for hub_id in storage.known_hub_ids()}
    for run in history.known_runs():
        with contextlib.suppress(ImpastoError):
            paths: dict[str, str] = {}
            map_paths(run.stored(), paths.setdefault)
            named |= {storage.repository_name(path) for path in paths}
            named |= {name for path in paths for name in Path(path).parts}
    return sorted(each for each in folder.glob("models--*") if each.name in named)


def _usual_folder(what: Movable) -> Path:
    return storage.usual_models_folder() if what == "models" else usual_cache_folder()


def _require_unused(what: Movable) -> None:
    waiting = [place.run for place in queue.places() if not place.is_held]
    if users := waiting or [run for run in history.known_runs() if run.is_alive()]:
        cause = f"The run {users[0].path.name} is using the {what} folder."
        pause = action("pause it", "pause", users[0].path)
        raise Refused(cause, "Move it when no run is going or waiting.", pause)
    require_no_user(f"the {what} folder")


@contextlib.contextmanager
def _one_move_at_a_time() -> Iterator[None]:
    data_folder().mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(data_folder() / "moving.lock").acquire(timeout=0)
    except Timeout:
        raise Refused("Another move is going on.", "Wait until it has ended.") from None
    with held:
        yield
