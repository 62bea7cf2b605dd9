"""Real pretrained weights, downloaded from Hugging Face."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.support.waiting import state_of

pytestmark = pytest.mark.slow


def test_the_demo_halves_the_held_out_loss_and_learns_sunsets(impasto, tmp_path):
    said = json.loads(impasto("demo", "--json", cwd=tmp_path).stdout)
    run = tmp_path / "runs" / "demo"
    assert said["adapter"] == str(run / "demo.safetensors")
    assert said["validation"][-1]["loss"] <= said["validation"][0]["loss"] / 2
    assert said["judged"]["checkpoints"][-1]["likeness"] > 0.3
    assert Image.open(said["before_after"]).height > 300

    def samples(step):
        files = [s.file for s in state_of(run).samples.values() if s.step == step]
        return np.array([Image.open(run / "samples" / file) for file in files], float)

    def roughness(pictures):
        return np.abs(np.diff(pictures, axis=2)).mean()

    before, after = samples(0), samples(said["step"])
    assert np.abs(after - before).mean() > 20
    # A sunset hardly changes from left to right, and a bird or a truck does.
    assert roughness(after) < roughness(before) / 2
