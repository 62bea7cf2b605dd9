"""The demo: a small real model that draws birds and trucks learns to draw sunsets."""

from pathlib import Path

from impasto.dataset.synthetic import paint_sunsets
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.samples import write_grid
from impasto.runs.state import RunState
from impasto.settings.overrides import Overrides
from impasto_backends.registry import get_backend
from impasto_installers.machine import Machine
from impasto_system.errors import ImpastoError
from impasto_system.home import data_folder
from impasto_system.progress import SILENT, Reporter


def demo_settings(reporter: Reporter = SILENT) -> Overrides:
    """Paint the demo's pictures and return its settings. It takes the CPU if no GPU can train."""
    if obstacle := _gpu_obstacle(Machine.detect()):
        reporter.notice(f"{obstacle.cause} {obstacle.advice}\nThe demo will run on the CPU.")
    pictures = data_folder() / "demo-sunsets"
    paint_sunsets(pictures, 24, brushed=True)
    return {
        "device": {"backend": "cpu"} if obstacle else {},
        "model": {"source": "ddpm-cifar10"},
        "data": {"folders": [str(pictures)]},
        "train": {"steps": 120, "learning_rate": 3e-3, "schedule": "linear"},
        "validation": {"pictures": 4},
        "save": {"every": 60},
        "sample": {"every": 60, "count": 4, "steps": 12},
        "judge": {"rounds": 4},
    }


def write_before_and_after(run: RunFolder, state: RunState) -> Path | None:
    steps = sorted({step for step, _ in state.samples})
    if len(steps) < 2:
        return None
    path = run.path / "before-after.png"
    write_grid(run, state, path, (steps[0], steps[-1]))
    return path


def _gpu_obstacle(machine: Machine) -> ImpastoError | None:
    """Return the problem, if any, that the user must fix before the best GPU can train."""
    best = machine.choices(None, None)[0]
    advice = get_backend(best.backend).advice(machine.host, best.card) if best.card else []
    return machine.obstacle() or next(iter(advice), None)
