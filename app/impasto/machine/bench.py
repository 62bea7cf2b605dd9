"""A benchmark: an ordinary run on random weights and painted pictures, timed by its events."""

import statistics
from itertools import pairwise
from pathlib import Path
from typing import Any

from impasto.dataset.synthetic import paint_clips, paint_pairs, paint_sunsets
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_spec
from impasto.planning.footprint import batch_seconds, vram_gib
from impasto.planning.forecast import describe_workload, forecast, needs_pairs
from impasto.planning.plan import Plan
from impasto.planning.resolve import resolve_recipe
from impasto.planning.speed_records import read_record
from impasto.runs import events
from impasto.runs.events import EventReader
from impasto.runs.folder import RunFolder
from impasto.runs.state import RunState
from impasto.settings.config_file import read_config
from impasto.settings.overrides import Overrides, merge
from impasto_system.errors import ImpastoError

# The first steps autotune kernels and capture CUDA graphs, so they are not timed.
_WARM_UP_STEPS = 4
_TIMED_STEPS = 20


def bench_settings(family: str, size: str, changes: Overrides, scratch: Path) -> Overrides:
    """Write a random model and its pictures into `scratch`, and return the run's settings."""
    spec, pictures = family_spec(family), scratch / "pictures"
    folder = {"path": pictures, "before": f"{pictures}-before" if needs_pairs(spec) else None}
    usual: Overrides = {"resolution": 32, "frames": None, "fps": None}
    usual |= spec.recipe.get("data", {})
    data = {key: usual[key] for key in ("resolution", "frames", "fps")} | {"folders": [folder]}
    if size == "tiny":
        data |= {"resolution": min(data["resolution"], 64), "frames": data["frames"] and 5}
    overrides = merge(
        {
            "model": {"source": str(write_random_model(spec, size, scratch / "model").path)},
            "data": data,
            "train": {"steps": _WARM_UP_STEPS + _TIMED_STEPS + 1, "batch_size": 1},
            "validation": {"pictures": 1, "every": 0},
            "save": {"every": 0},
            "sample": {"every": 0},
        },
        changes,
    )
    _, settings = resolve_recipe(overrides)
    if size == "full" and settings.memory.compile is None:
        # A benchmark is too short to repay compiling, so compile if a run of usual length would.
        _, usual_run = resolve_recipe(merge(overrides, {"train": {"steps": None}}))
        plan = forecast(describe_workload(spec, usual_run), usual_run).plan
        overrides = merge(overrides, {"memory": {"compile": plan.compile}})
    side, batch_size = settings.data.resolution, settings.train.batch_size
    count, frames = 2 * batch_size + 1, settings.data.frames or 1
    if frames > 1 and settings.data.fps:
        paint_clips(pictures, count, (side, side), frames, settings.data.fps)
    else:
        (paint_pairs if needs_pairs(spec) else paint_sunsets)(pictures, count, ((side, side),))
    return overrides


def measure(run: RunFolder, state: RunState) -> dict[str, Any]:
    """Return the median step time, with loading and logging, and the whole run's peak memory.

    The planner's estimates stand beside them. That of time needs the card's measured speeds.
    """
    times = [e.time for e in EventReader(run.events).read() if isinstance(e, events.Step)]
    # With CUDA graphs a step is logged once the next is launched, so the last would seem short.
    times = times[:-1] if state.plan.get("graph") and len(times) > 2 else times
    times = times[min(_WARM_UP_STEPS - 1, max(0, len(times) - 2)) :]
    if len(times) < 2 or state.ended is None:
        raise ImpastoError("The run was too short to time.", "Let it take two steps or more.")
    # The median leaves out pauses, such as for step 0's validation, which follows the first steps.
    seconds = statistics.median(later - earlier for earlier, later in pairwise(times))
    spec, settings = resolve_recipe(read_config(run.config))
    workload, plan = describe_workload(spec, settings), Plan(**state.plan)
    speeds = read_record(state.device).speeds if state.device else None
    planned = speeds and settings.train.accumulation * batch_seconds(workload, plan, speeds)
    return {
        "ms_per_step": round(1000 * seconds, 2),
        "planned_ms": planned and round(1000 * planned, 2),
        "peak_gib": round(state.ended.peak_gib or 0, 2),
        "planned_gib": round(vram_gib(workload, plan), 2),
        "plan": state.plan,
        "device": state.device,
        "batch_size": settings.train.batch_size,
        "resolution": settings.data.resolution,
        "frames": settings.data.frames or 1,
        "rank": settings.adapter.rank,
        "steps_timed": len(times) - 1,
    }
