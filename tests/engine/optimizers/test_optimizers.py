"""Each optimizer against an outside reference, and what a run relies on in all of them."""

import importlib
import math
from typing import get_args

import pytest
import torch
from lion_pytorch import Lion
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree
from torch._subclasses import FakeTensorMode
from transformers.optimization import Adafactor

from impasto.engine.optimizers.optimizer import CONSTRUCTORS, rule_for
from impasto.planning.optimizers import OPTIMIZERS, stored_bytes
from impasto.settings.schema import OptimizerName, TrainSettings
from tests.support import optimizer_rig
from tests.support.optimizer_rig import Descent, noise
from tests.support.rig import assert_near, assert_same

NAMES = get_args(OptimizerName)
RULES = [name for name in NAMES if OPTIMIZERS[name].by_tensor]
TUNING = {"beta1": 0.8, "beta2": 0.95, "weight_decay": 0.2}
SHARED = {"betas": (0.8, 0.95), "weight_decay": 0.2}
STEPS = range(1, 41)
REFERENCES = {
    "adamw": lambda groups: torch.optim.AdamW(groups, **SHARED),
    "adamw8bit": lambda groups: torch.optim.AdamW(groups, **SHARED),
    "adafactor": lambda groups: Adafactor(
        groups, 1.0, weight_decay=0.2, scale_parameter=False, relative_step=False
    ),
    "came": lambda groups: importlib.import_module("came_pytorch").CAME(
        groups, 1.0, betas=(0.8, 0.95, 0.9999), weight_decay=0.2
    ),
    "lion": lambda groups: Lion(groups, **SHARED),
    "prodigy": lambda groups: Prodigy(
        groups, d0=1e-5, use_bias_correction=True, safeguard_warmup=True, **SHARED
    ),
    "schedule_free": lambda groups: AdamWScheduleFree(groups, **SHARED),
}


def by_reference(name, factors=None):
    """The trained weights and the result, after the same walk with the library's optimizer."""
    walk, factors = Descent(name), factors or {}
    views = walk.weights.split(walk.master)
    gradients = walk.weights.split(walk.weights.gradient)
    groups = []
    for key, view in views.items():
        weight = view.flatten(1) if view.ndim > 1 else view
        weight.grad = gradients[key].view(weight.shape)
        groups.append({"params": [weight], "factor": factors.get(key, 1)})
    reference = REFERENCES[name](groups)
    getattr(reference, "train", lambda: None)()
    for step in STEPS:
        walk.weights.gradient.copy_(walk.gradient_at(walk.master, step))
        for group in reference.param_groups:
            group["lr"] = walk.rate_at(step) * group["factor"]
        reference.step()
    trained = walk.master.clone()
    getattr(reference, "eval", lambda: None)()
    return trained, walk.master


def tolerance(name):
    return 0.03 if name == "adamw8bit" else 1e-3


@pytest.mark.parametrize("name", NAMES)
def test_an_optimizer_equals_its_reference(name):
    # prodigyopt has one rate for all weights.
    factors = {} if name == "prodigy" else {"c": 0.25, "kernel": 0.25, "vector": 2.0}
    ours = Descent(name, rate_factors=factors, **TUNING).walk(STEPS)
    trained, result = by_reference(name, factors)
    assert_near(ours.master - ours.start, trained - ours.start, tolerance(name))
    assert_near(ours.result() - ours.start, result - ours.start, tolerance(name))


def test_prodigy_scales_its_steps_by_the_rate_factors():
    plain, slowed = Descent("prodigy"), Descent("prodigy", rate_factors={"b": 0.25})
    for walk in (plain, slowed):
        walk.rate = 100
    plain, slowed = (w.weights.split(w.walk([1]).master - w.start) for w in (plain, slowed))
    assert_near(slowed.pop("b") * 4, plain.pop("b"), 1e-3)
    assert_same(slowed, plain)


def test_adamw_equals_torchs_fused_kernel_bit_for_bit():
    ours, theirs = Descent("adamw").walk(STEPS), Descent("adamw")
    reference = torch.optim.AdamW([theirs.master], torch.zeros(()), fused=True)
    for step in STEPS:
        theirs.master.grad = theirs.gradient_at(theirs.master, step)
        reference.param_groups[0]["lr"].fill_(theirs.rate_at(step))
        reference.step()
    assert_same(ours.master, theirs.master)
    state = {name: torch.tensor(value) for name, value in ours.optimizer.state().items()}
    assert_same(state, reference.state[theirs.master])


@pytest.mark.parametrize("name", RULES)
def test_a_rule_for_one_tensor_equals_its_reference(name):
    walk = Descent(name, **TUNING)
    rule, views = rule_for(walk.settings), walk.weights.split(walk.master)
    states = {key: rule.new_state(view.shape, view.device) for key, view in views.items()}
    for step in STEPS:
        gradients = walk.weights.split(walk.gradient_at(walk.master, step))
        gradients["kernel"] = gradients["kernel"].contiguous(memory_format=torch.channels_last)
        for key, view in views.items():
            rule.step(view, gradients[key], states[key], torch.tensor(walk.rate_at(step)))
    assert_near(walk.master - walk.start, by_reference(name)[0] - walk.start, tolerance(name))


@pytest.mark.parametrize("name", RULES)
def test_a_rule_compiles_as_one_graph(name):
    rule, moves = rule_for(TrainSettings(optimizer=name)), []
    for step in (rule.step, torch.compile(rule.step, backend="aot_eager", fullgraph=True)):
        weight = torch.zeros(6, 50)
        state = rule.new_state(weight.shape, weight.device)
        for seed in range(3):
            step(weight, noise(weight.shape, seed), state, torch.tensor(0.1))
        moves.append(weight)
    assert_near(*moves)


def test_every_optimizer_has_facts_and_constructors_that_agree():
    assert OPTIMIZERS.keys() == CONSTRUCTORS.keys() == set(NAMES)
    assert {name for name, each in CONSTRUCTORS.items() if each.rule} == set(RULES)


def test_8_bit_adamw_tracks_adamw_over_uneven_and_changing_gradients():
    """Sizes span five orders of magnitude in each block, and some fall tenfold on the way."""
    size, cpu, rate = 2048, torch.device("cpu"), torch.tensor(1e-3)
    orders, falls = torch.arange(size) % 6, torch.arange(size) // 6 % 2 == 0
    rules = [rule_for(TrainSettings(optimizer=name)) for name in ("adamw8bit", "adamw")]
    walks = [(rule, torch.zeros(size), rule.new_state((size,), cpu)) for rule in rules]
    for step in range(1, 3001):
        gradient = (noise(size, step) + 0.5 * noise(size, 0)) * 10.0**-orders
        gradient *= torch.where(falls & (step > 300), 0.1, 1)
        for rule, weight, state in walks:
            rule.step(weight, gradient.clone(), state, rate)
    (_, ours, _), (_, exact, _) = walks
    for order in range(6):
        for part in (falls, ~falls):
            chosen = part & (orders == order)
            assert_near(ours[chosen], exact[chosen], 0.12)


@pytest.mark.parametrize("name", NAMES)
def test_weights_with_no_gradient_stay_where_they_are(name):
    walk = Descent(name, weight_decay=0)
    walk.gradient_at = lambda flat, step: torch.zeros_like(flat)
    assert_same(walk.walk([1, 2, 3]).master, walk.start)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("steps_before", [0, 3])
def test_a_step_that_is_not_finite_changes_nothing(name, steps_before):
    walk = Descent(name, ema=0.9).walk(range(1, steps_before + 1))
    before, result = walk.optimizer.state(), walk.result()
    walk.walk([4], poison=math.nan).walk([4], poison=math.inf)
    assert_same(walk.optimizer.state(), before)
    assert_same(walk.result(), result)


@pytest.mark.parametrize("name", NAMES)
def test_an_update_reads_no_value_on_the_host(name):
    walk = Descent(name, ema=0.9, clip_norm=1, rate_factors={"b": 0.5})
    with FakeTensorMode(allow_non_fake_inputs=True):
        inputs = {"gradient": torch.ones(len(walk.master)), "rate": torch.ones(())}
        assert walk.update(inputs).shape == (2,)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("ema", [0, 0.9])
def test_resuming_is_exact(name, ema):
    whole, first, second = (Descent(name, rate_factors={"b": 0.5}, ema=ema) for _ in range(3))
    assert second.resume(first.walk(range(1, 8)))
    whole.walk(range(1, 15))
    assert_same(second.walk(range(8, 15)).optimizer.state(), whole.optimizer.state())
    assert_same(second.master, whole.master)
    assert_same(second.result(), whole.result())


@pytest.mark.parametrize("name", NAMES)
def test_another_optimizer_starts_afresh_from_the_result(name):
    for other in {*NAMES} - {name}:
        first, second, fresh = Descent(other, ema=0.9).walk([1, 2]), Descent(name), Descent(name)
        assert not second.resume(first)
        fresh.master.copy_(first.result())
        assert_same(second.walk([3, 4]).master, fresh.walk([3, 4]).master)


@pytest.mark.parametrize(("before", "after"), [(0, 0.9), (0.9, 0)])
def test_ema_can_be_switched_as_a_run_resumes(before, after):
    first, second = Descent("adamw", ema=before).walk([1, 2, 3]), Descent("adamw", ema=after)
    assert second.resume(first)
    assert_same(second.result(), first.master)
    assert_same(second.walk([4]).master, first.walk([4]).master)


@pytest.mark.parametrize("name", ["adamw", "schedule_free"])
def test_ema_averages_the_results_with_a_growing_decay(name):
    averaged, plain = Descent(name, ema=0.7), Descent(name)
    assert_same(averaged.result(), averaged.start)
    expected = plain.start
    for count, step in enumerate(STEPS):
        decay = min(0.7, count / (count + 9))
        expected = decay * expected + (1 - decay) * plain.walk([step]).result()
    assert_near(averaged.walk(STEPS).result() - plain.start, expected - plain.start)
    assert_same(averaged.master, plain.master)


def test_showing_the_result_leaves_no_trace_even_after_an_error():
    walk = Descent("schedule_free").walk(STEPS)
    trained, published = walk.master.clone(), walk.published()

    def fail_while_showing():
        with walk.optimizer.eval_weights():
            assert not torch.equal(walk.published(), published)
            assert_same(walk.published(), walk.master.bfloat16())
            raise MemoryError

    with pytest.raises(MemoryError):
        fail_while_showing()
    assert_same((walk.master, walk.published()), (trained, published))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("ema", [0, 0.9])
def test_the_catalog_knows_the_size_of_the_state(name, ema, monkeypatch):
    monkeypatch.setattr(optimizer_rig, "SHAPES", {"down": (16, 1280), "up": (1280, 16)})
    walk = Descent(name, ema=ema)
    size = sum(array.nbytes for array in walk.optimizer.state().values())
    assert size / len(walk.master) == pytest.approx(stored_bytes(walk.settings), abs=0.01)


@pytest.mark.parametrize("name", NAMES)
def test_the_catalog_knows_which_settings_do_nothing(name):
    usual = Descent(name).walk(STEPS).master
    ignored = {
        key
        for key, value in TUNING.items()
        if torch.equal(Descent(name, **{key: value}).walk(STEPS).master, usual)
    }
    assert ignored == {*OPTIMIZERS[name].ignores}
