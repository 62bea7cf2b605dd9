"""Keeps what this release stores, for later ones to open: `python tests/released/record.py`.

The model's weights are kept too, and FOLDER stands for the place, so any machine can resume it.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

from impasto import __version__
from impasto.dataset.editing.picture_lists import leave_out
from impasto.dataset.synthetic import paint_sunsets
from impasto.gui.state.preferences import Preferences, save_preferences
from impasto.models import library
from impasto.runs.folder import RunFolder
from impasto.runs.processes import commands
from impasto.runs.starting.start import start_training
from impasto.runs.state import read_state
from impasto.settings.config_file import read_config
from impasto.settings.presets import presets_folder, write_preset

CONFIG = {
    "model": {"source": "model"},
    "data": {"folders": [{"path": "pictures", "repeats": 2}], "resolution": 32, "flip": True},
    "adapter": {"rank": 2, "alpha": 1},
    "train": {"steps": 8, "batch_size": 2, "learning_rate": 0.003, "schedule": "cosine"},
    "validation": {"pictures": 1, "every": 4},
    "save": {"name": "sunsets", "every": 4, "dtype": "fp32"},
    # Slow enough for a pause to arrive while step 4's is drawn.
    "sample": {"every": 4, "count": 1, "steps": 100},
    "device": {"backend": "cpu"},
}
NOT_KEPT = ("*.lock", "*.log", "cache", "commands", "history", "queue.json", "*.good.json")


def impasto(*arguments):
    subprocess.run([sys.executable, "-m", "impasto", *map(str, arguments)], check=True)


def prepare(folder):
    unet = UNet2DModel(
        sample_size=32,
        block_out_channels=(4, 8),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=2,
    )
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(folder / "model")
    leave_out(folder / "pictures", [paint_sunsets(folder / "pictures", 6)[-1].name])
    write_preset(folder / "config.toml", CONFIG)
    write_preset(presets_folder() / "mine.toml", {"adapter": CONFIG["adapter"]})
    library.add_folder(folder / "model")
    preferences = Preferences(theme="light", scale_percent=150, welcomed=True, runs_folder=folder)
    preferences.draft.add_folder(folder / "pictures")
    preferences.draft.set("train.learning_rate", "0,0002")
    save_preferences(preferences)


def train_and_pause(run, config):
    start_training(run, read_config(config))
    while run.is_alive() and 4 not in read_state(run).validations:
        time.sleep(0.01)
    commands.send(run, "pause")
    commands.wait_until_ended(run)
    assert (read_state(run).status, read_state(run).step) == ("paused", 4), run.log_tail()


def main():
    kept = Path(__file__).with_name(__version__)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        os.environ["IMPASTO_HOME"] = str(folder / "home")
        prepare(folder)
        train_and_pause(run := RunFolder(folder / "run"), folder / "config.toml")
        shutil.copytree(folder, kept, ignore=shutil.ignore_patterns(*NOT_KEPT))
        impasto("export", run.path, "--out", kept / "expected/paused.safetensors")
        impasto("resume", run.path)
        shutil.copy(run.adapter("sunsets"), kept / "expected/finished.safetensors")
    noise = torch.randn(32, generator=torch.Generator().manual_seed(0))
    (kept / "expected/noise.json").write_text(json.dumps(noise.tolist()) + "\n")
    for file in (*kept.rglob("*.json*"), *kept.rglob("*.toml")):
        file.write_bytes(file.read_bytes().replace(bytes(folder), b"FOLDER"))


if __name__ == "__main__":
    main()
