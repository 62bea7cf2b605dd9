"""Prints the queue, or a sweep's part of it, with the times at which its runs will be done."""

from pathlib import Path
from typing import Any

from impasto.cli.terminal import out, print_json
from impasto.runs.batches import batch_of
from impasto.runs.phrases import duration
from impasto.runs.processes import queue, sleepers
from impasto.runs.processes.queue import Place
from impasto.runs.starting.sweep import SweepOutlook
from impasto.runs.starting.timetable import (
    Seconds,
    clock_time,
    last_done,
    seconds_needed,
    seconds_until_done,
)
from impasto_system.actions import action


def print_queue(as_json: bool) -> None:
    sleepers.record_places()
    line = queue.places()
    done = seconds_until_done(line, seconds_needed(place.run for place in line))
    if as_json:
        rows = [_as_json(place, done) for place in line]
        print_json({"queue": rows, "seconds_until_done": last_done(done, done)})
        return
    if not line:
        out.print("The queue is empty. `impasto queue add` takes the arguments of `train`.")
    _print_places(line, done)
    is_held = any(place.is_held for place in line)
    for batch in filter(None, dict.fromkeys(map(batch_of, done))):
        runs = [run for run in done if batch_of(run) == batch]
        _print_end(f"The sweep {batch}", last_done(done, runs), is_held)
    _print_end("The queue", last_done(done, done), is_held)
    if is_held:
        out.print(str(action("go on with the runs on hold", "queue", "resume")))


def print_batch(folder: Path, ahead: SweepOutlook, as_json: bool) -> None:
    line, runs = [place for place in queue.places() if not place.is_held], ahead.runs
    others = seconds_needed(place.run for place in line if place.run not in ahead.needed)
    done = seconds_until_done(line, {**others, **ahead.needed})
    seconds = last_done(done, runs)
    if as_json:
        paths = [run.path for run in runs]
        print_json(
            {"batch": folder.name, "folder": folder, "runs": paths, "seconds_until_done": seconds}
        )
        return
    out.print(f"Queued {len(runs)} runs in {folder}.")
    _print_places([place for place in line if place.run in runs], done)
    _print_end("The sweep", seconds, is_held=False)
    out.print(str(action("see how far they are", "queue")))


def _as_json(place: Place, done: Seconds) -> dict[str, Any]:
    return {
        "run": place.run.path,
        "device": place.device,
        "ahead": place.ahead,
        "held": place.is_held,
        "batch": batch_of(place.run),
        "seconds_until_done": done[place.run],
    }


def _print_places(line: list[Place], done: Seconds) -> None:
    for place in line:
        position = f"waiting {place.ahead}" if place.is_waiting else "running"
        seconds = None if place.is_held else done[place.run]
        until = "" if seconds is None else f"  until about {clock_time(seconds)}"
        position = "on hold" if place.is_held else position
        out.print(f"{position:11} {place.device}  {place.run.path}{until}")


def _print_end(what: str, seconds: float | None, is_held: bool) -> None:
    if seconds is not None:
        end = "" if is_held else f", until {clock_time(seconds)}"
        out.print(f"{what} needs about {duration(seconds)}{end}.")
