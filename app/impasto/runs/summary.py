"""Every known run at a glance, from the end of its events, so that long runs cost no more."""

import contextlib
from dataclasses import dataclass, field, replace
from pathlib import Path

from impasto.runs import events, history
from impasto.runs.folder import RunFolder
from impasto.runs.processes import queue
from impasto.runs.state import RunState, Status
from impasto.settings.resolved import ResolvedSettings
from impasto_system.errors import ImpastoError

_TAIL_BYTES = 48_000


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    run: RunFolder
    # None if they cannot be read.
    settings: ResolvedSettings | None = None
    # From the first event and the last ones, so its curves and its samples are not whole.
    state: RunState = field(default_factory=RunState)
    status: Status = "new"
    step: int = 0
    changed: float = 0
    seconds_per_step: float | None = None
    # What it first trained on, and None if that has since changed.
    device: str | None = None
    # Runs before it on its device; None if it has no place in the queue.
    ahead: int | None = None

    @property
    def total(self) -> int | None:
        return self.settings.train.steps if self.settings else None

    @property
    def is_active(self) -> bool:
        return self.status in ("running", "queued")


# One for each run, with the state of the files that it was read from.
_latest: dict[RunFolder, tuple[object, RunSummary]] = {}


def summarise_runs() -> list[RunSummary]:
    """Those that have a device, those that wait in their order, then the rest, newest first."""
    ahead = {place.run: place.ahead for place in queue.places()}
    glances = [replace(summarise_run(run), ahead=ahead.get(run)) for run in history.known_runs()]
    return sorted(glances, key=lambda g: (not g.is_active, g.ahead or 0 if g.is_active else 0))


def summarise_run(run: RunFolder) -> RunSummary:
    seen = _current(run)
    if seen.is_active and not run.is_alive():
        # It may have ended properly since the first look.
        seen = _current(run)
        return (
            replace(seen, status="failed", state=replace(seen.state, status="failed"))
            if seen.is_active
            else seen
        )
    return seen


def _current(run: RunFolder) -> RunSummary:
    try:
        status = run.events.stat()
        stamp = status.st_size, status.st_mtime, run.config.stat().st_mtime_ns
        if (known := _latest.get(run)) is None or known[0] != stamp:
            known = _latest[run] = stamp, _read(run, status.st_size, status.st_mtime)
        return known[1]
    except (OSError, ImpastoError):
        return RunSummary(run=run, status="failed", state=RunState(status="failed"))


def _read(run: RunFolder, size: int, changed: float) -> RunSummary:
    state, devices = RunState(), set()
    first, tail = _ends(run.events, size)
    for event in filter(None, map(events.decode, [first, *tail])):
        state.apply(event)
        if state.started and state.started.task == "train":
            devices.add(state.started.device)
    settings = None
    with contextlib.suppress(ImpastoError):
        settings = run.settings()
    return RunSummary(
        run=run,
        settings=settings,
        state=state,
        status=state.status,
        step=state.step,
        changed=changed,
        seconds_per_step=state.seconds_per_step,
        device=devices.pop() if len(devices) == 1 else None,
    )


def _ends(path: Path, size: int) -> tuple[bytes, list[bytes]]:
    """The first line, and enough of the last ones to hold a training step if there is any."""
    with path.open("rb") as file:
        first, span = file.readline(), _TAIL_BYTES
        while True:
            start = file.seek(max(len(first), size - span))
            tail = file.read()
            if start == len(first) or b'"type": "step"' in tail:
                return first, tail.splitlines()
            span *= 4
