"""The demo: a small real model that draws birds and trucks learns to draw sunsets."""

from pathlib import Path

from impasto.dataset.synthetic import paint_sunsets
from impasto.runs.folder import RunFolder
from impasto.runs.grid import write_grid
from impasto.runs.state import RunState
from impasto.settings.layers import Layer
from impasto_common.home import data_folder


def demo_settings() -> Layer:
    pictures = data_folder() / "demo-sunsets"
    paint_sunsets(pictures, 24, brushed=True)
    return {
        "model": {"source": "ddpm-cifar10"},
        "data": {"folders": [str(pictures)]},
        "train": {"steps": 150, "learning_rate": 3e-3, "schedule": "linear"},
        "validation": {"pictures": 4},
        "save": {"every": 50},
        "sample": {"every": 150},
    }


def write_before_and_after(run: RunFolder, state: RunState) -> Path | None:
    steps = sorted({step for step, _ in state.samples})
    if len(steps) < 2:
        return None
    path = run.path / "before-after.png"
    write_grid(run, state, path, (steps[0], steps[-1]))
    return path
