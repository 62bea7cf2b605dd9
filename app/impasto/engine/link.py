"""The engine's end of the run folder: events out, commands in. It needs no torch."""

import time

from impasto.engine.tensorboard_log import TensorBoardLog
from impasto.runs import commands, events
from impasto.runs.commands import Command
from impasto.runs.event_log import EventReader, EventWriter
from impasto.runs.folder import RunFolder
from impasto.runs.launch import is_running
from impasto.runs.state import RunState

_SECONDS_BETWEEN_REPORTS = 0.25
_SECONDS_BETWEEN_POLLS = 0.05
_NOTHING = events.Progress(stage="", time=0)


class Interrupted(BaseException):
    """The user asked for a pause or a stop. No `except Exception` in a library may swallow it."""

    def __init__(self, outcome: events.Outcome) -> None:
        self.outcome = outcome


class RunLink:
    """A `Reporter` whose `progress` is also where work can be interrupted."""

    def __init__(self, run: RunFolder, owner: int | None = None) -> None:
        self.run = run
        self._owner = owner
        self._writer, self._reader = EventWriter(run.events), EventReader(run.events)
        self._state = RunState()
        self._requests: set[Command] = set()
        self._polled = 0.0
        self._reported = _NOTHING
        self._tensorboard = TensorBoardLog(run, self.notice)

    def emit(self, event: events.Event) -> None:
        if isinstance(event, events.Step):
            self._reported = _NOTHING
        self._writer.write(event)
        self._tensorboard.hear(event)

    def state(self) -> RunState:
        for event in self._reader.read():
            self._state.apply(event)
        return self._state

    def notice(self, message: str) -> None:
        self.emit(events.Notice(message=message))

    def progress(self, stage: str, done: int = 0, total: int | None = None) -> None:
        self.check_interrupted()
        event, last = events.Progress(stage=stage, done=done, total=total), self._reported
        is_due = event.time - last.time > _SECONDS_BETWEEN_REPORTS and done != last.done
        if stage != last.stage or is_due or done == total or done < last.done:
            self._reported = event
            self.emit(event)

    def request(self, command: Command) -> None:
        self._requests.add(command)

    def take(self, command: Command) -> bool:
        was_asked = command in self._requests
        self._requests.discard(command)
        return was_asked

    def check_interrupted(self) -> None:
        if time.monotonic() - self._polled > _SECONDS_BETWEEN_POLLS:
            self._polled = time.monotonic()
            self._requests |= commands.take_all(self.run)
            if self._owner is not None and not is_running(self._owner):
                self.request("pause")
        if "stop" in self._requests:
            raise Interrupted("stopped")
        if "pause" in self._requests:
            raise Interrupted("paused")

    def close(self) -> None:
        self._tensorboard.close()
        self._writer.close()
