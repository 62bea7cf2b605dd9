"""Keeps the queue moving without a daemon: each engine wakes the runs that are next."""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import FrameType

from pydantic import ValidationError

from impasto.runs import events
from impasto.runs.folder import RunFolder
from impasto.runs.processes import commands, queue, sleepers, variables
from impasto.runs.processes.launch import Launch, Ticket, launch_again
from impasto_system.actions import action
from impasto_system.errors import ImpastoError

# Taken before an engine activates its GPU, whose variables would hide the others from a woken run.
_FIRST_ENVIRON = dict(os.environ)
_terminated = threading.Event()


@contextlib.contextmanager
def take_turn(
    run: RunFolder,
    launch: Launch,
    while_waiting: Callable[[int], None],
    end_engine: Callable[[], None],
) -> Iterator[None]:
    """Wait for an engine's devices. After `end_engine`, `while_waiting` must raise."""
    _note_termination()
    seen: list[RunFolder] = []

    def wait(ahead: int) -> None:
        # This comes first, so that falling asleep cannot swallow the user's own pause.
        while_waiting(ahead)
        if ahead > 1 and queue.fall_asleep(run):
            end_engine()
            while_waiting(ahead)
        # An engine that crashes wakes nobody, and this one would wait behind a sleeper for ever.
        if (due := queue.due()) != seen:
            seen[:] = due
            _wake_others(run)

    # Whoever watches a run in a terminal, or waits for its samples, needs its engine to stay.
    can_sleep = launch.assignment.task == "train" and launch.assignment.owner is None
    python, own = Path(sys.executable), variables.of_a_run(_FIRST_ENVIRON)
    ticket = Ticket(python=python, launch=launch, variables=own).stored() if can_sleep else None
    with queue.acquire_devices(run, launch.devices, wait, ticket):
        _wake_others(run)
        yield


def pass_turn(run: RunFolder, emit: Callable[[events.Event], None]) -> None:
    """Leave the queue as an engine ends, after its `Ended` event, and wake the next runs."""
    with _logging_errors():
        queue.leave(run, is_forced=_terminated.is_set())
        if (place := queue.place_of(run)) and place.is_asleep:
            emit(events.Queued(ahead=place.ahead))
    if not _terminated.is_set():
        _wake_others(run)


def wake_due(environ: Mapping[str, str], but: RunFolder | None = None) -> None:
    """Start an engine for each sleeping run that is near the front. One that fails is held."""
    failures = []
    while run := next((run for run in queue.due() if run != but), None):
        try:
            _wake(run, environ)
        except ImpastoError as error:
            failures.append(error)
            if run in queue.due():
                break
    sleepers.record_places()
    if failures:
        raise failures[0]


def _wake(run: RunFolder, environ: Mapping[str, str]) -> None:
    with run.launch_lock(), queue.waking(run) as stored:
        if stored is None:
            return
        try:
            ticket = Ticket.model_validate(stored)
        except ValidationError as error:
            go_on = action("go on with it", "queue", "resume")
            raise ImpastoError(
                f"The queue's entry for {run.path} is damaged.", "", go_on
            ) from error
        # The engine that has just put it to sleep may not have exited yet.
        commands.wait_until_ended(run)
        launch_again(run, ticket, variables.for_waking(ticket.variables, environ))


def _wake_others(run: RunFolder) -> None:
    with _logging_errors():
        wake_due(_FIRST_ENVIRON, but=run)


@contextlib.contextmanager
def _logging_errors() -> Iterator[None]:
    """Keep trouble with other runs from failing this one."""
    try:
        yield
    except (ImpastoError, OSError):
        traceback.print_exc()


def _note_termination() -> None:
    """Tell a shutdown's SIGTERM from the user's pause, since both end a run as paused."""
    pause = signal.getsignal(signal.SIGTERM)

    def note(number: int, frame: FrameType | None) -> None:
        _terminated.set()
        if callable(pause):
            pause(number, frame)

    signal.signal(signal.SIGTERM, note)
