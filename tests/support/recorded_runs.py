"""Runs and checkpoints that are written without an engine."""

from pathlib import Path
from typing import Any

import numpy as np

from impasto.planning.resolve import resolve
from impasto.runs import events, history
from impasto.runs.checkpoints import CheckpointMetadata, write_checkpoint
from impasto.runs.folder import RunFolder
from impasto.settings.config_file import write_config


def record_run(
    folder: Path,
    layer: dict[str, Any],
    steps: int,
    *,
    device: str = "CPU",
    family: str = "ddpm",
    outcome: Any = "finished",
) -> RunFolder:
    """Half a second a step, and a peak of 3 GiB."""
    run = RunFolder.at(folder)
    write_config(run.config, resolve(layer).settings)
    told = [
        events.Started(task="train", pid=1, owner=None, backend="cpu", device=device),
        events.TrainingBegan(step=0, total=steps, plan={}),
        *(
            events.Step(step=n, loss=1 / n, learning_rate=0, gradient_norm=0, epoch=0, time=n / 2)
            for n in range(1, steps + 1)
        ),
        *([events.Ended(outcome=outcome, peak_gib=3)] if outcome else []),
    ]
    run.events.write_bytes(b"".join(map(events.encode, told)))
    rest = {"prediction": "", "export_names": {}, "triggers": (), "data_fingerprint": ""}
    about = CheckpointMetadata(step=steps, family=family, rank=1, alpha=1, pictures=1, **rest)
    write_checkpoint(run, about, {}, {})
    history.remember(run)
    return run


def describe(family: str, **changes: Any) -> CheckpointMetadata:
    about = CheckpointMetadata(
        step=3,
        family=family,
        rank=2,
        alpha=1,
        prediction="v",
        export_names={"a.b": "unet.x.y"},
        triggers=("ohwx",),
        pictures=4,
        data_fingerprint="",
    )
    return about.model_copy(update=changes)


def lora(value: float, layer: str = "a.b") -> dict[str, Any]:
    return {f"{layer}.down": np.ones((2, 3), "f4"), f"{layer}.up": np.full((4, 2), value, "f4")}
