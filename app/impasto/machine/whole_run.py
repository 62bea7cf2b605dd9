"""A benchmark of a user's whole run: default settings on mixed photos, with its time by stage."""

import io
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from PIL import Image

from impasto.dataset.synthetic import paint_sunsets
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_spec
from impasto.planning.forecast import needs_pairs
from impasto.runs import events
from impasto.settings.overrides import Overrides, merge
from impasto_system.errors import ImpastoError
from impasto_system.files import write_atomically
from impasto_system.home import cache_folder

# What a phone, a camera and a download folder leave: mostly portraits, in several aspect ratios.
_PHOTO_SIZES = 2 * (
    [(3024, 4032)] * 4
    + [(4032, 3024), (1080, 1920), (2048, 2048), (1200, 1800)]
    + [(1920, 1080), (800, 1000), (736, 920), (1080, 1350)]
)
_TINY_SHRINK = 8
# The stages that recur during a run. Those of start-up are reported in their own words.
_STAGES = {
    "Drawing samples": "samples",
    "Validating": "validation",
    "Drawing pictures to judge": "judging",
    "Judging": "judging",
    "Saving": "checkpoints",
}


def whole_run_settings(family: str, size: str, changes: Overrides) -> Overrides:
    """Return the run's settings, after writing its model and photos if they are missing.

    They stay in the cache, so that a second benchmark finds what a user's second run would.
    """
    spec = family_spec(family)
    home = cache_folder() / "bench" / f"{family}-{size}".replace("/", "-")
    before = home / "before" if needs_pairs(spec) else None
    if not (home / "complete").exists():
        write_random_model(spec, size, home / "model")
        _write_photos(home / "photos", before, _TINY_SHRINK if size == "tiny" else 1)
        (home / "complete").touch()
    data: Overrides = {"folders": [{"path": home / "photos", "before": before}], "trigger": "ohwx"}
    if size == "tiny":
        data["resolution"] = min(spec.recipe.get("data", {}).get("resolution", 32), 64)
    return merge({"model": {"source": str(home / "model")}, "data": data}, changes)


def time_whole_run(log: Sequence[events.Event], began: float, ended: float) -> dict[str, Any]:
    """Divide the wall time between two clock readings among the stages that the log shows."""
    steps = [event for event in log if isinstance(event, events.Step)]
    if len(steps) < 2:
        raise ImpastoError("The run was too short to time.", "Let it take two steps or more.")
    usual_step = statistics.median(b.time - a.time for a, b in pairwise(steps))
    stages: dict[str, float] = defaultdict(float)
    rounds: dict[int, float] = defaultdict(float)
    stage, clock, drawn_until = "launch", began, 0.0
    for event in log:
        seconds, clock = max(0, event.time - clock), max(clock, event.time)
        if isinstance(event, events.Step) and stage != "steps":
            # Nothing marks the end of a stage, so what a step does not explain is still its own.
            stages["steps"] += min(seconds, usual_step)
            seconds -= min(seconds, usual_step)
        stages[stage] += seconds
        if isinstance(event, events.Progress):
            stage = _STAGES.get(event.stage, event.stage.lower())
        elif isinstance(event, events.Step):
            stage = "steps"
        elif isinstance(event, events.Sample):
            rounds[event.step] += stages["samples"] - drawn_until
            drawn_until = stages["samples"]
    stages["exit"] += ended - clock
    return {
        "wall_s": round(ended - began, 2),
        "first_step_s": round(steps[0].time - began, 2),
        "stages": {name: round(seconds, 3) for name, seconds in stages.items()},
        "steps": len(steps),
        "sample_round_s": round(statistics.median(rounds.values()), 2) if rounds else None,
        "samples": sum(isinstance(event, events.Sample) for event in log),
    }


def _write_photos(folder: Path, before: Path | None, shrink: int) -> None:
    with tempfile.TemporaryDirectory(prefix="impasto-bench-") as scratch:
        paintings = paint_sunsets(Path(scratch), len(_PHOTO_SIZES), ((512, 512),), brushed=True)
        for number, (width, height) in enumerate(_PHOTO_SIZES):
            with Image.open(paintings[number]) as painting:
                photo = painting.rotate(15 * number).resize((width // shrink, height // shrink))
            _write_jpeg(folder / f"{number}.jpg", photo)
            if before:
                _write_jpeg(before / f"{number}.jpg", photo.convert("L"))
            caption = "a photo of a woman" + ", in a suit" * (number % 7)
            write_atomically(folder / f"{number}.txt", caption.encode(), durable=False)


def _write_jpeg(path: Path, photo: Image.Image) -> None:
    content = io.BytesIO()
    photo.save(content, "JPEG", quality=90)
    write_atomically(path, content.getvalue(), durable=False)
