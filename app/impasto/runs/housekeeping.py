"""Renames and deletes runs. Neither touches a run that is at work or in the queue."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from impasto.models.tensors import read_header
from impasto.runs import batches, history
from impasto.runs.folder import RunFolder, file_name
from impasto.runs.outputs.export import adapter_name
from impasto.runs.phrases import size
from impasto.runs.processes import queue
from impasto.runs.processes.launch import claimed
from impasto.runs.starting.relinking import paths_within, relink
from impasto.runs.state import read_state
from impasto_system.actions import action
from impasto_system.errors import ImpastoError, Refused
from impasto_system.files import PARTIAL_PATTERN, WriteFailed, rename, retry_if_locked
from impasto_system.progress import SILENT
from impasto_system.text import counted, listed, valid_unicode

_PICTURE = r"step-\d+-.+\.(png|mp4|webp)"
# The names of the files that a run writes, by what they are and by their folder in the run's.
_OWN = {
    "Checkpoints": {"checkpoints": r"step-\d+\.(weights|optimizer)"},
    "Samples": {
        "samples": rf"{_PICTURE}|grid\.png",
        RunFolder(Path()).bench.as_posix(): r".+-seed\d+-[0-9a-f]{10}\.(png|mp4|webp)",
        "judging": _PICTURE,
        ".": r"before-after\.png",
    },
    "Settings, notes and logs": {
        "kept": r"step-\d+",
        "commands": "pause|stop|discard|save|sample",
        "tensorboard": r"events\.out\.tfevents\..+",
        ".": r"(config|choices)\.toml|(pictures|notes|changes)\.json|events\.jsonl|engine\.log",
    },
}
# What may follow the adapter's name in a result's: the tags, and then an expert.
_RESULT = r"(-best)?(-(step-\d+|earlier)(-\d+)?)?(-(high|low)_noise)?\.safetensors"


@dataclass(frozen=True, kw_only=True)
class Deletion:
    """What deleting a run would delete. Each file comes with its size."""

    run: RunFolder
    # By what they are, such as "Checkpoints".
    files: dict[str, dict[Path, int]]
    # The finished adapters in its folder.
    results: dict[Path, int]
    # The files in its folder that are not its own, or that another run needs.
    spared: list[Path]

    def lines(self, with_results: bool = True) -> list[str]:
        """Name what goes."""
        results = self.results if with_results else {}
        return [
            *(f"{file.name}, {size(count)}" for file, count in results.items()),
            *(
                f"{kind}: {counted(len(files), 'file')}, {size(sum(files.values()))}"
                for kind, files in self.files.items()
                if files
            ),
        ]

    def what_stays(self) -> str:
        names = [file.relative_to(self.run.path).as_posix() for file in self.spared]
        others = f" So do these, which are not the run's own or are in use: {listed(names)}."
        return f"Your pictures and all that you exported elsewhere stay.{others if names else ''}"


def rename_run(run: RunFolder, name: str) -> RunFolder:
    """Rename a run's folder. Its files keep their names, and runs that use them follow."""
    if not (name := name.strip()):
        raise Refused("The name is empty.", "Type one.")
    if name != (usable := file_name(valid_unicode(name))):
        raise Refused(f"A folder cannot be named {name}.", f"{usable} would do.")
    new = RunFolder(run.path.with_name(name))
    # On Windows, a name that differs only in case is the same folder.
    if os.path.lexists(new.path) and (new.path.is_symlink() or not new.path.samefile(run.path)):
        raise Refused(f"There is already a {name} in {run.path.parent}.", "Choose another name.")
    if name == run.path.name:
        return run
    users = _users_of(run)
    # Other runs may lie in its folder, and move with it.
    moves = {
        each: RunFolder(new.path / each.path.relative_to(run.path))
        for each in (run, *history.known_runs(), *(place.run for place in queue.places()))
        if each.path.is_relative_to(run.path)
    }
    for each in (*moves, *users):
        _require_at_rest(each)
    try:
        # No lock is held, since Windows cannot rename a folder that has an open file.
        rename(run.path, new.path)
    except OSError as error:
        raise WriteFailed(new.path, error) from error
    for each, moved in moves.items():
        history.replace(each, moved)
    for user in users:
        # One that cannot follow asks for the new place when it is resumed.
        with contextlib.suppress(ImpastoError):
            relink(moves.get(user, user), str(run.path), new.path)
    return new


def plan_deletion(run: RunFolder) -> Deletion:
    """Sort the files in a run's folder into its own and the others."""
    _require_at_rest(run)
    needed = [path for paths in _users_of(run).values() for path in paths if path != run.path]
    files: dict[str, dict[Path, int]] = {kind: {} for kind in _OWN}
    results, spared, name = {}, [], _adapter_name(run)
    for file in sorted(set(_files_in(run)) - set(_locks(run))):
        if file.is_symlink() or file.is_dir() or any(map(file.is_relative_to, needed)):
            spared.append(file)
        elif kind := _kind_of(file.relative_to(run.path)):
            files[kind][file] = file.stat().st_size
        elif name and file.parent == run.path and _is_result(file, name):
            results[file] = file.stat().st_size
        else:
            spared.append(file)
    return Deletion(run=run, files=files, results=results, spared=spared)


def delete_run(deletion: Deletion, with_results: bool) -> None:
    """Delete the files that the user was shown, for good, and then the folders that are empty."""
    run = deletion.run
    files = [file for files in deletion.files.values() for file in files]
    files += deletion.results if with_results else []
    with claimed(RunFolder.open(run.path), SILENT):
        _require_at_rest(run)
        if plan_deletion(run) != deletion:
            raise Refused("The run's files have changed meanwhile.", "Look at them once more.")
        # These two go last, so that a run that is half deleted is still listed.
        for file in sorted(files, key=lambda file: file in (run.config, run.events)):
            try:
                retry_if_locked(file.unlink)
            except OSError as error:
                raise ImpastoError(
                    f"Could not delete {file}: {error.strerror}.",
                    "Close any program that has it open, and delete the run again.",
                ) from error
    history.replace(run, None)
    for lock in _locks(run):
        with contextlib.suppress(OSError):
            lock.unlink()
    for folder in sorted({run.path / name for own in _OWN.values() for name in own}, reverse=True):
        # On Windows, this would remove a link or a junction, however full its target is.
        with contextlib.suppress(OSError):
            if folder.resolve() == folder:
                folder.rmdir()
    batches.remove_if_empty(run.path.parent)


def _require_at_rest(run: RunFolder) -> None:
    if run.is_alive() or queue.place_of(run):
        pause = action("pause it", "pause", run.path)
        raise Refused(f"{run.path.name} is at work, or waits in the queue.", "", pause)
    # This refuses a later release's run, whose files may mean something else.
    read_state(run)


def _users_of(run: RunFolder) -> dict[RunFolder, list[Path]]:
    """Return the runs whose settings name something in this run's folder, with those paths."""
    runs = dict.fromkeys([run, *history.known_runs()])
    return {each: paths for each in runs if (paths := paths_within(each, run.path))}


def _locks(run: RunFolder) -> list[Path]:
    return [Path(lock.lock_file) for lock in (run.engine_lock(), run.launch_lock())]


def _files_in(run: RunFolder) -> Iterator[Path]:
    """Yield the files. A folder that is a link, or not one of the run's, is yielded unopened."""
    own = {run.path / name for folders in _OWN.values() for name in folders}
    for folder in own:
        if folder.is_dir() and folder.resolve() == folder:
            yield from (p for p in folder.iterdir() if p not in own or p.resolve() != p)


def _kind_of(relative: Path) -> str | None:
    if relative.match(PARTIAL_PATTERN):
        return "Checkpoints"
    folder = relative.parent.as_posix()
    kinds = (k for k, own in _OWN.items() if re.fullmatch(own.get(folder, ""), relative.name))
    return next(kinds, None)


def _adapter_name(run: RunFolder) -> str | None:
    try:
        return adapter_name(run, run.settings())
    except ImpastoError:
        return None


def _is_result(file: Path, name: str) -> bool:
    """Tell whether a file has the name of one of the run's results, and Impasto wrote it."""
    if not re.fullmatch(re.escape(name) + _RESULT, file.name):
        return False
    try:
        return any(key.startswith("impasto_") for key in read_header(file).metadata)
    except Refused:
        return False
