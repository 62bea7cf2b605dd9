"""Graphs and other backends' policies, against the plain path on a real card."""

import pytest
import torch

from impasto.engine.device.attention import use_attention
from impasto.engine.device.fusion import use_fusion
from impasto.engine.device.graphs import GraphRunner
from impasto.engine.device.policy import apply_policy
from impasto.engine.link import Interrupted
from impasto.engine.loading.loader import release_memory
from impasto_backends.host import Host
from impasto_backends.registry import get_backend
from tests.support.rig import TUNED, assert_near, at_step

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
]
BUSY = ["train.steps=16", "train.accumulation=2", "save.every=8", "data.resolution=128"]

REGULARISED = ["adapter.rank_dropout=0.1", "adapter.module_dropout=0.1", "adapter.max_norm=0.05"]


def use_policy(backend, attention=None):
    policy = get_backend(backend).policy(Host(), None)
    apply_policy(policy, attention)
    return policy


def moved(rig):
    return torch.cat([w.flatten() for name, w in rig.weights().items() if name.endswith(".up")])


def report(name, first, second):
    # A step of prior examples alone has a loss near zero, which is all rounding.
    pairs = zip(first.losses(), second.losses(), strict=True)
    worst = max(abs(a - b) / max(b, 1e-3) for a, b in pairs)
    print(f"\n{name}: the losses differ by at most {worst:.1e} of their size")
    return worst


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
def test_captured_and_eager_runs_agree_on_several_buckets(
    rig, pictures, family, precision, monkeypatch
):
    use_policy("cuda", "flash")
    (pictures / "sunset-00002.txt").write_text("a long caption, " * 30)
    replays, replay = set(), torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.add(g) or replay(g))
    plan = {"device": "cuda", "precision": precision, "recompute": 1}
    eager = rig(family, *BUSY, name="eager", **plan).train()
    captured = rig(family, *BUSY, "sample.every=8", graph=True, **plan)
    with pytest.raises(Interrupted):
        captured.train(at_step(9, "pause"))
    captured.train()

    assert len({example.framing.bucket for example in captured.data.train}) == 3
    assert len(replays) >= 8
    assert "capture failed" not in captured.notices()
    assert report(f"{family} {precision}", captured, eager) < (
        2e-3 if precision == "fp32" else 1e-2
    )
    assert_near(moved(captured), moved(eager), 0.05 if precision == "fp32" else 0.3)


def test_zludas_policy_trains_to_the_same_loss(rig, family):
    normal_policy = use_policy("cuda", "flash")
    normal = rig(family, *BUSY, device="cuda", precision="bf16", graph=normal_policy.graphs).train()
    policy = use_policy("zluda")
    assert (policy.attention, policy.graphs, torch.backends.cudnn.enabled) == (("math",), 0, 0)
    plain = rig(family, *BUSY, name="zluda", device="cuda", precision=policy.dtypes[0]).train()
    assert report(f"{family} in {policy.dtypes[0]} as under ZLUDA", plain, normal) < 2e-2


def test_a_function_that_cannot_be_captured_runs_eagerly():
    class Notices(list):
        notice = list.append

    def waits_for_the_device(inputs):
        return inputs["x"] * inputs["x"].sum().item()

    runner = GraphRunner(torch.device("cuda"), True, notices := Notices())
    results = [runner(waits_for_the_device, {"x": torch.full((2,), x)}) for x in (1.0, 2.0, 3.0)]
    assert [result[0].item() for result in results] == [2, 8, 18]
    assert len(notices) == 1
    # torch.compile draws random inputs to time its kernels.
    assert torch.rand(8, device="cuda").std() > 0


def test_an_oom_while_capturing_a_swapped_pass_leaves_no_vram_behind(rig):
    subject = rig("flux1", device="cuda", precision="bf16", stream=1, graph=True)
    denoiser, (batch,) = subject.denoiser, subject.batches().training(1)

    def run_out(*_):
        if torch.cuda.is_current_stream_capturing():
            torch.empty(2**28, device="cuda")
            raise torch.OutOfMemoryError

    expected = denoiser.predict(batch.inputs)
    before = torch.cuda.memory_reserved()
    hook = denoiser.module.transformer_blocks[0].register_forward_hook(run_out)
    with hook, pytest.raises(torch.OutOfMemoryError):
        denoiser.predict(batch.inputs)
    denoiser.runner.drop_graphs()
    release_memory(subject.device)
    assert torch.cuda.memory_reserved() < before + 2**29
    assert_near(denoiser.predict(batch.inputs), expected)


def test_a_captured_run_that_streams_agrees_with_a_resident_one(rig):
    use_policy("cuda", "flash")
    plan = {"device": "cuda", "precision": "bf16", "weights": "int8"}
    resident = rig("flux1", *BUSY, name="resident", **plan).train()
    streamed = rig("flux1", *BUSY, "sample.every=8", stream=1, graph=True, **plan).train()
    assert "capture failed" not in streamed.notices()
    assert report("streamed", streamed, resident) < 2e-3
    assert_near(moved(streamed), moved(resident), 0.3)


@pytest.mark.parametrize(("weights", "products"), [("full", False), ("fp8", True), ("int8", True)])
def test_compiled_blocks_agree_and_serve_every_bucket(rig, weights, products):
    use_policy("cuda", "flash")
    use_attention("flash")
    plan = {"device": "cuda", "precision": "bf16", "weights": weights, "products": products}
    plain = rig("flux1", *BUSY, name="plain", **plan).train()
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    counts = []

    def note_count(event, _):
        if event.kind == "step":
            counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])

    lean = {"compile": True, "graph": True, "stream": 0.5, "keep_attention": True}
    compiled = rig("flux1", *BUSY, **lean, **plan).train(note_count)
    assert "capture failed" not in compiled.notices()
    assert report(f"compiled {weights}", compiled, plain) < 1e-2
    assert_near(moved(compiled), moved(plain), 0.4)
    # Validation, after the first steps, compiles what runs without gradients.
    assert counts[0] == counts[3] > 0
    assert counts[7] == counts[-2]


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("sdxl", ["train.text_learning_rate=0.001", "prior.target=model", "data.trigger=ohwx"]),
        ("sdxl", ["train.method=embedding", "data.trigger=ohwx"]),
        ("flux1", ["train.method=dora", "adapter.include=single"]),
        ("flux1", ["train.method=loha", "train.ema=0.9"]),
        ("flux1", ["train.method=lokr"]),
        ("sdxl", ["adapter.conv_rank=2", "adapter.dropout=0.1", *REGULARISED]),
        ("sdxl", ["adapter.conv_rank=3", "train.method=loha", *REGULARISED]),
        ("flux1", ["adapter.extra_layers=modulation", "adapter.dropout=0.1", *REGULARISED]),
        ("flux1", ["adapter.loraplus_ratio=4", "adapter.block_rates=single=0.5"]),
        ("wan/t2v-a14b", ["train.method=dora"]),
        (
            "sd15",
            ["noise.debiased=true", "model.clip_skip=2", "train.text_learning_rate=0.001", *TUNED],
        ),
        ("flux1", ["noise.distribution=parabola", "train.guidance=3.5", *TUNED]),
        ("wan/t2v-a14b", TUNED),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_each_method_is_captured_while_it_streams_and_offloads(rig, family, method):
    use_policy("cuda", "flash")
    plan = {"device": "cuda", "precision": "bf16", "weights": "int8"}
    plain = rig(family, *BUSY, *method, name="plain", **plan).train()
    lean = rig(family, *BUSY, *method, stream=1, offload=True, graph=True, **plan).train()
    assert "capture failed" not in lean.notices()
    assert report(f"{family} {method[0]}", lean, plain) < 1e-2


def test_cudnn_attention_gets_gradients_in_the_strides_that_it_expects(rig):
    """With no adapter after it, a single block's attention gets a slice of a wider gradient."""

    def gradient(kernel, compiled):
        use_policy("cuda", kernel)
        use_attention(kernel)
        subject = rig("flux1", "adapter.layers=attention", device="cuda", precision="bf16")
        (batch,) = subject.disturb_adapter().batches().training(1)
        use_fusion(compiled)
        return subject.loss_and_gradient(batch.to(subject.device))[1]

    assert_near(gradient("cudnn", True), gradient("flash", False), 0.05)


@pytest.mark.parametrize("kernel", ["cudnn", "flash", "efficient"])
@pytest.mark.parametrize("family", ["chroma", "z-image"])
def test_each_kernels_output_is_kept_under_a_mask(rig, pictures, family, kernel):
    (pictures / "sunset-00002.txt").write_text("a long caption, " * 30)
    use_policy("cuda", kernel)
    use_attention(kernel)

    def gradient(**plan):
        subject = rig(family, device="cuda", precision="bf16", **plan).disturb_adapter()
        (batch,) = subject.batches().training(1)
        return subject.loss_and_gradient(batch.to(subject.device))[1]

    assert_near(gradient(stream=1, keep_attention=True), gradient(), 0.02)
