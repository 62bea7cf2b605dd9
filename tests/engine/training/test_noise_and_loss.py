"""Ranges of timesteps, kinds of noise and loss functions, each against its formula."""

import math

import pytest
import torch
from diffusers import DDPMScheduler
from diffusers.training_utils import compute_snr
from torch.nn.functional import interpolate, l1_loss

from impasto.dataset.examples.sampler import SampledExample
from impasto.engine.link import Interrupted
from impasto.engine.training.loss import Batch, for_training, weighted_loss
from impasto.engine.training.noise import Flow
from impasto.engine.training.row_draws import RowDraws
from impasto.engine.training.row_noise import noised_for_training
from impasto.runs.noise_mix import NoiseMix
from impasto.runs.starting.provenance import loss_basis
from impasto.settings.noise import NoiseSettings
from impasto.settings.overrides import BadSetting
from tests.support.rig import TUNED, assert_same, assert_static, at_step

pytestmark = pytest.mark.heavy

LATENT = torch.randn(4, 2, 16, 24, generator=torch.Generator().manual_seed(0)) + 0.5
RANGE = "noise.min_timestep=290", "noise.max_timestep=930"


def timesteps(subject, expert=0, mix=None, count=600):
    example, draws = subject.data.train[0], RowDraws(subject.family)
    groups = ([SampledExample(example, epoch, 0)] for epoch in range(count))
    rows = (draws.draw(group, expert, mix or NoiseMix(), step=100) for group in groups)
    return torch.tensor([[row.timestep, is_small] for (row,), is_small in rows]).float().T


def noise_of(seed=0, **settings):
    """Return the noise in the input, and the noise in the target."""
    noise = NoiseSettings(**settings)
    noised = noised_for_training(LATENT, 1000, seed, Flow({}, noise, 1), noise)
    return noised.latent, noised.target + LATENT


def test_a_range_has_its_lowest_timestep_and_not_its_highest(rig):
    drawn, _ = timesteps(rig("sd15", "noise.min_timestep=570", "noise.max_timestep=573"))
    values, counts = drawn.unique(return_counts=True)
    assert values.tolist() == [570, 571, 572]
    assert counts.tolist() == pytest.approx([200] * 3, abs=35)


def test_a_range_keeps_the_shape_of_a_shifted_distribution(rig):
    drawn, _ = timesteps(rig("flux1", "noise.shift=3", *RANGE), count=2000)
    logits = torch.randn(200_000, generator=torch.Generator().manual_seed(0)) + math.log(3)
    whole, quantiles = 1000 * logits.sigmoid(), torch.linspace(0.1, 0.9, 5)
    expected = whole[(whole >= 290) & (whole < 930)].quantile(quantiles)
    assert drawn.quantile(quantiles).tolist() == pytest.approx(expected.tolist(), abs=15)
    assert 290 <= drawn.min() < drawn.max() < 930


def test_the_adaptive_mix_and_small_copies_stay_within_the_range(rig):
    subject = rig("sd15", *RANGE, "noise.mix=adaptive", "data.small_resolution=64")
    drawn, is_small = timesteps(subject, mix=NoiseMix(weights={0: (9, 0, 0, 0, 0, 0, 1, 9)}))
    assert 290 <= drawn.min() < drawn.max() < 930
    assert (drawn >= 900).float().mean() == pytest.approx(0.75 + 0.25 * 30 / 640, abs=0.05)
    assert is_small.mean() == pytest.approx(0.75, abs=0.05)


def test_a_model_of_few_levels_trains_those_within_the_range(rig):
    subject = rig("minimax-h3-image", "noise.max_timestep=930", "noise.mix=adaptive")
    drawn, _ = timesteps(subject, mix=NoiseMix(weights={0: (1,) * 8}), count=100)
    assert drawn.min() < drawn.max() < 930


def test_each_expert_trains_its_part_of_the_range(rig):
    subject = rig("wan/t2v-a14b", *RANGE)
    (high, _), (low, _) = (timesteps(subject, expert, count=300) for expert in (0, 1))
    assert 290 <= low.min() < 300 < 860 < low.max() < 875 <= high.min() < 925 < high.max() < 930
    with pytest.raises(BadSetting, match=r"high_noise expert nothing to train.* 875"):
        rig("wan/t2v-a14b", "noise.max_timestep=875")
    assert rig("wan/t2v-a14b", "noise.max_timestep=875", "model.expert=low_noise")


def test_the_parabola_has_its_density():
    process = Flow({}, NoiseSettings(distribution="parabola"), 1)
    levels = (torch.arange(10_000) + 0.5) / 10_000
    density = 2 - 7.7 * (levels - 0.5) ** 2
    quantiles = (density.cumsum(0) / density.sum())[99:-1:900].tolist()
    drawn = [process.timestep(quantile, LATENT.shape) for quantile in quantiles]
    assert drawn == pytest.approx(list(range(10, 1000, 90)), abs=0.1)


def test_pyramid_noise_follows_its_formula():
    generator = torch.Generator().manual_seed(5)
    total = torch.randn(LATENT.shape, generator=generator)
    for level, discount in enumerate((1, 0.4, 0.16)):
        ratio = 2 + 2 * torch.rand((), generator=generator).item()
        coarse = torch.randn(
            4, 2, int(16 / ratio**level), int(24 / ratio**level), generator=generator
        )
        total += discount * interpolate(coarse, (16, 24), mode="bilinear")
    in_input, in_target = noise_of(5, pyramid_levels=3, pyramid_discount=0.4)
    torch.testing.assert_close(in_input, total / total.std())
    torch.testing.assert_close(in_target, in_input)


def test_pyramid_noise_ends_at_one_pixel():
    assert_same(noise_of(pyramid_levels=6), noise_of(pyramid_levels=60))


@pytest.mark.parametrize("scale", [0.5, -0.1, -1])
def test_an_adaptive_offset_follows_each_channels_mean(scale):
    plain = noise_of()[0]
    unit = noise_of(offset=1)[0] - plain
    strength = (0.1 + scale * LATENT.mean((1, 2, 3), keepdim=True).abs()).clamp(min=0)
    torch.testing.assert_close(
        noise_of(offset=0.1, adaptive_offset=scale)[0], plain + strength * unit
    )


def test_perturbation_is_in_the_input_alone():
    in_input, in_target = noise_of(perturbation=0.1)
    assert_same(in_target, noise_of()[1])
    assert (in_input - in_target).std() == pytest.approx(0.1, rel=0.05)


@pytest.mark.parametrize("kind", ["offset", "perturbation"])
def test_a_random_strength_is_uniform_up_to_the_set_one(kind):
    def size(seed, is_random):
        added = noise_of(seed, **{kind: 0.5, f"random_{kind}": is_random})[0] - noise_of(seed)[0]
        return added.norm()

    shares = torch.tensor([size(seed, True) / size(seed, False) for seed in range(200)])
    assert shares.histc(4, 0, 1).tolist() == pytest.approx([50] * 4, abs=18)


@pytest.mark.parametrize("prediction", ["epsilon", "v"])
def test_debiased_weights(rig, prediction):
    subject = rig("sd15", "noise.debiased=true", f"model.prediction={prediction}")
    steps = torch.tensor([0, 20, 200, 999])
    snr = compute_snr(DDPMScheduler.from_config(subject.model.config("scheduler")), steps)
    expected = 1 / (snr.clamp(max=1000) + 1) if prediction == "v" else snr.clamp(max=1000).rsqrt()
    weights = [subject.family.process.loss_weight(int(step)) for step in steps]
    assert weights == pytest.approx(expected.tolist(), rel=1e-3)


def losses_of(subject, steps, prediction):
    """Against a target of zero, with a row for each timestep."""
    row = Batch(inputs={}, target=torch.zeros_like(LATENT), weight=torch.ones(()))
    rows = [for_training(row, subject.family, subject.data.train[0], step) for step in steps]
    return weighted_loss(prediction, Batch.of_rows(rows, 1 / len(rows), len(rows)))


@pytest.mark.parametrize(
    ("name", "function", "schedule"),
    [
        ("sd15", "huber", "snr"),
        ("flux1", "smooth_l1", "snr"),
        ("flux1", "huber", "exponential"),
        ("sd15", "smooth_l1", "constant"),
    ],
)
def test_huber_losses_follow_their_formulas(rig, name, function, schedule):
    chosen = f"loss.function={function}", f"loss.huber_schedule={schedule}", "loss.huber_c=0.2"
    subject = rig(name, *chosen, *([] if schedule == "snr" else ["loss.huber_scale=1.5"]))
    steps, errors = torch.tensor([10, 400, 990]), torch.stack([LATENT, LATENT / 9, LATENT * 3])
    if name == "sd15":
        sigma = compute_snr(
            DDPMScheduler.from_config(subject.model.config("scheduler")), steps
        ).rsqrt()
    else:
        sigma = steps / (1000 - steps)
    c = {
        "snr": 0.8 / (1 + sigma) ** 2 + 0.2,
        "exponential": 1.5 * torch.exp(math.log(0.2) * steps / 1000),
        "constant": torch.full((3,), 0.3),
    }[schedule].view(3, 1, 1, 1, 1)
    expected = 2 * (c if function == "huber" else 1) * (torch.hypot(errors, c) - c)
    total, rows = losses_of(subject, steps.tolist(), errors)
    torch.testing.assert_close(total, expected.mean(), rtol=1e-4, atol=0)
    torch.testing.assert_close(rows, errors.square().flatten(1).mean(1))


def test_l1_has_torchs_value_and_gradient_also_at_zero(rig):
    errors = LATENT.where(LATENT > 0.2, 0)[None].requires_grad_()
    ours = losses_of(rig("ddpm", "loss.function=l1"), [500], errors).total
    theirs = l1_loss(errors, torch.zeros_like(errors))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        torch.autograd.grad(ours, errors), torch.autograd.grad(theirs, errors)
    )


@pytest.mark.usefixtures("shared_encodings")
def test_a_folders_weight_multiplies_its_rows_in_training_alone(rig, pictures):
    folders = f"data.folders=[{{path = '{pictures}', loss_weight = 0.25}}]"
    plain, light = rig("ddpm").batches(), rig("ddpm", folders).batches()
    assert_same(light.training(1)[0].weight, plain.training(1)[0].weight / 4)
    assert_same(next(light.validation())[1].weight, next(plain.validation())[1].weight)


@pytest.mark.usefixtures("shared_encodings")
@pytest.mark.parametrize("model", [["sd15"], ["wan/t2v-a14b", "model.expert=low_noise"]], ids=str)
def test_validation_is_as_without_these_settings(rig, model):
    plain, tuned = rig(*model), rig(*model, *TUNED)
    ours, theirs = ([b.pack() for _, b in each.batches().validation()] for each in (tuned, plain))
    assert_same(ours, theirs)
    assert loss_basis(tuned.settings, plain.data, "") == loss_basis(plain.settings, plain.data, "")


@pytest.mark.usefixtures("shared_encodings")
def test_a_tuned_step_is_static(rig):
    subject = rig("flux1", *TUNED)
    batches = subject.batches(same_size=True)
    (batch,) = batches.training(1)
    assert_static(lambda: subject.training._accumulate(batch.pack()))
    assert batch.threshold[0] != batches.training(2)[0].threshold[0]


@pytest.mark.usefixtures("short_validation", "shared_encodings")
@pytest.mark.parametrize(
    "own",
    [
        ("sd15", "noise.debiased=true", "model.clip_skip=2", "data.buckets=false"),
        ("sd15", "noise.debiased=true", "train.method=full"),
        ("flux1", "train.guidance=3.5", "train.schedule=cosine", "train.min_rate_ratio=0.3"),
    ],
)
def test_a_tuned_run_resumes_exactly(rig, own):
    options = *own, *TUNED, "data.resolution=64"
    whole, broken = rig(*options).train(), rig(*options, name="broken")
    with pytest.raises(Interrupted):
        broken.train(at_step(2, "pause"))
    assert_same(broken.train().weights(), whole.weights())
    assert broken.losses() == whole.losses()
