"""Estimates when each run in the queue will be done."""

import time
from collections.abc import Iterable, Mapping, Sequence

from impasto.planning.resolve import resolve_sketch
from impasto.runs.checkpoints import last_checkpoint
from impasto.runs.folder import RunFolder
from impasto.runs.processes.queue import Place
from impasto.runs.starting.outlook import outlook
from impasto.runs.state import read_state
from impasto_system.errors import ImpastoError
from impasto_system.progress import SILENT, Reporter

Seconds = Mapping[RunFolder, float | None]


def seconds_needed(runs: Iterable[RunFolder], reporter: Reporter = SILENT) -> Seconds:
    """Estimate the time that each run still needs once it has its device. It reads the pictures."""
    needed: dict[RunFolder, float | None] = {}
    for run in dict.fromkeys(runs):
        reporter.progress("Working out the times")
        try:
            needed[run] = _seconds_needed(run)
        except (ImpastoError, OSError):
            needed[run] = None
    return needed


def seconds_until_done(places: Sequence[Place], needed: Seconds) -> Seconds:
    """Add up the times along each device's line. None follows a run whose time is unknown."""
    free_in: dict[str, float | None] = {}
    done: dict[RunFolder, float | None] = {}
    for run in dict.fromkeys(place.run for place in places):
        devices = [place.device for place in places if place.run == run]
        waits, own = [free_in.get(device, 0.0) for device in devices], needed.get(run)
        is_known = None not in waits
        done[run] = max(w or 0 for w in waits) + own if is_known and own is not None else None
        free_in |= dict.fromkeys(devices, done[run])
    return done


def last_done(done: Seconds, runs: Iterable[RunFolder]) -> float | None:
    """Return the seconds until the last of these runs is done, if all their times are known."""
    times = [done[run] for run in runs if run in done]
    return None if None in times or not times else max(each or 0 for each in times)


def clock_time(seconds_from_now: float) -> str:
    """Format a coming moment, such as "14:30", "08:15 tomorrow" or "08:15 on 3 Jan"."""
    now = time.time()
    moment = time.localtime(now + seconds_from_now)
    days = {time.localtime(now + 86_400)[:3]: " tomorrow", time.localtime(now)[:3]: ""}
    day = days.get(moment[:3], f" on {moment.tm_mday} {time.strftime('%b', moment)}")
    return f"{time.strftime('%H:%M', moment)}{day}"


def _seconds_needed(run: RunFolder) -> float | None:
    state = read_state(run)
    if state.is_sampling:
        # Samples take moments beside a run, and must not leave all later times unknown.
        return 0
    if state.seconds_left is not None:
        return state.seconds_left
    job, _ = resolve_sketch(run.stored())
    done = last.step if (last := last_checkpoint(run)) else 0
    return outlook(job).seconds * max(0, 1 - done / job.settings.train.steps)
