"""A finished run whose every name is private, written without an engine."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from impasto.runs import events, history
from impasto.runs.checkpoints import write_checkpoint
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.samples import write_sample
from impasto.settings.config_file import write_config
from impasto.settings.overrides import build_settings
from tests.support.recorded_runs import describe, lora

# What each sample is drawn from, and the grey that it is filled with, less its step.
PROMPTS = {"a secret garden": 10, "ohwx in her secret kitchen": 100, "ohwx on the moon": 200}


def publishable_run(
    folder: Path, family: str = "sd15", experts: tuple[str, ...] = (), **layer: Any
) -> RunFolder:
    """Checkpoints and samples at steps 2 and 4, and `secret album/photo.png` beside the run."""
    album, run = folder / "secret album", RunFolder.at(folder / "secret-run")
    album.mkdir()
    Image.new("RGB", (64, 64), "red").save(album / "photo.png")
    complete = {
        "model": {"source": str(folder / "secret-merge.safetensors")},
        "data": {"resolution": 64, "folders": [str(album)]},
        "adapter": {"rank": 2, "alpha": 1},
        "train": {"batch_size": 1, "learning_rate": 1e-4, "steps": 4, "warmup_steps": 0},
        "sample": {"count": 1, "steps": 1, "every": 2, "width": 64, "height": 64},
        "save": {"every": 2, "name": run.path.name},
        "validation": {"every": 0},
    }
    write_config(run.config, build_settings(complete, layer))
    told = [
        events.Started(task="train", pid=1, owner=None, backend="cpu", device="CPU"),
        events.TrainingBegan(step=0, total=4, plan={}),
    ]
    for step in (2, 4):
        weights: dict[str, Any] = {}
        for owner in [f"{expert}/" for expert in experts] or [""]:
            weights |= lora(step, f"{owner}a.b")
        write_checkpoint(run, describe(family, step=step, experts=experts), weights, {})
        told.append(events.Step(step=step, loss=1, learning_rate=0, gradient_norm=0, epoch=0))
        told.append(events.CheckpointSaved(step=step, best_step=None))
        for prompt, grey in PROMPTS.items():
            text = (
                f"{prompt} <lora:secret-run-step-{step:06}:1>\nNegative prompt: secret blur\n"
                "Steps: 1, Sampler: Euler, CFG scale: 5, Seed: 7, Size: 64x64, Model: secret-merge"
            )
            pixels = np.full((1, 64, 64, 3), grey + step, "u1")
            file = write_sample(run.samples, f"{step}-{prompt}", pixels, None, text).picture
            told.append(events.Sample(step=step, column=prompt, prompt=prompt, seed=7, file=file))
    run.events.write_bytes(b"".join(map(events.encode, [*told, events.Ended(outcome="finished")])))
    history.remember(run)
    return run


def grey_of(path: Path) -> int:
    with Image.open(path) as picture:
        return int(np.asarray(picture)[0, 0, 0])
