"""Faults that the probe's small model lets through, seeded into torch."""

import os
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from impasto.engine import jobs
from impasto.engine.device import attention, saved_tensors
from impasto.engine.device.policy import apply_policy
from impasto.engine.device.replan import Replanner
from impasto.engine.encoding.route import Route
from impasto.engine.link import RunLink
from impasto.engine.probe import real_work
from impasto.engine.probe.checks import WrongNumbers
from impasto.machine import capabilities
from impasto.machine.capabilities import check_model
from impasto.machine.probe import Probe, self_test
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_spec
from impasto.planning.forecast import describe_workload
from impasto.planning.hardware import Hardware
from impasto.planning.planner import DeviceBudget
from impasto_backends.cpu import CpuBackend
from impasto_backends.host import Host
from impasto_system.errors import ImpastoError
from impasto_system.progress import SILENT
from tests.support.probing import seed_fault
from tests.support.rig import assert_same
from tests.support.training import change_weights, scale_all

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("short_validation")]

PYTHON = Path(sys.executable)
CARD = replace(CpuBackend().policy(Host(), None), dtypes=("fp32",))
# As on RX 7000, but from a head size that the test gives.
WRONG_WHEN_FUSED = """
    right = F.scaled_dot_product_attention
    def attend(query, key, value, *arguments, **options):
        is_wrong = torch.backends.cuda.flash_sdp_enabled() and query.shape[-1] > {}
        return right(query, key, -value if is_wrong else value, *arguments, **options)
    F.scaled_dot_product_attention = attend
"""
# The small model's convolutions are 12 pixels a side.
IN_LARGE_CONVOLUTIONS = """
    right = F.conv2d
    def convolve(picture, *arguments):
        output = right(picture, *arguments)
        if picture.shape[-1] > 12:
            {}
        return output
    F.conv2d = convolve
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(CpuBackend, "policy", lambda *_: CARD)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", attention._stock_attention)
    yield tmp_path
    apply_policy(CARD)


def spoil_fused_attention(monkeypatch, above):
    right = attention._stock_attention

    def attend(query, key, value, *arguments, **options):
        is_wrong = torch.backends.cuda.flash_sdp_enabled() and query.shape[-1] > above
        return right(query, key, -value if is_wrong else value, *arguments, **options)

    monkeypatch.setattr(attention, "_stock_attention", attend)


def checked(subject, ask=check_model):
    found, measured = Probe.of(PYTHON, "cpu", None, SILENT).answer(
        lambda probe: ask(probe, subject.model, subject.settings)
    )
    return found, " ".join(measured.notices)


def vae_route(subject):
    return checked(subject, lambda probe, *of: capabilities._vae_route(probe, probe.policy, *of))


@pytest.mark.parametrize("family", ["flux1", "wan"])
def test_a_published_vae_never_meets_the_fault_of_rx_7000(family, tmp_path, monkeypatch):
    model = {
        "source": str(write_random_model(family_spec(family), "full", tmp_path / "model").path)
    }
    monkeypatch.setattr(real_work, "_tile", lambda: torch.rand(1, 3, 1, 32, 32, generator=seeded()))
    spoil_fused_attention(monkeypatch, above=256)
    assert "within" in real_work.vae(CARD, "usual", model)
    monkeypatch.setattr(attention, "_WIDEST_FUSED_HEAD", 512)
    with pytest.raises(WrongNumbers, match="the latent is off"):
        real_work.vae(CARD, "usual", model)


@pytest.fixture
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(
        real_work, "write_random_model", lambda spec, _, to: write_random_model(spec, "tiny", to)
    )


@pytest.mark.usefixtures("tiny_blocks")
def test_a_family_that_reads_the_frame_rate_and_has_idle_layers_passes():
    assert "within" in real_work.blocks(CARD, "ltx2", 64)


def test_a_miscompiled_function_fails_the_compiled_blocks(tiny_blocks, monkeypatch):
    def compiler(factor):
        def scaled(function, *inputs, **options):
            output = function(*inputs, **options)
            return output * factor if isinstance(output, torch.Tensor) else output

        return lambda function, **_: partial(scaled, function)

    monkeypatch.setattr(torch, "compile", compiler(1))
    assert "within" in real_work.compiled_blocks(CARD, "flux1", 64)
    monkeypatch.setattr(torch, "compile", compiler(1.2))
    with pytest.raises(WrongNumbers):
        real_work.compiled_blocks(CARD, "flux1", 64)


def test_a_fault_that_only_kept_attention_meets_fails_the_blocks(tiny_blocks, monkeypatch):
    def attend_once(*arguments):
        output = right(*arguments)
        return -output if saved_tensors._running.get() else output

    right = attention.attend_once
    monkeypatch.setattr(attention, "attend_once", attend_once)
    with pytest.raises(WrongNumbers, match="attention's output kept"):
        real_work.blocks(CARD, "flux1", 64)


@pytest.mark.usefixtures("tiny_blocks")
@pytest.mark.parametrize("family", ["sdxl", "flux1"])
def test_blocks_that_read_text_are_checked_beside_the_reference(family, monkeypatch):
    side_by_side = real_work._side_by_side
    monkeypatch.setattr(
        real_work,
        "_side_by_side",
        lambda policy, *work: side_by_side(replace(policy, device="cuda"), *work),
    )
    assert "within" in real_work.blocks(CARD, family, 64)


def seeded():
    return torch.Generator().manual_seed(0)


def test_wide_heads_are_right_in_a_backward_pass_too(monkeypatch):
    def gradient():
        heads = torch.randn(3, 1, 1, 24, 512, generator=seeded()).requires_grad_()
        functional.scaled_dot_product_attention(*heads).square().sum().backward()
        return heads.grad

    apply_policy(CARD)
    right = gradient()
    spoil_fused_attention(monkeypatch, above=256)
    monkeypatch.setattr(attention, "_MOST_SCORES", 100)
    attention.use_attention("flash")
    torch.testing.assert_close(gradient(), right, rtol=1e-3, atol=1e-3)


def test_latents_serve_only_the_card_the_torch_and_the_route_that_made_them(monkeypatch):
    def stack(name, version, is_plain=False):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
        monkeypatch.setattr(torch, "__version__", version)
        return Route(torch.device("cuda", 0), torch.bfloat16, is_plain).key

    of_release_0_1_0 = "cuda", "torch.bfloat16"
    stacks = [stack("RX 7900", "2.13"), stack("RX 7900", "2.14"), stack("RX 9070", "2.14")]
    assert len({*stacks, stack("RX 9070", "2.14", is_plain=True), of_release_0_1_0}) == 5


@pytest.mark.slow
def test_a_kernel_that_is_wrong_only_in_real_blocks_leaves_the_right_weights(
    rig, scratch, monkeypatch
):
    def train(subject, found):
        link = RunLink(subject.run)
        card = DeviceBudget(policy=found.policy, vram_gib=99, ram_gib=99)
        Replanner(card, found, Hardware(Host(), None), subject.settings, link).run(
            lambda *how: jobs.train(link, subject.settings, subject.model, subject.data, *how),
            describe_workload(subject.model.spec, subject.settings),
        )
        link.close()
        return subject.weights()

    seed_fault(scratch, WRONG_WHEN_FUSED.format(64))
    found, notices = checked(subject := rig("ddpm"))
    assert found.policy.attention == ("math",)
    assert "uses fp32, math attention, since" in notices
    assert "is off by" in notices
    right = train(rig("ddpm", "memory.attention=math", name="right"), replace(found, policy=CARD))
    spoil_fused_attention(monkeypatch, above=0)
    assert_same(train(subject, found), right)
    # It is remembered, and said again.
    (scratch / "sitecustomize.py").unlink()
    assert checked(subject)[1] == notices


@pytest.mark.slow
def test_a_wrong_convolution_library_is_left_out_of_the_blocks_and_of_the_vae(
    rig, scratch, monkeypatch
):
    monkeypatch.setattr(CpuBackend, "policy", lambda *_: replace(CARD, cudnn=True))
    wrong = "output = output.roll(int(torch.backends.cudnn.enabled), -1)"
    seed_fault(scratch, IN_LARGE_CONVOLUTIONS.format(wrong))
    found, notices = checked(rig("ddpm"))
    assert (found.policy.cudnn, found.policy.attention) == (False, ("flash", "math"))
    assert "no cuDNN or MIOpen" in notices
    route, notices = vae_route(rig("sd15"))
    assert route == "plain"
    assert "The VAE runs in fp32 with plain kernels" in notices


@pytest.mark.slow
def test_a_crash_sends_the_vae_to_the_cpu_and_refuses_the_blocks(rig, scratch):
    seed_fault(scratch, IN_LARGE_CONVOLUTIONS.format("__import__('os').abort()"))
    route, notices = vae_route(rig("sd15"))
    assert route == "cpu"
    assert "on the CPU" in notices
    assert "died" in notices
    with pytest.raises(ImpastoError, match=r"cannot be trusted.*died"):
        checked(rig("ddpm"))


@pytest.mark.slow
def test_a_damaged_vae_is_not_held_against_the_card(rig, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("sd15"), tmp_path / "damaged")
    change_weights(
        model / "vae", lambda weights: [each.fill_(torch.nan) for each in weights.values()]
    )
    assert vae_route(rig("sd15", model=model)) == ("usual", "")


@pytest.mark.slow
def test_each_vae_is_checked_for_itself(rig, tiny_model, tmp_path, scratch):
    assert vae_route(rig("sd15")) == ("usual", "")
    same, other = (shutil.copytree(tiny_model("sd15"), tmp_path / name) for name in "ab")
    change_weights(other / "vae", scale_all)
    seed_fault(scratch, IN_LARGE_CONVOLUTIONS.format("raise RuntimeError('no kernel')"))
    assert [vae_route(rig("sd15", model=each))[0] for each in (same, other)] == ["usual", "cpu"]


@pytest.mark.slow
def test_a_full_drive_is_not_held_against_the_card(rig, scratch):
    seed_fault(scratch, IN_LARGE_CONVOLUTIONS.format("raise OSError(28, 'No space left')"))
    found, notices = checked(subject := rig("ddpm"))
    assert found.policy.attention == ("math",)
    assert "No space left" in notices
    (scratch / "sitecustomize.py").unlink()
    found, notices = checked(subject)
    assert (found.policy.attention, notices) == (("flash", "math"), "")


@pytest.mark.parametrize(("route", "uses_cudnn"), [("fp32", True), ("plain", False), ("cpu", True)])
def test_pictures_and_samples_take_the_route_of_the_plan(rig, monkeypatch, route, uses_cudnn):
    seen, subject = set(), rig("sd15", "sample.every=4", precision="bf16", vae=route)
    for name in ("encode_media", "decode_media"):
        usual = getattr(type(subject.family), name)

        def noted(family, vae, values, name=name, usual=usual):
            seen.add((name, vae.dtype, torch.backends.cudnn.enabled))
            return usual(family, vae, values)

        monkeypatch.setattr(type(subject.family), name, noted)
    apply_policy(replace(CARD, cudnn=True))
    subject.train()
    assert seen == {(name, torch.float32, uses_cudnn) for name in ("encode_media", "decode_media")}
    assert Route.of_vae(subject.plan, torch.device("meta")).device.type == (
        "cpu" if route == "cpu" else "meta"
    )


@pytest.mark.slow
def test_a_lost_compiler_and_a_wrong_replay_are_said_at_every_start(rig, scratch, monkeypatch):
    monkeypatch.setattr(CpuBackend, "policy", lambda *_: replace(CARD, compile=True))
    seed_fault(scratch, "def fail(*_, **__): raise RuntimeError('no gcc')\ntorch.compile = fail")
    found, notices = checked(subject := rig("ddpm"))
    assert not found.policy.compile
    assert notices == "Not compiling, so steps will be slower. RuntimeError: no gcc"

    def with_graphs(probe, *of):
        probe.policy = replace(probe.policy, graphs=True)
        return check_model(probe, *of)

    found.distrust_graphs(subject.model.spec, "It was off.")
    found, notices = checked(subject, with_graphs)
    assert not found.policy.graphs
    assert "Not using graph capture, so steps will be slower. It was off." in notices


@pytest.mark.slow
@pytest.mark.parametrize("library", ["diffusers", "transformers"])
def test_the_self_test_fails_on_a_library_that_does_not_import(scratch, library):
    (scratch / f"{library}.py").write_text("raise ImportError('too new for this torch')")
    with pytest.raises(ImpastoError, match=r"cannot train.*too new.*--repair"):
        self_test(PYTHON, "cpu", None)
