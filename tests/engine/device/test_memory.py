"""Every lean or fast path against the plain one."""

import contextlib
import functools
import gc
import itertools
import weakref

import pytest
import torch
from PIL import Image

from impasto.adapters.targets import extra_weights
from impasto.engine import jobs
from impasto.engine.adapters.adapter import adapter_weight_count
from impasto.engine.device import attention
from impasto.engine.device.block_swap import BlockSwapper
from impasto.engine.device.replan import Replanner
from impasto.engine.families import family_for
from impasto.engine.link import RunLink
from impasto.engine.loading import loader
from impasto.engine.loading.loader import drop_idle_layers, empty_model
from impasto.engine.loading.placement import (
    Placement,
    is_mostly_linear,
    linear_layers,
    parameter_count,
)
from impasto.engine.loading.quantized import QuantizedLinear
from impasto.engine.training.trainer import AdapterTrainer
from impasto.machine.capabilities import Capabilities
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_spec
from impasto.planning.forecast import describe_workload
from impasto.planning.hardware import Hardware
from impasto.planning.planner import DeviceBudget
from impasto.settings.overrides import build_settings
from impasto.settings.schema import Settings
from impasto_backends.host import Host
from impasto_backends.registry import get_backend
from impasto_system.home import cache_folder
from tests.support.rig import DEVICES, assert_near, assert_same

pytestmark = pytest.mark.heavy

TRANSFORMERS = ["sdxl", "flux1"]


@pytest.fixture(autouse=True)
def exact_arithmetic(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    yield
    attention.use_attention("flash")


def gradient_of(rig, batches=None):
    batches = batches or rig.batches().training(1)
    return rig.disturb_adapter().loss_and_gradient(*(b.to(rig.device) for b in batches))[1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("weights", ["full", "int8", "nf4"])
@pytest.mark.parametrize("family", TRANSFORMERS)
def test_streaming_changes_nothing(rig, family, weights, device, monkeypatch):
    fetched, fetch = set(), BlockSwapper._fetch
    monkeypatch.setattr(
        BlockSwapper, "_fetch", lambda s, block: fetched.add(block) or fetch(s, block)
    )
    batches = rig(family).batches().training(1)
    resident = gradient_of(rig(family, device=device, weights=weights), batches)
    for share, overlap in ((0.5, True), (1, True), (1, False)):
        streamed = rig(family, device=device, weights=weights, stream=share, overlap=overlap)
        assert_near(gradient_of(streamed, batches), resident)
    assert len(fetched) > 2
    assert not any(buffer._is_view() for buffer in streamed.denoiser.module.buffers())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", TRANSFORMERS)
def test_offloading_changes_nothing_and_lets_the_inputs_go(rig, family, device):
    def run(offload):
        subject = rig(family, device=device, recompute=1, offload=offload).disturb_adapter()
        inputs, (batch,) = [], subject.batches().training(1)
        for block in subject.family.blocks(subject.denoiser.module):
            block.register_forward_pre_hook(
                lambda _, args, kwargs: inputs.append(
                    weakref.ref((args[0] if args else kwargs["hidden_states"]).untyped_storage())
                ),
                with_kwargs=True,
            )
        loss = subject.denoiser.loss(batch.to(subject.device))
        kept = sum(each() is not None for each in inputs)
        subject.denoiser.adapter.add_gradient_of(loss)
        return subject.denoiser.adapter.gradient, kept

    (plain, all_kept), (offloaded, few_kept) = run(False), run(True)
    assert_near(offloaded, plain)
    assert few_kept < all_kept / 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", TRANSFORMERS)
def test_streamed_text_encoders_change_nothing(rig, family, device):
    streamed = rig(family, device=device, stream_text=True).texts("a fox").get("a fox")
    for entry in cache_folder().glob("encoded/text/*/*"):
        entry.unlink()
    for name, value in rig(family, device=device).texts("a fox").get("a fox").items():
        assert_near(streamed[name], value)


@pytest.mark.parametrize("family", ["qwen-image", "z-image"])
def test_a_text_encoder_under_older_names_is_never_loaded_whole(rig, family, monkeypatch):
    model, cpu = rig(family).model, torch.device("cpu")
    whole = loader._load_with_its_library(model, "text_encoder", cpu, torch.float32)
    monkeypatch.delattr(loader, "_load_with_its_library")
    placement = Placement()
    piecemeal = loader.load(model, "text_encoder", cpu, torch.float32, placement)
    assert_same(piecemeal.state_dict(), whole.state_dict())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", TRANSFORMERS)
def test_chunked_attention_changes_nothing(rig, pictures, family, device, monkeypatch):
    (pictures / "sunset-00002.txt").write_text("a long caption, " * 30)
    plain = gradient_of(rig(family, "validation.pictures=0", device=device))
    monkeypatch.setattr(attention, "_MOST_SCORES", 50_000)
    attention.use_attention("math")
    assert_near(
        gradient_of(rig(family, "validation.pictures=0", device=device, recompute=1)), plain
    )


def test_chunked_attention_keeps_no_scores(monkeypatch):
    monkeypatch.setattr(attention, "_MOST_SCORES", 4096)
    x, kept = torch.randn(1, 2, 256, 8, requires_grad=True), []
    with (
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t),
    ):
        attention.chunked_attention(x, x, x)
    assert {tensor.untyped_storage().data_ptr() for tensor in kept if tensor.numel()} == {
        x.data_ptr()
    }


@pytest.mark.parametrize(
    ("kind", "products", "bits", "error"),
    [
        ("int8", False, 8, 0.01),
        ("fp8", False, 8, 0.03),
        ("nf4", False, 4, 0.1),
        ("int8", True, 8, 0.02),
    ],
)
def test_a_quantized_layer_is_near_the_exact_one_in_both_directions(kind, products, bits, error):
    torch.manual_seed(0)
    exact = torch.nn.Linear(256, 128)
    exact.weight.data = torch.randn(128, 256) * torch.rand(128, 1)
    exact.weight.data[0] = 0
    small = QuantizedLinear(exact.weight.data, exact.bias, kind, products)
    x, pull = torch.randn(2, 20, 256, requires_grad=True), torch.randn(2, 20, 128)
    assert small.codes.nbytes == 256 * 128 * bits // 8
    assert_near(small(x), exact(x), error)
    assert_near(*(torch.autograd.grad(layer(x), x, pull)[0] for layer in (small, exact)), error)


def test_a_model_is_quantized_in_its_blocks_alone_and_still_learns_the_same(rig):
    small = rig("flux1", weights="int8")
    quantized = [n for n, m in small.denoiser.module.named_modules() if type(m) is QuantizedLinear]
    assert len(quantized) == 2 * 14 + 2 * 6
    assert_near(gradient_of(small), gradient_of(rig("flux1")), 0.05)


@pytest.mark.parametrize("family", TRANSFORMERS)
def test_what_is_compiled_for_one_bucket_serves_all(rig, family, monkeypatch):
    graphs, compile_with = [], torch.compile

    def count(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", functools.partial(compile_with, backend=count))
    torch.compiler.reset()
    # With so short an interval, validation compiles its own variants before the first step.
    one_epoch = ["train.steps=9", "train.batch_size=1", "save.every=5"]
    counts = []

    def note_count(event, _):
        if event.kind == "step":
            counts.append(len(graphs))

    compiled = rig(family, *one_epoch, compile=True).train(note_count)
    assert counts[0] == counts[-1] > 0
    plain = rig(family, *one_epoch, name="plain").train()
    assert compiled.losses() == pytest.approx(plain.losses(), rel=1e-5)


@pytest.mark.parametrize("tiles", [False, True])
def test_a_vae_on_the_cpu_decodes_in_tiles_if_the_plan_says_so(rig, tiles):
    rig, tiled = rig("sd15", tile_autoencoder=tiles), []
    rig.family.use_small_tiles = tiled.append
    with contextlib.closing(RunLink(rig.run)) as link:
        sampler, _ = rig.sampler("", link)
        sampler.decode(torch.zeros(4, 1, 8, 8))
    assert bool(tiled) == tiles


def test_tiled_encoding_is_near_whole_encoding(rig, pictures):
    for file in pictures.iterdir():
        file.unlink()
    Image.linear_gradient("L").resize((640, 640)).save(pictures / "ramp.png")
    whole, tiled = (
        rig("flux1", "data.resolution=640", "validation.pictures=0", tile_autoencoder=tiles)
        .batches()
        .training(1)[0]
        .target
        for tiles in (False, True)
    )
    assert not torch.equal(tiled, whole)
    assert_near(tiled, whole, 0.3)


def test_running_out_of_memory_steps_down_and_loses_nothing(rig, monkeypatch):
    broken, take_step = rig("ddpm", "train.steps=6"), AdapterTrainer.__call__
    steps = iter(range(1, 99))

    def hungry(step, batches, rate):
        if next(steps) == 4:
            step.denoiser.adapter.gradient.fill_(1)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return take_step(step, batches, rate)

    work = describe_workload(family_spec("sdxl"), rig("sdxl", "data.resolution=1024").settings)
    card = DeviceBudget(policy=get_backend("cpu").policy(Host(), None), vram_gib=99, ram_gib=99)
    link = RunLink(broken.run)
    with monkeypatch.context() as patch:
        patch.setattr(AdapterTrainer, "__call__", hungry)
        fitter = Replanner(
            card, Capabilities(policy=card.policy), Hardware(Host(), None), broken.settings, link
        )
        fitter.run(
            lambda *how: jobs.train(link, broken.settings, broken.model, broken.data, *how), work
        )
    link.close()
    first, second = broken.events("training")
    assert (second.step, first.plan["recompute"]) == (3, 0)
    assert second.plan["recompute"] > 0
    assert_same(broken.weights(), rig("ddpm", "train.steps=6", name="b").train().weights())


def test_the_footprint_in_the_spec_is_the_published_models(family, tmp_path):
    spec = family_spec(family)
    model = write_random_model(spec, "full", tmp_path)

    def frozen(name):
        return drop_idle_layers(empty_model(model, name), model, name)

    subject, denoiser = family_for(model, Settings()), frozen(spec.components.denoiser)
    blocks = filter(is_mostly_linear, subject.blocks(denoiser))
    sizes = [sum(layer.weight.numel() for layer in linear_layers(block)) for block in blocks]
    targets = subject.adapter_targets(denoiser)
    rank_one = build_settings({"adapter": {"rank": 1}})
    counted = {
        "block_weights": sum(sizes),
        "largest_block": max(sizes),
        "other_weights": parameter_count(denoiser) - sum(sizes),
        "adapter_weights_per_rank": adapter_weight_count(denoiser, targets, rank_one),
        "text_weights": sum(
            parameter_count(frozen(name))
            for name in spec.components.text
            if model.has_weights(name)
        ),
    }
    stated = {name: 1e6 * getattr(spec.footprint, name) for name in counted}
    assert stated == pytest.approx(counted, rel=0.01)
    for kind, weights in extra_weights(spec).items():
        further = build_settings({"adapter": {"rank": 1, "extra_layers": kind}})
        added = {*family_for(model, further).adapter_targets(denoiser)} - {*targets}
        count = adapter_weight_count(denoiser, sorted(added), further)
        assert 1e6 * weights == pytest.approx(count, rel=0.02)


def test_a_mask_with_weight_zero_outside_leaves_no_gradient_there(rig, pictures, monkeypatch):
    for file in sorted(pictures.glob("*"))[2:]:
        file.unlink()
    mask = Image.new("L", (128, 128))
    mask.paste(255, (0, 0, 32, 128))
    mask.save(pictures / "sunset-00000-masklabel.png")
    rig = rig("sd15", "data.unmasked_weight=0", "data.flip=true", "validation.pictures=0")
    batches, columns = rig.batches(), set()
    prediction = torch.zeros(1, 4, 1, 16, 16, requires_grad=True)
    monkeypatch.setattr(rig.family, "predict", lambda *_: prediction)
    for step in range(1, 12):
        (gradient,) = torch.autograd.grad(rig.denoiser.loss(*batches.training(step)), prediction)
        columns.add(tuple(gradient.flatten(0, -2).any(0).nonzero().flatten().tolist()))
    assert columns == {(0, 1, 2, 3), (12, 13, 14, 15)}


@pytest.mark.parametrize("failing_call", [1, 2], ids=["forward", "rerun"])
def test_a_failed_pass_holds_no_weights(rig, failing_call):
    attention.use_attention("flash")
    subject, calls = rig("flux1", stream=0.5, recompute=1, keep_attention=True), itertools.count(1)
    (batch,) = subject.batches().training(1)

    def run_out(*_):
        if next(calls) == failing_call:
            raise torch.OutOfMemoryError

    subject.denoiser.module.single_transformer_blocks[0].norm.linear.register_forward_hook(run_out)
    with contextlib.suppress(torch.OutOfMemoryError):
        subject.training([batch], 1e-3)
    assert next(calls) == failing_call + 1
    alive = [weakref.ref(weight) for weight in subject.denoiser.module.parameters()]
    del subject
    gc.collect()
    assert not any(weight() is not None for weight in alive)
