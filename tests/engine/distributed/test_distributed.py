"""Two processes on gloo, against one process with the same global batch."""

import sys

import pytest

from tests.support.loras import write_lora
from tests.support.ranks import Pair, run_ranks
from tests.support.rig import TUNED
from tests.support.sliders import NO_PICTURES, PROMPTS

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="one GPU only")]
FULL = ["train.method=full", "train.learning_rate=0.001"]
SLIDER = [*PROMPTS, *NO_PICTURES, "data.resolution=64"]
# The family, its settings, the ranks that share a sample's tokens, and the plan.
CASES = {
    "lora": ("sd15", ["train.accumulation=2", "train.ema=0.5", "data.flip=true", *TUNED], None, {}),
    # Each rank draws half of its pictures.
    "slider": (
        "sd15",
        [*SLIDER, "adapter.conv_rank=2", "loss.function=huber"],
        None,
        {},
    ),
    "experts": ("wan/t2v-a14b", ["train.method=dora"], None, {}),
    # Long enough for the noise mix to adapt.
    "mix": ("ddpm", ["train.steps=66", "train.learning_rate=0.0001"], None, {}),
    "sharded": ("flux1", [*FULL, "train.accumulation=2", "sample.every=4"], None, {"recompute": 1}),
    "sharded-bf16": ("wan", [*FULL, "train.optimizer=adamw8bit"], None, {"precision": "bf16"}),
    # Pictures of 96 x 96 have an odd number of tokens, and each token has its own timestep.
    "split": (
        "wan/ti2v-5b",
        ["model.image_to_video=true", "data.resolution=96", "sample.every=4"],
        2,
        {"recompute": 0.5},
    ),
    "sharded-split": ("wan", [*FULL, *TUNED], 2, {}),
}


def test_two_ranks_train_as_one_process_does(tiny_model, pictures, tmp_path, subtests):
    write_lora(tiny_model("z-image"), helper := tmp_path / "helper.safetensors")
    turbo = "z-image", [f"model.training_adapter={helper}", "sample.every=4"], None, {}
    pairs = {}
    for name, (family, both, split, plan) in (CASES | {"turbo": turbo}).items():
        shared = [
            "device.gpus=0,1",
            f"device.sequence_split={split}" if split else "train.batch_size=1",
        ]
        pairs[name] = Pair(
            tmp_path, name, tiny_model(family), pictures, both, shared, split, **plan
        )
    run_ranks(2, tmp_path, [pair.case for pair in pairs.values()])
    for name, pair in pairs.items():
        with subtests.test(name):
            pair.assert_agrees(0.2 if "bf16" in name else 2e-3)
