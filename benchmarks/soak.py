"""Whether a long run leaks: `python benchmarks/soak.py [--backend cuda] [--family sdxl]`.

`impasto train` takes 5,000 steps on a tiny model, and saves, validates and samples 100 times.
The engine and the command that follows it are read from outside, and with `--window` so is a window
that shows the run under Xvfb. The first quarter of the run is for warming up. A reading is flat if
its median over the last quarter is within an allowance of that over the second.

It has a home of its own, so this Python must have the backend's torch.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.common import parser_for, print_header, scratch_folder
from impasto.dataset.synthetic import paint_sunsets
from impasto.gui.state.preferences import Preferences, save_preferences
from impasto.machine.bench import bench_settings
from impasto.runs.folder import RunFolder
from impasto.runs.state import RunWatcher
from impasto.settings.config_file import write_config
from impasto.settings.overrides import build_settings, merge, parse_assignments
from impasto_backends.monitor import Monitor

# Enough for the grid of samples to reach its full size in the first quarter.
ROUNDS = 100
# Over the 2,500 steps between the medians, 8 MiB is 3 KiB a step. One file a save would be 50.
ALLOWED = {"MiB": 8, "files": 1, "threads": 1}
# By who was read and in which unit: the step, and the value then.
Readings = dict[tuple[str, str], list[tuple[int, float]]]


def write_job(options: argparse.Namespace, scratch: Path) -> Path:
    every = max(1, options.steps // ROUNDS)
    busy = {
        "device": {"backend": options.backend},
        "train": {"steps": options.steps},
        "validation": {"every": every},
        "save": {"every": every},
        "sample": {"every": every, "count": 2, "steps": 2},
    }
    changes = merge(busy, parse_assignments(options.set))
    settings = build_settings(bench_settings(options.family, options.size, changes, scratch))
    if (side := settings.data.resolution or 0) >= 64 and not settings.data.folders[0].before:
        # A second bucket, which has a graph of its own.
        paint_sunsets(scratch / "pictures" / "wide", 3, ((2 * side, side),))
    write_config(scratch / "job.toml", settings)
    return scratch / "job.toml"


@contextlib.contextmanager
def window_on_the_run() -> Iterator[int]:
    """Open a window that shows the run, and yield its process id."""
    from tests.support.window.driver import Driver, virtual_screen

    save_preferences(Preferences(welcomed=True))
    with virtual_screen() as display, Driver(display) as window:
        window.see("Pause", 120)
        yield window.process.pid


def read_process(pid: int) -> dict[str, float]:
    process = psutil.Process(pid)
    if sys.platform == "win32":
        files = process.num_handles()
    else:
        files = process.num_fds()
    # Linux takes back pages of libraries when it is short, which would hide a leak of that size.
    held = process.memory_info()
    memory = (held.rss - getattr(held, "shared", 0)) / 2**20
    return {"MiB": memory, "files": files, "threads": process.num_threads()}


def watch(command: subprocess.Popen[bytes], watcher: RunWatcher, with_window: bool) -> Readings:
    readings: Readings = defaultdict(list)
    state, monitor, pids = watcher.state, Monitor(), {"command": command.pid}
    with contextlib.ExitStack() as stack:
        while command.poll() is None:
            time.sleep(0.1)
            watcher.poll()
            if not (state.started and 0 < state.step < (state.total or 0)):
                continue
            pids["engine"] = state.started.pid
            if with_window and "window" not in pids:
                pids["window"] = stack.enter_context(window_on_the_run())
            for name, pid in pids.items():
                with contextlib.suppress(psutil.NoSuchProcess):
                    for unit, value in read_process(pid).items():
                        readings[name, unit].append((state.step, value))
            cards = monitor.read().gpus if state.started.backend != "cpu" else ()
            if used := sum(card.memory_used_mib or 0 for card in cards):
                readings["card", "MiB"].append((state.step, used))
    watcher.poll()
    return readings


def judge(name: str, unit: str, series: list[tuple[int, float]], steps: int) -> dict[str, Any]:
    quarters = [[value for step, value in series if 4 * step // steps == n] for n in range(4)]
    if not all(quarters[1:]):
        sys.exit(f"The {name} was not read in every quarter. Did it end early? Try more --steps.")
    medians = [round(statistics.median(values), 1) for values in quarters[1:]]
    growth = round(medians[-1] - medians[0], 1)
    return {
        "of": name,
        "unit": unit,
        "quarters_2_to_4": medians,
        "most": round(max(value for _, value in series), 1),
        "growth": growth,
        "flat": growth <= ALLOWED[unit],
    }


def soak(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    run, began = RunFolder.at(scratch / "run"), time.monotonic()
    arguments = ["train", str(write_job(options, scratch)), "--out", str(run.path)]
    watcher = RunWatcher(run)
    with subprocess.Popen([sys.executable, "-m", "impasto", *arguments], stdout=2) as command:
        readings = watch(command, watcher, options.window)
    state = watcher.state
    if state.status != "finished" or not state.started or not readings:
        sys.exit(f"The run gave no readings to judge: it is {state.status}.\n{run.log_tail()}")
    rows = [judge(*key, series, options.steps) for key, series in readings.items()]
    return {
        "family": options.family,
        "device": state.started.device,
        "plan": state.plan,
        "steps": state.step,
        "samples": len(state.samples),
        "validations": len(state.validations),
        "seconds": round(time.monotonic() - began),
        "readings": rows,
        "flat": all(row["flat"] for row in rows),
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--family", default="ddpm")
    parser.add_argument("--size", choices=("tiny", "full"), default="tiny")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--window", action="store_true")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with scratch_folder() as scratch:
        result = soak(options, scratch)
    if options.json:
        print(json.dumps(result))
    else:
        print("{steps} steps of {family} on {device}, with {samples} samples".format(**result))
        print_header("Reading", "Medians of quarters 2 to 4", "Most", "Growth")
        for row in result["readings"]:
            print("| {of}, {unit} | {quarters_2_to_4} | {most} | {growth:+} |".format(**row))
        print("Flat." if result["flat"] else "Not flat.")
    sys.exit(not result["flat"])


if __name__ == "__main__":
    main()
