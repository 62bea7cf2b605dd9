"""One run at a time on each device. Every waiting run is an engine that watches this list."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from impasto.runs.folder import RunFolder
from impasto.runs.shared_list import editing
from impasto_common.errors import Refused
from impasto_common.home import data_folder


@dataclass(frozen=True)
class Place:
    run: RunFolder
    device: str
    # 0 for the run that has the device.
    ahead: int


def places() -> list[Place]:
    with _living() as entries:
        return _places(entries)


def move(run: RunFolder, ahead: int) -> None:
    """Leave `ahead` runs before this waiting one, counting the one that has the device."""
    with _living() as entries:
        mine = next((place for place in _places(entries) if place.run == run), None)
        if mine is None or mine.ahead == 0:
            raise Refused(f"{run.path} is not waiting.", "`impasto queue` lists those that are.")
        line = [entry for entry in entries if entry["device"] == mine.device]
        line.insert(max(1, ahead), line.pop(mine.ahead))
        entries[:] = [entry for entry in entries if entry["device"] != mine.device] + line


@contextlib.contextmanager
def turn(run: RunFolder, device: str, while_waiting: Callable[[int], None]) -> Iterator[None]:
    """Wait for the device. `while_waiting` is told how many are ahead, and may raise."""
    entry = {"run": str(run.path), "device": device}
    with _living() as entries:
        entries[:] = [*(other for other in entries if other["run"] != entry["run"]), entry]
    lock = FileLock(data_folder() / f"device-{device}.lock")
    while True:
        with _living() as entries:
            if entry not in entries:
                entries.append(entry)
            ahead = _places(entries)[entries.index(entry)].ahead
        if ahead == 0:
            with contextlib.suppress(Timeout):
                lock.acquire(blocking=False)
                break
        while_waiting(max(1, ahead))
        time.sleep(0.5)
    try:
        # The entry stays until the engine is gone, and with it the memory that it held.
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _living() -> Iterator[list[Any]]:
    with editing("queue") as entries:
        entries[:] = [entry for entry in entries if RunFolder(Path(entry["run"])).is_alive()]
        yield entries


def _places(entries: list[Any]) -> list[Place]:
    devices = [entry["device"] for entry in entries]
    return [
        Place(RunFolder(Path(entry["run"])), device, devices[:index].count(device))
        for index, (entry, device) in enumerate(zip(entries, devices, strict=True))
    ]
