"""Noise levels, loss weights, schedules and the optimizer, each against an outside reference."""

import math
from typing import get_args

import pytest
import torch
from diffusers import DDPMScheduler
from diffusers.optimization import get_scheduler
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from diffusers.training_utils import compute_density_for_timestep_sampling, compute_snr
from transformers.optimization import get_cosine_with_min_lr_schedule_with_warmup

from impasto.engine.optimizers.optimizer import Optimizer
from impasto.engine.training.schedule import learning_rate
from impasto.engine.training.trainer import AdapterTrainer
from impasto.settings.schema import OptimizerName, TrainSettings
from tests.support.rig import assert_near, assert_same

pytestmark = pytest.mark.heavy

SHAPE = torch.Size((16, 1, 128, 128))
QUANTILES = [0.05, 0.3, 0.5, 0.8, 0.95]


@pytest.mark.parametrize("prediction", ["epsilon", "v"])
def test_min_snr_weights(rig, prediction):
    rig = rig("sd15", "noise.min_snr_gamma=5", f"model.prediction={prediction}")
    timesteps = torch.tensor([0, 20, 200, 999])
    snr = compute_snr(DDPMScheduler.from_config(rig.model.config("scheduler")), timesteps)
    weights = [rig.family.process.loss_weight(int(t)) for t in timesteps]
    assert weights == pytest.approx((snr.clamp(max=5) / (snr + (prediction == "v"))).tolist(), 1e-3)


def test_diffusion_timesteps_cover_the_whole_range(rig):
    process = rig("sd15").family.process
    assert [process.timestep(q, SHAPE) for q in (0, 0.5, 1 - 1e-12)] == [0, 500, 999]


@pytest.mark.parametrize("name", ["uniform", "logit_normal", "mode"])
def test_flow_distributions_equal_diffusers(rig, name):
    shape = ["noise.logit_mean=0.4", "noise.logit_std=1.3"] if name == "logit_normal" else []
    process = rig("flux1", f"noise.distribution={name}", "noise.shift=1", *shape).family.process
    torch.manual_seed(0)
    drawn = compute_density_for_timestep_sampling(name, 200_000, 0.4, 1.3, 1.29)
    expected = drawn.quantile(torch.tensor(QUANTILES)).tolist()
    assert [process.timestep(q, SHAPE) / 1000 for q in QUANTILES] == pytest.approx(
        expected, abs=6e-3
    )


@pytest.mark.parametrize(("setting", "shift"), [("auto", math.exp(calculate_shift(4096))), (3, 3)])
def test_the_shift_moves_the_median(rig, setting, shift):
    process = rig("flux1", f"noise.shift={setting}").family.process
    assert process.timestep(0.5, SHAPE) == pytest.approx(1000 * shift / (1 + shift))


def test_noise_offset_moves_each_channel_as_a_whole(rig):
    (plain,) = rig("sd15").batches().training(1)
    (offset,) = rig("sd15", "noise.offset=0.5").batches().training(1)
    moved = (offset.target - plain.target).flatten(2)
    assert moved.std(2).max() < 1e-6
    assert 0.1 < moved.mean(2).std() < 1.5


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("constant", "constant_with_warmup"),
        ("linear", "linear"),
        ("cosine", "cosine"),
        ("cosine_restarts", "cosine_with_restarts"),
        ("polynomial", "polynomial"),
    ],
)
def test_schedules_equal_diffusers_but_waste_no_step_at_zero(ours, theirs):
    settings = TrainSettings(schedule=ours, steps=50, warmup_steps=5, learning_rate=1)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    (reference,) = get_scheduler(theirs, optimizer, None, 5, 50, num_cycles=3, power=2).lr_lambdas
    expected = [reference(n) for n in (*range(1, 6), *range(5, 50))]
    rates = [learning_rate(settings, step) for step in range(1, 51)]
    assert rates == pytest.approx(expected, abs=1e-6)
    assert min(rates) > 0


def test_a_minimum_rate_equals_transformers():
    length = {"steps": 50, "warmup_steps": 5, "learning_rate": 1}
    settings = TrainSettings(schedule="cosine", min_rate_ratio=0.2, **length)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = get_cosine_with_min_lr_schedule_with_warmup(optimizer, 5, 50, min_lr_rate=0.2)
    expected = [theirs.lr_lambdas[0](n) for n in (*range(1, 6), *range(5, 50))]
    assert [learning_rate(settings, step) for step in range(1, 51)] == pytest.approx(expected)


@pytest.mark.parametrize("clip_norm", [0, 0.01])
@pytest.mark.parametrize("scales_loss", [False, True])
def test_steps_equal_plain_adamw_with_clipping(rig, clip_norm, scales_loss):
    tuning = [f"train.clip_norm={clip_norm}", "train.weight_decay=0.1", "train.beta2=0.9"]
    ours, plain = rig("ddpm", *tuning).disturb_adapter(), rig("ddpm").disturb_adapter()
    step = AdapterTrainer(
        ours.denoiser, Optimizer(ours.denoiser.adapter, ours.settings.train, scales_loss)
    )
    master, batches = plain.denoiser.adapter.master, ours.batches()
    start = master.clone()
    adamw = torch.optim.AdamW([master], 0.01, (0.9, 0.9), weight_decay=0.1, foreach=False)
    for number in (1, 2, 3):
        result = step(batches.training(number), 0.01).read()
        loss, master.grad = plain.loss_and_gradient(*batches.training(number))
        norm = torch.nn.utils.clip_grad_norm_([master], clip_norm or math.inf)
        adamw.step()
        assert (result.loss, result.gradient_norm) == pytest.approx(
            (loss.item(), norm.item()), rel=1e-3
        )
        assert norm > 0.01
    assert_near(ours.denoiser.adapter.master - start, master - start, 1e-2)


def test_accumulated_batches_equal_one_large_batch(rig, pictures):
    for path in sorted(pictures.glob("*.png")):
        if int(path.stem[-1]) % 3:
            path.unlink()
    whole = rig("ddpm", "train.batch_size=3", "validation.pictures=0").disturb_adapter()
    parts = rig("ddpm", "train.batch_size=1", "train.accumulation=3", "validation.pictures=0")
    assert [len(batch.weight) for batch in whole.batches().training(1)] == [3]
    assert_near(
        whole.loss_and_gradient(*parts.batches().training(1))[1],
        whole.loss_and_gradient(*whole.batches().training(1))[1],
    )


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_step_that_is_not_finite_changes_nothing_but_the_loss_scale(rig, poison):
    rig = rig("ddpm")
    optimizer = Optimizer(rig.denoiser.adapter, rig.settings.train, scales_loss=True)
    step, batches = AdapterTrainer(rig.denoiser, optimizer), rig.batches()
    assert not step(batches.training(1), 0.01).read().skipped
    before, weights = optimizer.state(), rig.denoiser.adapter.master.clone()
    (bad,) = batches.training(2)
    bad.target[0, 0, 0, 0, 0] = poison

    assert step([bad], 0.01).read().skipped
    after = optimizer.state()
    assert after.pop("loss_scale") == before.pop("loss_scale") / 2
    assert (before.pop("clean_steps"), after.pop("clean_steps")) == (1, 0)
    assert_same(after, before)
    assert_same(rig.denoiser.adapter.master, weights)
    assert not step(batches.training(3), 0.01).read().skipped


def test_the_loss_scale_grows_after_many_clean_steps(rig):
    rig = rig("ddpm")
    optimizer = Optimizer(rig.denoiser.adapter, rig.settings.train, scales_loss=True)
    first = optimizer.loss_scale.item()
    for _ in range(1000):
        optimizer.update(torch.zeros(()), torch.zeros(()))
    assert optimizer.loss_scale.item() == 2 * first


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_narrow_types_follow_fp32(rig, precision):
    wide, narrow = rig("flux1").train(), rig("flux1", name="narrow", precision=precision).train()
    assert narrow.losses() == pytest.approx(wide.losses(), rel=0.02)
    norms = [[event.gradient_norm for event in run.events("step")] for run in (narrow, wide)]
    assert norms[0] == pytest.approx(norms[1], rel=0.15)


def test_pure_noise_is_trained_under_min_snr(rig):
    terminal = "model.prediction=v", "model.zero_terminal_snr=true", "noise.min_snr_gamma=5"
    process = rig("sd15", *terminal).family.process
    assert process.loss_weight(999) == 1


def test_a_picture_weighs_the_same_in_a_short_batch(rig):
    rig = rig("ddpm", "train.batch_size=3", "data.resolution=128")
    batches = rig.batches()
    epoch = [batches.training(step)[0].weight for step in range(1, 4)]
    assert {len(weights) for weights in epoch} == {2, 3}
    assert torch.cat(epoch).tolist() == pytest.approx([3 / 8] * 8)
    assert [batches.step_weight(step) for step in range(1, 4)] == pytest.approx(
        [weights.sum().item() for weights in epoch]
    )


@pytest.mark.parametrize("optimizer", get_args(OptimizerName))
def test_weight_decay_spares_doras_magnitudes(rig, optimizer):
    chosen = f"train.optimizer={optimizer}", "train.weight_decay=0.5", "train.learning_rate=0.5"
    training = rig("ddpm", "train.method=dora", *chosen).training
    before = training.denoiser.adapter.weights()
    training.optimizer.update(torch.tensor(0.5), torch.zeros(()))
    for name, value in training.denoiser.adapter.weights().items():
        if not name.endswith(".up"):
            assert (value == before[name]).all() == name.endswith(".magnitude")
