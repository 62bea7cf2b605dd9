"""Summarises every known run from the tail of its events, so that long runs list as fast."""

import contextlib
import functools
import os
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath

from impasto.runs import events, history
from impasto.runs.folder import RunFolder
from impasto.runs.notes import read_notes
from impasto.runs.processes import queue
from impasto.runs.state import RunState
from impasto.settings.resolved import ResolvedSettings
from impasto_system.errors import ImpastoError
from impasto_system.text import nfc

_TAIL_BYTES = 48_000
_STEPS_OF_AN_ENDED_RUN = 10
_STEP, _ENDED = b'"type": "step"', b'"type": "ended"'


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    run: RunFolder
    # Built from the first event and the last few, so its losses and samples are incomplete.
    state: RunState
    # None if the config cannot be read.
    settings: ResolvedSettings | None = None
    # When the last event was written.
    changed: float = 0
    # Runs before it on its device; None if it has no place in the queue.
    ahead: int | None = None
    # A sample of its best or latest step.
    thumbnail: Path | None = None
    notes: str = ""
    # What a search looks through, besides the name and the status, in lower case.
    keywords: str = ""

    def matches(self, search: str) -> bool:
        """Tell whether every word of `search` occurs in what is known of the run."""
        text = f"{nfc(self.run.path.name).casefold()} {self.state.status} {self.keywords}"
        return all(word in text for word in nfc(search).casefold().split())

    @property
    def total(self) -> int | None:
        return self.settings.train.steps if self.settings else None

    @property
    def is_active(self) -> bool:
        return self.state.status in ("running", "queued")

    @functools.cached_property
    def device(self) -> str | None:
        """The device that it trained on, unless there were several. This reads the whole log."""
        devices = set()
        with contextlib.suppress(OSError, ImpastoError), self.run.events.open("rb") as lines:
            starts = (events.decode(line) for line in lines if b'"type": "started"' in line)
            devices = {
                e.device for e in starts if isinstance(e, events.Started) and e.task == "train"
            }
        return devices.pop() if len(devices) == 1 else None


# Caches each run's summary, with the size and mtimes of the files that it was read from.
_latest: dict[RunFolder, tuple[object, RunSummary]] = {}


def summarise_runs() -> list[RunSummary]:
    """List the running runs, then the queued ones in order, then the rest, newest first."""
    ahead = {place.run: place.ahead for place in queue.places()}
    summaries = [
        replace(each, ahead=ahead[each.run]) if each.run in ahead else each
        for each in map(summarise_run, history.known_runs())
    ]
    active = sorted((each for each in summaries if each.is_active), key=lambda s: s.ahead or 0)
    return [*active, *(each for each in summaries if not each.is_active)]


def summarise_run(run: RunFolder) -> RunSummary:
    summary = _as_recorded(run)
    # A run that waits far back in the queue has no engine, and has not failed.
    if not (summary.is_active and summary.state.is_active) or run.is_alive():
        return summary
    # The run may have ended properly since the first read.
    summary = _as_recorded(run)
    if summary.is_active and summary.state.is_active:
        return replace(summary, state=replace(summary.state, status="failed"))
    return summary


def _as_recorded(run: RunFolder) -> RunSummary:
    try:
        log = run.events.stat()
        stamp = log.st_size, log.st_mtime, run.config.stat().st_mtime_ns, _mtime(run.notes)
        known_stamp, summary = _latest.get(run, (None, None))
        if summary is None or stamp != known_stamp:
            summary = _read_summary(run, log)
            _latest[run] = stamp, summary
        return summary
    except (OSError, ImpastoError):
        return RunSummary(run=run, state=RunState(status="failed"))


def _mtime(file: Path) -> int | None:
    try:
        return file.stat().st_mtime_ns
    except OSError:
        return None


def _read_summary(run: RunFolder, log: os.stat_result) -> RunSummary:
    state, settings, notes = _state_from_ends(run.events, log.st_size), None, ""
    with contextlib.suppress(ImpastoError):
        settings = run.settings()
    with contextlib.suppress(ImpastoError):
        notes = read_notes(run)
    words = [notes, state.verdict.verdict if state.verdict else ""]
    if settings:
        train, data = settings.train, settings.data
        words += [PureWindowsPath(settings.model.source).name, train.method, train.optimizer]
        words += [data.trigger, *(f"{e.path.name} {e.trigger or ''}" for e in data.folders)]
    return RunSummary(
        run=run,
        state=state,
        settings=settings,
        changed=log.st_mtime,
        thumbnail=_thumbnail(run, state),
        notes=notes,
        keywords=nfc(" ".join(words)).casefold(),
    )


def _thumbnail(run: RunFolder, state: RunState) -> Path | None:
    step = state.best_or_last_step
    drawn = (run.samples / each.file for each in state.samples.values() if each.step == step)
    # The events' tail may hold no sample, but the files' names sort by step.
    return (
        next(drawn, None)
        or min(run.samples.glob(f"step-{step:06}-*.png"), default=None)
        or max(run.samples.glob("step-*.png"), default=None)
    )


def _state_from_ends(path: Path, size: int) -> RunState:
    """Apply the first event, and enough of the last ones to hold a step if there is any."""
    with path.open("rb") as file:
        first, span = file.readline(), _TAIL_BYTES
        while True:
            start = file.seek(max(len(first), size - span))
            tail = file.read()
            if start == len(first) or _STEP in tail:
                break
            span *= 4
    state, lines = RunState(), tail.splitlines()
    if lines and _ENDED in lines[-1]:
        # Decoding steps is most of the cost of a list, and only the time left needs many.
        last_steps = set([line for line in lines if _STEP in line][-_STEPS_OF_AN_ENDED_RUN:])
        lines = [line for line in lines if _STEP not in line or line in last_steps]
    for event in filter(None, map(events.decode, [first, *lines])):
        state.apply(event)
    return state
