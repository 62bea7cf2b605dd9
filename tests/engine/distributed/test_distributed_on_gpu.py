"""The NCCL path of every mode with one rank, against a run that has no ranks."""

import pytest
import torch

from tests.support.ranks import Pair, run_ranks

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
]


def test_one_rank_on_nccl_trains_as_a_plain_run_does(tiny_model, pictures, tmp_path, subtests):
    cases = {
        "data-parallel": (["train.steps=8"], None, {"graph": True}),
        "sharded": (["train.method=full", "train.learning_rate=0.001"], None, {"recompute": 1}),
        "split": ([], 1, {"recompute": 1}),
    }
    model = tiny_model("wan")
    pairs = {
        name: Pair(tmp_path, name, model, pictures, both, [], split, device="cuda", **plan)
        for name, (both, split, plan) in cases.items()
    }
    run_ranks(1, tmp_path, [pair.case for pair in pairs.values()])
    for name, pair in pairs.items():
        with subtests.test(name):
            pair.assert_agrees(0.02)
