"""The trial of a quantized mode: what it measures, and what the run does about it."""

import contextlib
from dataclasses import replace

import pytest
import torch

from impasto.engine import jobs
from impasto.engine.device import replan
from impasto.engine.device.replan import Replanner
from impasto.engine.link import RunLink
from impasto.engine.loading import eight_bit
from impasto.engine.training.faithfulness import mean_cosine, measure_cosines
from impasto.machine.capabilities import Capabilities
from impasto.machine.cosine_cache import CosineCache
from impasto.machine.probe_cache import ProbeCache
from impasto.planning.forecast import describe_workload
from impasto.planning.hardware import Hardware
from impasto.planning.plan import Mode
from impasto.planning.planner import DeviceBudget
from impasto.runs.phrases import describe_plan
from impasto_backends.host import Host
from impasto_backends.registry import get_backend
from tests.support.rig import DEVICES, assert_same

pytestmark = pytest.mark.heavy

SMALL = "data.resolution=64", "train.steps=1", "validation.pictures=0"
PRODUCTS = "memory.weights=int8", "memory.products=true"


@pytest.fixture
def broken_backward(monkeypatch):
    operands = eight_bit.Weight.backward_operands
    monkeypatch.setattr(
        eight_bit.Weight, "backward_operands", lambda weight, pull: operands(weight, pull.flip(1))
    )


def train_planned(subject, cache, monkeypatch):
    monkeypatch.setattr(replan, "apply_policy", lambda *_: torch.device("cpu"))
    monkeypatch.setattr(replan, "use_attention", lambda _: None)
    policy = get_backend("cpu").policy(Host(), None)
    card = DeviceBudget(policy=policy, vram_gib=99, ram_gib=99, products=("int8",))
    found, settings, model = (
        Capabilities(policy=policy, cache=cache),
        subject.settings,
        subject.model,
    )
    with contextlib.closing(RunLink(subject.run)) as link:
        planner = Replanner(card, found, Hardware(Host(), None), settings, link, model)
        planner.run(
            lambda *how: jobs.train(
                link, settings, model, subject.data, *how, after_trial=planner.after_trial
            ),
            describe_workload(model.spec, settings),
        )
    return subject.events("training")[-1].plan


def trials(subject):
    return sum("exact model" in event.stage for event in subject.events("progress"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "method"), [("flux1", "lora"), ("chroma", "lokr")])
def test_the_trial_compares_with_the_exact_model(rig, family, method, device):
    settings = *SMALL, f"train.method={method}"
    exact = rig(family, *settings, device=device)
    small = rig(family, *settings, device=device, weights="nf4", stream=0.5)
    batch = exact.batches().trial()
    measured = measure_cosines(small.training, batch, small.plan)
    assert not small.denoiser.adapter.gradient.any()
    ours, right = (each.loss_and_gradient(batch.to(each.device))[1] for each in (small, exact))
    # On a GPU, backward passes add in no fixed order.
    cosine = mean_cosine(exact.denoiser.adapter, ours, right)
    assert cosine < 0.99
    assert measured == {Mode("nf4"): pytest.approx(cosine, abs=2e-4 if device == "cpu" else 5e-3)}


def test_a_small_gradient_counts_as_much_as_a_large_one(rig):
    adapter = rig("ddpm").denoiser.adapter
    exact, ours = torch.zeros(2, len(adapter.master))
    for flat, sign in ((exact, 1), (ours, -1)):
        large, small, *_ = adapter.split(flat).values()
        large += 1
        small += sign * 1e-9
    assert mean_cosine(adapter, ours, exact) == 0


def test_a_trial_is_shown_and_kept_and_changes_no_weight(rig, tmp_path, monkeypatch):
    cache = ProbeCache(tmp_path / "probe")
    runs = [rig("flux1", *SMALL, *PRODUCTS, name=name) for name in ("first", "second")]
    first, second = (train_planned(run, cache, monkeypatch) for run in runs)
    assert 0.99 < first["cosine"] == second["cosine"]
    assert f"8-bit matmuls, gradient cosine {first['cosine']:.3f}" in describe_plan(first)
    assert [trials(run) for run in runs] == [1, 0]
    assert_same(*(run.weights() for run in runs))


@pytest.mark.usefixtures("broken_backward")
def test_a_backward_pass_that_fails_its_trial_is_left_in_full_precision(rig, monkeypatch):
    subject = rig("flux1", *SMALL, *PRODUCTS)
    plan = train_planned(subject, None, monkeypatch)
    assert (plan["products"], plan["exact_backward"], plan["cosine"] > 0.99) == (True, True, True)
    assert "goes on with a more exact plan" in subject.notices()
    assert trials(subject) == 1


def test_a_cosine_is_not_taken_for_another_adapters(rig, tmp_path):
    def cache_for(*settings):
        subject = rig("flux1", *SMALL, *settings)
        return CosineCache.of(ProbeCache(tmp_path / "probe"), subject.model, subject.settings)

    cache_for("adapter.include=single").keep({Mode("nf4"): 0.99})
    assert cache_for("adapter.include=single", "train.seed=7").read() == {Mode("nf4"): 0.99}
    assert cache_for().read() == {}
    cache_for("adapter.block_rates=^transformer=0").keep({Mode("nf4"): 0.99})
    assert cache_for().read() == {}
    cache_for().keep({Mode("nf4"): 0.99})
    assert cache_for("adapter.extra_layers=modulation").read() == {}


def test_a_loss_scale_that_is_too_large_is_lowered(rig):
    subject = rig("flux1", *SMALL, weights="int8")
    subject.training.optimizer.loss_scale.fill_(2**16)
    batch = subject.batches().trial().scaled(2.0**114)
    assert measure_cosines(subject.training, batch, subject.plan)[Mode("int8")] > 0.99
    assert subject.training.optimizer.loss_scale == 2**16


def test_a_gradient_that_overflows_proves_nothing(rig):
    subject = rig("flux1", *SMALL, weights="int8")
    batch = replace(subject.batches().trial(), weight=torch.full((2,), torch.inf))
    assert measure_cosines(subject.training, batch, subject.plan) == {}
    assert not subject.denoiser.adapter.gradient.any()
