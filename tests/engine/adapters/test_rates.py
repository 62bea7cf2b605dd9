"""LoRA+ and learning rates by block, and a run that has every setting of the adapter."""

import itertools

import pytest
import torch
from torch import nn

from impasto.engine.adapters.adapter import Part
from impasto.engine.link import Interrupted
from impasto.engine.optimizers.optimizer import Optimizer
from impasto.planning.optimizers import OPTIMIZERS
from impasto.settings.schema import TrainSettings
from tests.support.adapted import adapted
from tests.support.rig import assert_near, assert_same, at_step

RATES = {"loraplus_ratio": 4, "block_rates": ["[0-2]=0.5", "^2$ = 3"]}
FACTORS = {"0.down": 0.5, "0.up": 2, "1.down": 0.5, "1.up": 2}
FACTORS |= {"2.down": 3, "2.up": 12, "3.down": 1, "3.up": 4}


def first_move(optimizer, **settings):
    _, adapter = adapted([nn.Linear(64, 64) for _ in range(4)], **settings)
    start = {name: view.clone() for name, view in adapter.split(adapter.master).items()}
    for name, view in adapter.split(adapter.gradient).items():
        view.copy_(torch.arange(view.numel()).view(view.shape).add(int(name[0])).cos())
    train = TrainSettings(optimizer=optimizer, weight_decay=0)
    rate = torch.tensor(1000 if optimizer == "prodigy" else 0.01)
    Optimizer(adapter, train, False).update(rate, torch.zeros(()))
    return {name: view - start[name] for name, view in adapter.split(adapter.master).items()}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_matrix_moves_by_its_blocks_factor_and_an_up_by_the_ratio_too(optimizer):
    plain, tuned = first_move(optimizer), first_move(optimizer, **RATES)
    for name, factor in FACTORS.items():
        assert_near(tuned[name], factor * plain[name], 1e-3)


def test_weights_of_one_rate_lie_together_so_that_they_share_a_kernel():
    _, adapter = adapted([nn.Linear(4, 4) for _ in range(4)], **RATES)
    runs = itertools.groupby(adapter.rate_factors[name] for name in adapter.shapes)
    assert len(list(runs)) == len(set(FACTORS.values()))


@pytest.mark.parametrize(("own", "ratio"), [(None, 4), (1, 1), (8, 8)])
def test_text_encoders_have_their_own_ratio_and_no_blocks(own, ratio):
    others = {"te": Part(nn.Sequential(nn.Linear(4, 4)), ["0"], 0.25)}
    _, adapter = adapted([nn.Linear(4, 4)], others=others, text_loraplus_ratio=own, **RATES)
    assert [adapter.rate_factors[f"te.0.{kind}"] for kind in ("down", "up")] == [0.25, ratio / 4]


@pytest.mark.heavy
@pytest.mark.usefixtures("short_validation")
def test_a_run_with_all_of_them_resumes_exactly(rig):
    choices = [
        *("adapter.conv_rank=2", "adapter.conv_alpha=1", "adapter.max_norm=0.01"),
        *("adapter.dropout=0.1", "adapter.rank_dropout=0.1", "adapter.module_dropout=0.1"),
        *("adapter.loraplus_ratio=4", "adapter.block_rates=['mid_block=0', 'up_blocks=0.5']"),
        *("train.optimizer=came", "train.steps=3", "data.resolution=64"),
    ]
    whole = rig("sd15", *choices, name="whole").train().weights()
    with pytest.raises(Interrupted):
        rig("sd15", *choices).train(at_step(1, "pause"))
    assert_same(rig("sd15", *choices).train().weights(), whole)

    assert not any(name.startswith("mid_block") for name in whole)
    layer = "up_blocks.0.resnets.0.conv1"
    change = whole[f"{layer}.up"].flatten(1) @ whole[f"{layer}.down"].flatten(1)
    assert (change / 2).norm() == pytest.approx(0.01, rel=1e-3)
