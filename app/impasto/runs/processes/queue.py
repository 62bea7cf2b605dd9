"""Queues runs, one at a time per device. Each waiting run is an engine that polls the queue."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from impasto.runs.folder import RunFolder
from impasto.runs.shared_list import SharedList
from impasto_system.actions import action
from impasto_system.errors import Refused
from impasto_system.home import data_folder
from impasto_system.paths import can_be_path


@dataclass(frozen=True)
class Place:
    run: RunFolder
    device: str
    # 0 for the run that has the device.
    ahead: int


def _is_living(entry: object) -> bool:
    match entry:
        case {"run": path, "device": str()} if can_be_path(path):
            return RunFolder(Path(path)).is_alive()
    return False


# An entry stays until its engine has exited, since only then is the engine's memory free.
_QUEUE = SharedList("queue", _is_living)


def places() -> list[Place]:
    return _places(_QUEUE.read())


def move(run: RunFolder, ahead: int) -> None:
    """Move a waiting run so that `ahead` runs precede it, counting the one that is running."""
    with _QUEUE.editing() as entries:
        mine = [place for place in _places(entries) if place.run == run]
        if not mine or mine[0].ahead == 0:
            raise Refused(f"{run.path} is not waiting.", "", action("list those that are", "queue"))
        # All devices share one order of runs, so two runs cannot deadlock.
        others = [entry for entry in entries if entry["run"] != str(run.path)]
        order, passed = list(dict.fromkeys(entry["run"] for entry in others)), []
        for place in mine:
            line = [entry["run"] for entry in others if entry["device"] == place.device]
            passed += line[: max(1, ahead)]
        order.insert(max(map(order.index, passed)) + 1, str(run.path))
        entries.sort(key=lambda entry: order.index(entry["run"]))


@contextlib.contextmanager
def acquire_devices(
    run: RunFolder, devices: Iterable[str], while_waiting: Callable[[int], None]
) -> Iterator[None]:
    """Join every device's queue at once, and acquire all of the devices or none.

    `while_waiting` is told how many runs are ahead, and may raise.
    """
    mine = [{"run": str(run.path), "device": device} for device in dict.fromkeys(devices)]
    with _QUEUE.editing() as entries:
        entries[:] = [*(other for other in entries if other["run"] != str(run.path)), *mine]
    locks = [FileLock(data_folder() / f"device-{entry['device']}.lock") for entry in mine]
    while True:
        with _QUEUE.editing() as entries:
            entries += [entry for entry in mine if entry not in entries]
            ahead = _places(entries)[entries.index(mine[0])].ahead
        if ahead == 0:
            with contextlib.suppress(Timeout), contextlib.ExitStack() as taken:
                for lock in locks:
                    taken.enter_context(lock.acquire(blocking=False))
                held = taken.pop_all()
                break
        while_waiting(max(1, ahead))
        time.sleep(0.5)
    with held:
        yield


def _places(entries: list[Any]) -> list[Place]:
    devices = [entry["device"] for entry in entries]
    # A multi-GPU run's position is its worst among its devices' queues.
    ahead: dict[str, int] = {}
    for index, entry in enumerate(entries):
        before = devices[:index].count(entry["device"])
        ahead[entry["run"]] = max(before, ahead.get(entry["run"], 0))
    return [
        Place(RunFolder(Path(entry["run"])), entry["device"], ahead[entry["run"]])
        for entry in entries
    ]
