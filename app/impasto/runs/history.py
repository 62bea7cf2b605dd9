"""Every run that was started or opened on this machine, wherever its folder is."""

from collections.abc import Callable
from pathlib import Path

from impasto.runs.folder import RunFolder
from impasto.runs.shared_list import editing, read_list
from impasto_system.paths import can_be_path


def remember(run: RunFolder) -> None:
    with editing("runs", can_be_path) as paths:
        paths[:] = [str(run.path), *(path for path in paths if path != str(run.path))]


def forget(run: RunFolder) -> None:
    with editing("runs", can_be_path) as paths:
        paths[:] = [path for path in paths if path != str(run.path)]
    with editing("forgotten-runs", can_be_path) as paths:
        paths[:] = dict.fromkeys([*paths, str(run.path)])


def add_runs_in(folder: Path, forgotten_too: bool = True) -> list[RunFolder]:
    """List the runs that lie in a folder, up to two levels down, and return them."""
    configs = (config for depth in range(3) for config in folder.glob("*/" * depth + "config.toml"))
    runs = [run for config in configs if (run := RunFolder.at(config.parent)).exists()]
    forgotten = () if forgotten_too else read_list("forgotten-runs", can_be_path)
    runs = [run for run in runs if str(run.path) not in forgotten]
    runs.sort(key=lambda run: run.events.stat().st_mtime, reverse=True)
    with editing("runs", can_be_path) as paths:
        paths[:] = dict.fromkeys([*paths, *(str(run.path) for run in runs)])
    return runs


def was_moved(run: RunFolder, move: Callable[[str], str]) -> bool:
    """Tell whether `move` leads from a listed run's old folder to this one."""
    return any(
        path != move(path) and RunFolder.at(Path(move(path))) == run for path in listed_paths()
    )


def find_run(given: Path) -> RunFolder:
    """By its folder, or by its name if only one run has that."""
    namesakes = [] if given.exists() else [r for r in known_runs() if r.path.name == str(given)]
    return namesakes[0] if len(namesakes) == 1 else RunFolder.open(given)


def listed_paths() -> list[str]:
    return read_list("runs", can_be_path)


def known_runs() -> list[RunFolder]:
    """Newest first. A run on a drive that is unplugged comes back with its drive."""
    return [run for path in listed_paths() if (run := RunFolder(Path(path))).exists()]
