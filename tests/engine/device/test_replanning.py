"""Faults that show only once a run has begun: a wrong replay, refused pinning, and spilling."""

from dataclasses import replace

import pytest
import torch

from impasto.engine import jobs
from impasto.engine.device import attention, block_swap, graphs, host_memory, oom, replan
from impasto.engine.device.oom import SpillWatch
from impasto.engine.device.policy import apply_policy
from impasto.engine.device.replan import Replanner, measure_device
from impasto.engine.link import RunLink
from impasto.engine.training.warm_up import ReplayDiffers, warm_up
from impasto.machine.capabilities import Capabilities
from impasto.machine.probe_cache import ProbeCache
from impasto.models.specs import family_spec
from impasto.planning import footprint, hardware
from impasto.planning.forecast import describe_workload
from impasto.planning.hardware import Hardware
from impasto.planning.planner import DeviceBudget
from impasto.settings.overrides import build_settings
from impasto_backends.gpu import Gpu
from impasto_backends.host import Host
from impasto_backends.registry import get_backend
from impasto_system.progress import SILENT, Noted
from tests.support.machines import FakeHost
from tests.support.rig import DEVICES, assert_near, assert_same
from tests.support.workloads import work_for

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("short_validation")]

CPU = get_backend("cpu").policy(Host(), None)
CUDA = replace(get_backend("cuda").policy(Host(), None), dtypes=("fp32",), attention=("math",))
CUDA = replace(CUDA, compile=False)
RADEON = Gpu(vendor="amd", memory_mib=24 * 1024)


@pytest.fixture(autouse=True)
def usual_kernels(monkeypatch):
    functional = torch.nn.functional
    monkeypatch.setattr(functional, "scaled_dot_product_attention", attention._stock_attention)
    yield
    apply_policy(CPU)


def train_fitted(subject, policy, work=None, machine=None, cache=None, vram_gib=99):
    link, machine = RunLink(subject.run), machine or Hardware(Host(), None)
    card = DeviceBudget(policy=policy, vram_gib=vram_gib, ram_gib=99)
    fitter = Replanner(
        card, Capabilities(policy=policy, cache=cache), machine, subject.settings, link
    )
    fitter.run(
        lambda *how: jobs.train(
            link, subject.settings, subject.model, subject.data, *how, after_step=fitter.after_step
        ),
        work or describe_workload(subject.model.spec, subject.settings),
    )
    link.close()
    return subject


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("is_stale", [False, True])
def test_a_rehearsal_holds_the_second_pass_against_the_first(rig, monkeypatch, method, is_stale):
    subject, seen = rig("ddpm", f"train.method={method}"), set()
    runner = subject.denoiser.runner

    def call(_, function, inputs):
        is_replay = is_stale and function in seen and "noisy" in inputs
        seen.add(function)
        return function(inputs | {"noisy": inputs["noisy"] * 0} if is_replay else inputs)

    monkeypatch.setattr(type(runner), "__call__", call)
    runner.use_graphs = True
    how = subject.training, subject.batches(True), replace(subject.plan, graph=True), SILENT
    if is_stale:
        with pytest.raises(ReplayDiffers, match="off by"):
            warm_up(*how)
    else:
        warm_up(*how)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_run_whose_replay_differs_ends_on_the_eager_weights(rig, monkeypatch, device, tmp_path):
    right = train_fitted(rig("sd15", name="eager"), replace(CUDA, graphs=False)).weights()
    replay = graphs._Graph.replay

    def stale(graph, inputs):
        return replay(
            graph, inputs | {"noisy": inputs["noisy"] * 0} if "noisy" in inputs else inputs
        )

    monkeypatch.setattr(graphs._Graph, "replay", stale)
    cache = ProbeCache(tmp_path / "probe")
    subject = train_fitted(rig("sd15"), CUDA, cache=cache)
    assert "Not using graph capture" in subject.notices()
    assert not cache.get(("graph replay", "sd15")).passed
    assert_near(
        *(torch.cat([w.flatten() for w in each.values()]) for each in (subject.weights(), right)),
        0.02,
    )


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_run_that_is_refused_pinning_ends_on_the_same_weights(rig, monkeypatch, device):
    right = train_fitted(rig("flux1", "memory.stream=1", name="pinned"), CUDA).weights()
    pins = iter(range(99))

    def half(size, pinned):
        if pinned and next(pins):
            raise host_memory.CannotPin
        return host_memory.host_memory(size, pinned)

    monkeypatch.setattr(block_swap, "host_memory", half)
    subject = train_fitted(rig("flux1", "memory.stream=1"), CUDA)
    assert "The driver pinned only" in subject.notices()
    assert_near(
        *(torch.cat([w.flatten() for w in each.values()]) for each in (subject.weights(), right)),
        0.02,
    )


def test_a_refusal_to_pin_leads_to_a_plan_that_pins_less(monkeypatch):
    limit = 16
    monkeypatch.setattr(replan, "apply_policy", lambda *_: torch.device("cpu"))
    monkeypatch.setattr(host_memory, "_pinned", {0: limit * 2**30})
    policy, work, pinned = replace(CUDA, dtypes=("bf16",)), work_for("flux1"), []

    def load(plan, device):
        pinned.append(plan.overlap * footprint.held_in_ram_gib(work, plan))
        if pinned[-1] > limit:
            raise host_memory.CannotPin

    card, machine = DeviceBudget(policy=policy, vram_gib=11, ram_gib=25), Hardware(Host(), None)
    settings = build_settings({})
    Replanner(card, Capabilities(policy=policy), machine, settings, Noted()).run(load, work)
    assert len(pinned) == 2


def test_a_batch_that_cannot_be_pinned_is_no_full_card(monkeypatch):
    def refuse(_):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(torch.Tensor, "pin_memory", refuse)
    assert host_memory.pinned_if_possible(torch.ones(2)).tolist() == [1, 1]


def test_other_programs_count_against_the_card_and_the_engine_only_once(monkeypatch):
    monkeypatch.setattr(replan, "apply_policy", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(replan, "cap_memory", lambda *_: 24 * 2**30)
    monkeypatch.setattr(replan, "free_ram_gib", lambda: 7)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (23.8 * 2**30, 24 * 2**30))
    monkeypatch.setattr(hardware.windows, "dedicated_in_use_mib", lambda *_: 5 * 1024)
    machine = Hardware(FakeHost("windows"), RADEON)
    card = measure_device(Capabilities(policy=CUDA), machine, build_settings({}))
    assert card.vram_gib == 18.5
    assert 7.1 < card.ram_gib <= 7 + footprint.ENGINE_RAM_GIB


@pytest.mark.parametrize(
    ("seconds", "shared", "spilled"),
    [(10, 2.3, 2), (1.5, 2.3, 0), (10, 0.5, 0), (10, None, 0)],
    ids=["crawls", "is quick", "is slow for another reason", "cannot tell"],
)
def test_a_spill_takes_both_slow_steps_and_more_shared_memory(seconds, shared, spilled):
    readings = iter([0.3, *[shared] * 99])
    watch = SpillWatch(1, lambda: next(readings))
    assert max(watch.spilled_gib(seconds) for _ in range(20)) == pytest.approx(spilled)


def test_pinned_memory_is_no_spill(monkeypatch):
    readings = iter([0, *[6] * 9])
    watch = SpillWatch(1, lambda: next(readings))
    monkeypatch.setattr(host_memory, "_pinned", {0: 6 * 2**30})
    assert not any(watch.spilled_gib(30) for _ in range(6))


@pytest.mark.parametrize(("spilled", "plans"), [(2, 2), (30, 1)], ids=["mended", "hopeless"])
def test_a_run_that_spills_goes_on_and_loses_nothing(rig, monkeypatch, spilled, plans):
    readings = iter([0, spilled * 1024, *[0] * 99])
    monkeypatch.setattr(hardware.windows, "shared_by_process_mib", lambda *_: next(readings))
    monkeypatch.setattr(oom, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(oom, "_SLOWDOWN", 0)
    work = describe_workload(family_spec("sdxl"), rig("sdxl", "data.resolution=1024").settings)
    policy, machine = replace(CPU, attention=("math",)), Hardware(FakeHost("windows"), RADEON)
    subject = train_fitted(rig("ddpm", "train.steps=7"), policy, work, machine)
    assert f"has moved {spilled:.1f} GiB" in subject.notices()
    assert ("Close other programs" in subject.notices()) == (plans == 1)
    starts = subject.events("training")
    assert [event.step for event in starts] == [0, 3][:plans]
    assert (starts[-1].plan["recompute"] > 0) == (plans == 2)
    assert_same(subject.weights(), rig("ddpm", "train.steps=7", name="b").train().weights())
