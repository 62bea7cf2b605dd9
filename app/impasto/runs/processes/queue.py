"""The queue: which run has each device, and which wait for it.

Only a device's first two runs need an engine. The others sleep, as a ticket from which an engine
wakes them (see `turns.py`). Once no engine is left, as after a restart, they are all on hold.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import psutil
from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, ValidationError

from impasto.runs.folder import RunFolder
from impasto.runs.shared_list import SharedList
from impasto_system.actions import action
from impasto_system.errors import Refused
from impasto_system.home import data_folder
from impasto_system.paths import can_be_path

# What starts a run's engine again. The queue stores it, and does not look into it.
Ticket = dict[str, Any]
# The next in line stays awake, so that it can take over from an engine that crashes.
_MOST_AHEAD_AWAKE = 1


@dataclass(frozen=True)
class Place:
    run: RunFolder
    device: str
    # 0 for the run that has the device. A run on hold counts all that would go before it.
    ahead: int
    # It has no engine for now.
    is_asleep: bool = False
    # It will not start until the user says so.
    is_held: bool = False

    @property
    def is_waiting(self) -> bool:
        return self.ahead > 0 or self.is_asleep


class _Process(BaseModel):
    pid: int = Field(gt=0, lt=2**31)
    # A PID alone may be another process's after a restart.
    created: float

    @classmethod
    def this(cls) -> Self:
        return cls(pid=os.getpid(), created=psutil.Process().create_time())

    def is_running(self) -> bool:
        try:
            process = psutil.Process(self.pid)
            is_same = abs(process.create_time() - self.created) < 5
            return is_same and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False


class _Entry(BaseModel):
    run: str
    device: str
    state: Literal["waiting", "working", "asleep", "held", "borrowing"] = "waiting"
    ticket: Ticket | None = None
    # A process that keeps the place while the run has no engine.
    keeper: _Process | None = None
    # Its folder cannot be reached, as on an unplugged drive. It keeps its place, but is passed by.
    is_away: bool = Field(False, exclude=True)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.run))

    @property
    def is_asleep(self) -> bool:
        return self.state in ("asleep", "held")

    @property
    def is_in_line(self) -> bool:
        """Whether those behind it have to wait for it."""
        return self.state != "held" and not self.is_away

    def is_attended(self) -> bool:
        """Tell whether a process is there for this entry."""
        if self.keeper and self.keeper.is_running():
            return True
        return self.state in ("waiting", "working") and self.folder.is_alive()


def _is_sound(stored: object) -> bool:
    try:
        return can_be_path(_Entry.model_validate(stored).run)
    except ValidationError:
        return False


_QUEUE = SharedList("queue", _is_sound)


def places() -> list[Place]:
    """List the runs' places in order, those on hold last."""
    return _places(_current(_QUEUE.read()))


def place_of(run: RunFolder) -> Place | None:
    return next((place for place in places() if place.run == run), None)


def move(run: RunFolder, ahead: int) -> None:
    """Move a waiting run so that `ahead` runs precede it, counting the one that is running."""
    with _editing() as entries:
        mine = _waiting_places(entries, run)
        # All devices share one order of runs, so two runs cannot deadlock.
        others = [entry for entry in _held_last(entries) if entry.folder != run]
        order, passed = list(dict.fromkeys(entry.run for entry in others)), []
        for place in mine:
            line = [each for each in _places(others) if each.device == place.device]
            is_busy = any(not each.is_waiting for each in line)
            passed += [str(each.run.path) for each in line[: max(int(is_busy), ahead)]]
        order.insert(max(map(order.index, passed), default=-1) + 1, str(run.path))
        entries.sort(key=lambda entry: order.index(entry.run))


def withdraw(run: RunFolder) -> None:
    """Take a run out of the queue."""
    with _editing() as entries:
        entries[:] = [entry for entry in entries if entry.folder != run]


def withdraw_if_asleep(run: RunFolder) -> None:
    """Ready a run for a new engine, which must not pass for the one that had its old place."""
    # The edit also stores that the last engine is gone, and so which runs are on hold.
    with _editing() as entries:
        entries[:] = [entry for entry in entries if entry.folder != run or not entry.is_asleep]


@contextlib.contextmanager
def kept_waiting(run: RunFolder) -> Iterator[None]:
    """Keep a waiting run from beginning, and refuse any other. The whole queue stands still."""
    with _editing() as entries:
        _waiting_places(entries, run)
        yield


@contextlib.contextmanager
def keeping_turn(run: RunFolder) -> Iterator[None]:
    """Keep a run's place while its engine is ended and another is started."""
    _change(run, keeper=_Process.this())
    try:
        yield
    finally:
        _change(run, keeper=None)


@contextlib.contextmanager
def acquire_devices(
    run: RunFolder,
    devices: Iterable[str],
    while_waiting: Callable[[int], None],
    ticket: Ticket | None = None,
) -> Iterator[None]:
    """Join every device's queue at once, and acquire all of the devices or none.

    `while_waiting` is told how many runs are ahead, and may raise. Without a `ticket`, the place
    lasts only as long as the engine. It stays until that has exited, which frees its memory.
    """
    mine = [_Entry(run=str(run.path), device=key, ticket=ticket) for key in dict.fromkeys(devices)]
    with _editing() as entries:
        before = [entry for entry in entries if entry.folder == run]
        keeps_place = [entry.device for entry in before] == [
            entry.device for entry in mine
        ] and any(entry.keeper or entry.state == "waiting" for entry in before)
        at = entries.index(before[0]) if keeps_place else len(entries)
        entries[:] = [
            *(entry for entry in entries[:at] if entry.folder != run),
            *mine,
            *(entry for entry in entries[at:] if entry.folder != run),
        ]
    with _wait_for_devices(mine, while_waiting):
        _change(run, state="working")
        yield


@contextlib.contextmanager
def borrow_device(device: str, while_waiting: Callable[[int], None]) -> Iterator[None]:
    """Acquire a device for brief work that is not a run, right after the run that has it.

    The place lasts as long as this process, which should exit once the device `is_wanted`.
    """
    name = _borrower_name()
    mine = _Entry(run=name, device=device, state="borrowing", keeper=_Process.this())
    with _editing() as entries:
        entries[:] = [entry for entry in entries if entry.run != name]
        line = [at for at, e in enumerate(entries) if e.device == device and e.is_in_line]
        busy = [at for at in line if entries[at].state in ("working", "borrowing")]
        entries.insert(max([*line[:1], *busy], default=-1) + 1, mine)
    try:
        held = _wait_for_devices([mine], while_waiting)
    except BaseException:
        withdraw(mine.folder)
        raise
    with held:
        yield


def is_wanted(device: str) -> bool:
    """Tell whether a run that is not on hold, or another borrower, is in line for a device."""
    others = (entry for entry in _current(_QUEUE.read()) if entry.run != _borrower_name())
    return any(entry.device == device and entry.is_in_line for entry in others)


def fall_asleep(run: RunFolder) -> bool:
    """Put a run to sleep if it can be woken and is far back. If so, its engine must exit."""
    with _editing() as entries:
        is_far = any(p.run == run and p.ahead > _MOST_AHEAD_AWAKE for p in _places(entries))
        mine = [entry for entry in entries if entry.folder == run and entry.ticket and is_far]
        for entry in mine:
            entry.state = "asleep"
    return bool(mine)


def leave(run: RunFolder, is_forced: bool) -> None:
    """Give up an ending engine's place, unless its run sleeps.

    A run whose end `is_forced` on it, as by a shutdown, is put on hold with the others that wait.
    """
    with _editing() as entries:
        others_wait = any(e.ticket and e.folder != run and not e.is_away for e in entries)
        for entry in [entry for entry in entries if entry.folder == run and not entry.is_asleep]:
            if is_forced and entry.ticket and (others_wait or entry.state == "waiting"):
                entry.state = "held"
            elif entry.keeper:
                entry.state, entry.ticket = "waiting", None
            elif entry.state == "working":
                entry.ticket = None
            else:
                entries.remove(entry)


def due() -> list[RunFolder]:
    """List the sleeping runs that should have an engine by now."""
    return list(dict.fromkeys(place.run for place in places() if _is_due(place)))


@contextlib.contextmanager
def waking(run: RunFolder) -> Iterator[Ticket | None]:
    """Yield the ticket of a run that is still `due`. If its start fails, it is put on hold."""
    with _editing() as entries:
        is_due = any(place.run == run and _is_due(place) for place in _places(entries))
        mine = [entry for entry in entries if entry.folder == run and is_due]
        for entry in mine:
            entry.state, entry.keeper = "waiting", _Process.this()
    if not mine:
        yield None
        return
    try:
        yield mine[0].ticket
    except BaseException:
        _change(run, state="held", keeper=None)
        raise
    _change(run, keeper=None)


@contextlib.contextmanager
def releasing(tickets: Mapping[RunFolder, tuple[list[str], Ticket]]) -> Iterator[None]:
    """Line up runs on hold, with new devices and tickets. Wake those that are `due` within."""
    keeper = _Process.this()
    with _editing() as entries:
        held = {entry.folder for entry in entries if entry.state == "held"} & tickets.keys()
        entries[:] = [entry for entry in entries if entry.folder not in held]
        entries += [
            _Entry(run=str(run.path), device=key, state="asleep", ticket=ticket, keeper=keeper)
            for run, (devices, ticket) in tickets.items()
            if run in held
            for key in devices
        ]
    try:
        yield
    finally:
        with _editing() as entries:
            for entry in entries:
                # An engine may have become the keeper of a run that it is waking.
                if entry.folder in held and entry.keeper == keeper:
                    entry.keeper = None


def _borrower_name() -> str:
    return f"process-{os.getpid()}"


def _wait_for_devices(
    mine: list[_Entry], while_waiting: Callable[[int], None]
) -> contextlib.ExitStack:
    locks = [FileLock(data_folder() / f"device-{entry.device}.lock") for entry in mine]
    while True:
        with _editing() as entries:
            if not (listed := [entry for entry in entries if entry.run == mine[0].run]):
                entries += mine
            for entry in listed:
                # While its drive was away, this engine could not be seen to live.
                entry.state = entry.state if entry.is_away else mine[0].state
            line = [entry for entry in entries if entry.is_in_line or entry.run == mine[0].run]
            ahead = _count_ahead(line)[mine[0].run]
        if ahead == 0:
            with contextlib.suppress(Timeout), contextlib.ExitStack() as taken:
                for lock in locks:
                    taken.enter_context(lock.acquire(blocking=False))
                return taken.pop_all()
        while_waiting(max(1, ahead))
        time.sleep(0.5)


@contextlib.contextmanager
def _editing() -> Iterator[list[_Entry]]:
    with _QUEUE.editing() as stored:
        yield (entries := _current(stored))
        stored[:] = [entry.model_dump(exclude_defaults=True) for entry in entries]


def _change(run: RunFolder, **values: object) -> None:
    with _editing() as entries:
        entries[:] = [e.model_copy(update=values) if e.folder == run else e for e in entries]


def _current(stored: list[Any]) -> list[_Entry]:
    """Bring the stored entries up to date with the processes that have ended since."""
    entries = list(map(_Entry.model_validate, stored))
    attended = {entry.run for entry in entries if entry.is_attended()}
    is_moving = any(entry.run in attended and entry.state != "borrowing" for entry in entries)
    # A restart ends the engine that is next in line too. Runs that had no engine prove nothing.
    died_together = not is_moving and any(entry.state == "waiting" for entry in entries)
    current = []
    for entry in entries:
        if entry.run not in attended:
            if not entry.ticket or (entry.state == "working" and not died_together):
                continue
            entry.state = "asleep" if is_moving and entry.state != "held" else "held"
        entry.is_away = entry.run not in attended and not entry.folder.exists()
        current.append(entry)
    # A run that comes back waits for the one that has passed it and begun.
    return sorted(current, key=lambda entry: entry.state != "working")


def _held_last(entries: list[_Entry]) -> list[_Entry]:
    return sorted(entries, key=lambda entry: entry.state == "held")


def _count_ahead(entries: list[_Entry]) -> dict[str, int]:
    devices = [entry.device for entry in entries]
    # A multi-GPU run's position is its worst among its devices' queues.
    ahead: dict[str, int] = {}
    for index, entry in enumerate(entries):
        ahead[entry.run] = max(devices[:index].count(entry.device), ahead.get(entry.run, 0))
    return ahead


def _places(entries: list[_Entry]) -> list[Place]:
    runs = [e for e in _held_last(entries) if e.state != "borrowing" and not e.is_away]
    ahead = _count_ahead(runs)
    return [Place(e.folder, e.device, ahead[e.run], e.is_asleep, e.state == "held") for e in runs]


def _waiting_places(entries: list[_Entry], run: RunFolder) -> list[Place]:
    if not (mine := [place for place in _places(entries) if place.run == run and place.is_waiting]):
        raise Refused(f"{run.path} is not waiting.", "", action("list those that are", "queue"))
    return mine


def _is_due(place: Place) -> bool:
    return place.is_asleep and not place.is_held and place.ahead <= _MOST_AHEAD_AWAKE
