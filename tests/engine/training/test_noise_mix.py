"""The validation loss by noise level, and the mix that follows it."""

import pytest
import torch

from impasto.engine.link import Interrupted
from impasto.runs import noise_mix
from impasto.runs.noise_mix import BANDS
from impasto.runs.outputs.choosing import find_checkpoint
from tests.support.rig import assert_same, at_step

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("count", [1, 3])
def test_validation_has_four_draws_in_each_band(rig, count):
    batches = list(rig("flux1", f"validation.pictures={count}").batches().validation())
    for index, (low, high) in enumerate(BANDS):
        levels = (
            torch.cat([batch.inputs["timestep"] for band, batch in batches if band == index]) / 1000
        )
        assert len(levels) == 4
        assert low < levels.min() < levels.max() < high
    assert sum(batch.weight.sum() for _, batch in batches) == pytest.approx(1)


def test_the_validation_loss_falls_and_depends_on_neither_seed_nor_batch_size(rig):
    first = rig("ddpm", "train.steps=12").train().events("validation")
    other = rig("ddpm", "train.seed=9", "train.batch_size=3", name="b").train().events("validation")
    assert first[-1].loss < 0.97 * first[0].loss
    assert other[0].loss == pytest.approx(first[0].loss, rel=1e-5)


def test_neither_a_pause_nor_validation_changes_an_adaptive_run(rig, monkeypatch):
    monkeypatch.setattr(noise_mix, "_FIRST_REVIEW", 2)
    monkeypatch.setattr(noise_mix, "_DELAY", 4)
    # As in a real run, the untrained model is measured before the first review.
    monkeypatch.setattr("impasto.engine.training.loop._OPENING_STEPS", 1)
    options = "noise.mix=adaptive", "train.steps=10", "validation.every=0"
    whole, broken = (
        rig("ddpm", *options).train(),
        rig("ddpm", *options, "validation.every=3", name="b"),
    )
    for step in (2, 5):
        with pytest.raises(Interrupted):
            broken.train(at_step(step, "pause"))
    assert_same(broken.train().weights(), whole.weights())
    assert list(find_checkpoint(whole.run).metadata.noise_mix.weights) == [2, 4, 8]
    fixed = rig("ddpm", *options, "noise.mix=fixed", name="c").train()
    assert fixed.losses()[:5] == whole.losses()[:5]
    assert fixed.losses()[5:] != whole.losses()[5:]


@pytest.mark.parametrize(
    ("family", "given", "mix"),
    [
        ("flux1", [], "adaptive"),
        ("flux1", ["noise.shift=3"], "fixed"),
        ("sd15", ["noise.min_snr_gamma=5"], "fixed"),
        ("sd15", ["noise.max_timestep=800"], "fixed"),
        ("sd15", ["noise.pyramid_levels=6"], "adaptive"),
        ("sd15", ["validation.pictures=0"], "fixed"),
        ("sd15", ["train.revision=1"], "fixed"),
        ("sd15", ["train.method=full"], "fixed"),
    ],
)
def test_the_mix_adapts_only_where_that_is_proved_and_nothing_else_was_asked(
    rig, family, given, mix
):
    assert rig(family, *given).settings.noise.mix == mix
