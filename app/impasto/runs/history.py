"""Every run that was started or opened on this machine, wherever its folder is."""

import functools
from pathlib import Path

from impasto.runs.folder import RunFolder
from impasto.runs.shared_list import SharedList
from impasto_system.errors import Refused
from impasto_system.paths import can_be_path


@functools.cache
def _run_at(path: str) -> RunFolder | None:
    """Parse a listed path. It is cached, since the window reads the list twice a second."""
    return RunFolder(Path(path)) if can_be_path(path) else None


# The paths of the runs' folders, newest first, including those that are gone.
RUN_PATHS = SharedList("runs", lambda path: isinstance(path, str) and bool(_run_at(path)))
_FORGOTTEN = SharedList("forgotten-runs", can_be_path)


def known_runs() -> list[RunFolder]:
    """Return the runs, newest first. Runs on an unplugged drive are hidden, not forgotten."""
    return [run for run in map(_run_at, RUN_PATHS.read()) if run and run.exists()]


def find_run(given: Path) -> RunFolder:
    """Find a run by its folder, or by its name if only one run has that."""
    namesakes = [] if given.exists() else [r for r in known_runs() if r.path.name == str(given)]
    if len(namesakes) > 1:
        cause = f"Several runs are called {given}: {namesakes[0].path} and {namesakes[1].path}."
        raise Refused(cause, "Name its folder.")
    return namesakes[0] if namesakes else RunFolder.open(given)


def remember(run: RunFolder) -> None:
    with RUN_PATHS.editing() as paths:
        paths[:] = dict.fromkeys([str(run.path), *paths])


def forget(run: RunFolder) -> None:
    with RUN_PATHS.editing() as paths:
        paths[:] = [path for path in paths if path != str(run.path)]
    with _FORGOTTEN.editing() as paths:
        paths[:] = dict.fromkeys([*paths, str(run.path)])


def replace(run: RunFolder, new: RunFolder | None) -> None:
    """Give a renamed run's place in the list to `new`, or with None drop a deleted run's."""
    with RUN_PATHS.editing() as paths:
        at = paths.index(str(run.path)) if str(run.path) in paths else 0
        listed = [*paths[:at], *([str(new.path)] if new else []), *paths[at:]]
        paths[:] = dict.fromkeys(path for path in listed if path != str(run.path))


def add_runs_in(folder: Path, forgotten_too: bool = True) -> list[RunFolder]:
    """Remember the runs that lie in a folder, up to two levels down, and return them."""
    configs = (config for depth in range(3) for config in folder.glob("*/" * depth + "config.toml"))
    runs = [run for config in configs if (run := RunFolder.at(config.parent)).exists()]
    forgotten = () if forgotten_too else _FORGOTTEN.read()
    runs = [run for run in runs if str(run.path) not in forgotten]
    runs.sort(key=lambda run: run.events.stat().st_mtime, reverse=True)
    with RUN_PATHS.editing() as paths:
        paths[:] = dict.fromkeys([*paths, *(str(run.path) for run in runs)])
    return runs
