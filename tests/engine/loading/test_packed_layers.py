"""A quantized file stays packed, and trains as a plain file of the same values does."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from impasto.adapters.merge import merge_adapter
from impasto.engine.loading import unpacking
from impasto.engine.loading.quantized import QuantizedLinear
from impasto.engine.loading.stored_layers import StoredLayer
from impasto.engine.loading.unpacking import gguf_decoders, read_unpacked, unpack
from impasto.engine.testbench.frozen import FrozenModel
from impasto.models.quantized.files import locate_network
from impasto.models.quantized.gguf_file import ON_DEVICE, GgufPacking
from impasto.models.tensors import read_tensors
from impasto.planning import footprint
from impasto.planning.forecast import describe_workload, with_stored_dtypes
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.outputs.export import export_checkpoint
from impasto_system.errors import Refused
from impasto_system.progress import SILENT
from tests.support.hollow_models import offline  # noqa: F401
from tests.support.loras import write_lora
from tests.support.model_files import write_comfyui
from tests.support.quantized_files import COMFY_FORMS, quantize, random_blocks, to_gguf
from tests.support.rig import DEVICES, assert_near, assert_static

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("short_validation")]

MIXED = (*COMFY_FORMS, "fp8")
SHORT = ("train.steps=2", "data.resolution=64")
ON_GPU = DEVICES[1].marks


def in_comfy_forms(file, _architecture=None):
    return quantize(file, *MIXED)


def in_gguf(file, architecture="flux"):
    return to_gguf(file, "Q8_0", "Q4_0", "Q5_1", architecture=architecture)


@pytest.fixture
def pair(tiny_model, tmp_path):
    """A model in a quantized file, and the same values in a plain one. Encoders may be too."""

    def write(family, rewrite, architecture=None):
        plain = write_comfyui(tiny_model(family), tmp_path / "plain")
        packed = shutil.copytree(tmp_path / "plain", tmp_path / "packed")
        files = dict.fromkeys(packed.glob("models/diffusion_models/*"), ())
        if architecture:
            files[next(packed.glob("models/text_encoders/[TUQ]*"))] = (architecture,)
        for file, options in files.items():
            twin = tmp_path / "plain" / file.relative_to(packed)
            save_file(rewrite(file, *options)[1], twin)
        return next(packed.glob(f"models/diffusion_models/{plain.stem}.*")), plain

    return write


def outcome(run):
    batch = run.batches().training(1)[0].to(run.device)
    return run.disturb_adapter().loss_and_gradient(batch)[1]


def packed_layers(module):
    return [each for each in module.modules() if isinstance(each, StoredLayer) and each.packing]


@pytest.mark.parametrize("device", DEVICES)
def test_every_gguf_type_decodes_as_the_library_does(device, monkeypatch):
    monkeypatch.setattr(unpacking, "_CHUNK_ON_CPU", 1024)
    assert gguf_decoders().keys() >= ON_DEVICE
    for kind in sorted(ON_DEVICE):
        blocks, values = random_blocks(kind, 5, 512)
        rows = torch.from_numpy(blocks).to(device), GgufPacking(kind=kind, width=512), None
        assert_near(unpack(*rows, torch.float32).cpu(), torch.from_numpy(values), 1e-6)
        assert_near(unpack(*rows, torch.bfloat16).cpu(), torch.from_numpy(values), 3e-3)
        assert_static(lambda rows=rows: unpack(*rows, torch.bfloat16))


@pytest.mark.parametrize("device", DEVICES)
def test_every_form_of_comfyui_decodes_to_its_values(tmp_path, device, monkeypatch):
    monkeypatch.setattr(unpacking, "_CHUNK_ON_CPU", 96 * 299)
    weight = np.random.default_rng(0).normal(size=(300, 96)).astype(np.float32)
    for form in COMFY_FORMS:
        save_file({"a.weight": weight}, file := tmp_path / form)
        values = torch.from_numpy(quantize(file, form, in_metadata=True)[1]["a.weight"])
        tensor = locate_network([file], "")["a.weight"]
        for dtype, error in ((torch.float32, 1e-6), (torch.bfloat16, 3e-3), (torch.float16, 1e-3)):
            assert_near(read_unpacked(tensor, torch.device(device), dtype).cpu(), values, error)
        rows = torch.from_numpy(tensor.bits()).to(device), tensor.packing, None
        assert_static(lambda rows=rows: unpack(*rows, torch.bfloat16))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "rewrite", "encoder", "plan"),
    [
        ("flux1", in_comfy_forms, "t5encoder", {"stream": 0.5}),
        ("flux1", in_gguf, "t5encoder", {"recompute": 1, "keep_attention": True}),
        ("z-image", in_gguf, "qwen3", {"stream": 1, "stream_text": True}),
        ("z-image", in_comfy_forms, "qwen3", {}),
        ("qwen-image", in_gguf, "qwen2vl", {}),
        ("krea2", in_gguf, "qwen3vl", {"stream_text": True}),
        ("qwen-image21", in_gguf, "qwen3vl", {}),
        ("ideogram4", in_gguf, "qwen3vl", {}),
        ("flux3-klein", in_gguf, "qwen3vl", {}),
        ("minimax-h3", in_comfy_forms, "qwen3vl", {"stream": 0.5}),
        ("sdxl", in_gguf, None, {}),
    ],
    ids=lambda value: value if isinstance(value, str) else getattr(value, "__name__", ""),
)
def test_a_quantized_model_and_encoder_give_the_gradient_of_their_values(
    rig, pair, family, rewrite, encoder, plan, device, monkeypatch
):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    packed, plain = (
        rig(family, *SHORT, f"model.source={file}", device=device, **plan)
        for file in pair(family, rewrite, encoder)
    )
    assert_near(outcome(packed), outcome(plain), 1e-3)
    assert bool(encoder) <= any(map(packed.model.quantization, packed.model.spec.components.text))
    in_file = packed.model.packed_tensors(packed.model.spec.components.denoiser)
    layers = packed_layers(packed.denoiser.module)
    assert len(layers) == sum(name.endswith(".weight") for name in in_file) > 9
    assert {layer.codes.dtype for layer in layers} == {torch.uint8}


def test_an_encoder_with_no_vision_tower_is_refused_for_an_optional_edit(rig, pair, pictures):
    file, _ = pair("qwen-image21", in_gguf, "qwen3vl")
    picture = next(pictures.glob("*.png"))
    with pytest.raises(Refused, match="without the vision tower"):
        rig("qwen-image21", *SHORT, f"model.source={file}", f"sample.picture='{picture}'")


def test_a_training_adapter_sits_on_packed_layers(rig, pair, tiny_model, tmp_path):
    write_lora(tiny_model("z-image"), helper := tmp_path / "helper.safetensors")
    settings = (*SHORT, f"model.training_adapter={helper}")
    files = pair("z-image", in_gguf)
    runs = [rig("z-image", *settings, f"model.source={file}", stream=0.5) for file in files]
    assert runs[0].denoiser.frozen
    assert packed_layers(runs[0].denoiser.module)
    assert_near(*map(outcome, runs), 1e-3)


@pytest.mark.parametrize("method", ["dora", "loha", "lokr"])
def test_every_kind_of_adapter_gets_the_same_gradient(rig, pair, method):
    settings = (*SHORT, f"train.method={method}")
    files = pair("z-image", in_comfy_forms)
    runs = (rig("z-image", *settings, f"model.source={file}", stream=0.5) for file in files)
    assert_near(*map(outcome, runs), 1e-3)


@pytest.mark.parametrize("are_alike", [True, False])
def test_experts_take_turns_in_packed_layers_or_are_widened(rig, pair, are_alike):
    kinds = iter(["nvfp4-awq", "nvfp4-awq" if are_alike else "int8"])
    files = pair("wan/t2v-a14b", lambda file: quantize(file, next(kinds)))
    packed, plain = (
        rig("wan/t2v-a14b", *SHORT, f"model.source={file}", name=f"run{n}", stream=1).train()
        for n, file in enumerate(files)
    )
    assert packed.losses() == pytest.approx(plain.losses(), rel=1e-4)
    assert ("stay as they are" if are_alike else "widened to fp32") in packed.notices()
    work = with_stored_dtypes(describe_workload(packed.model.spec, packed.settings), packed.model)
    assert (work.packed.share > 0.9) == are_alike


def test_a_lora_is_trained_drawn_with_trained_upon_and_merged(rig, pair, tmp_path):
    files = pair("flux1", in_gguf)
    run = rig("flux1", *SHORT, "train.learning_rate=0.1", f"model.source={files[0]}").train()
    assert "(mixed). Its weights stay as they are" in run.notices()
    lora = tmp_path / "lora.safetensors"
    export_checkpoint(find_checkpoint(run.run, "last"), run.settings, lora)
    merged, drawn, inputs = [], [], run.batches().training(1)[0].inputs
    for number, file in enumerate(files):
        merge_adapter(lora, str(file), to := tmp_path / f"{number}.safetensors", 1, False)
        merged.append({n: torch.tensor(t.astype("f4")) for n, t in read_tensors(to).items()})
        subject = rig("flux1", *SHORT, f"model.source={file}", name=f"bench{number}")
        bench = FrozenModel(subject.family, subject.plan, subject.device, SILENT)
        bench.wear(lora, 1, SILENT)
        with bench.eval_weights(0):
            drawn.append(bench.denoiser.predict(inputs))
    assert_near(*drawn)
    upon = (rig("flux1", *SHORT, f"model.source={file}", f"model.loras={lora}") for file in files)
    assert_near(*map(outcome, upon))
    torch.testing.assert_close(*merged, rtol=2**-8, atol=1e-6)


def test_a_padded_layer_is_named(rig, tiny_model, tmp_path):
    values = read_tensors(file := write_comfyui(tiny_model("anima"), tmp_path))
    name = next(name for name in values if name.endswith("x_embedder.proj.1.weight"))
    values[name] = np.pad(values[name], [(0, -side % 16) for side in values[name].shape])
    save_file(values, file)
    with pytest.raises(Refused, match="quantized with padding"):
        outcome(rig("anima", f"model.source={quantize(file, 'nvfp4')[0]}"))


def test_a_fine_tune_starts_from_the_files_values(rig, pair):
    packed, plain = (
        rig("z-image", *SHORT, "train.method=full", f"model.source={file}", name=f"run{n}").train()
        for n, file in enumerate(pair("z-image", in_comfy_forms))
    )
    assert packed.losses() == pytest.approx(plain.losses(), rel=1e-3)
    assert "starts from those rounded weights" in packed.notices()


def test_weights_that_are_set_quantize_a_second_time_and_say_so(rig, pair):
    source = f"model.source={pair('flux1', in_gguf)[0]}"
    run = rig("flux1", *SHORT, source, "memory.weights=nf4", weights="nf4").train()
    assert "a second time, to nf4, as the memory settings ask" in run.notices()
    assert any(isinstance(each, QuantizedLinear) for each in run.denoiser.module.modules())


def test_the_planner_counts_the_bytes_that_swapped_blocks_hold(rig, pair):
    source = f"model.source={pair('flux1', lambda file: to_gguf(file, 'Q4_0'))[0]}"
    run = rig("flux1", source, stream=1)
    work = with_stored_dtypes(describe_workload(run.model.spec, run.settings), run.model)
    weights = run.model.spec.footprint.block_weights * 1e6
    assert footprint.held_in_ram_gib(work, run.plan) * 2**30 / weights == pytest.approx(
        18 / 32, abs=0.1
    )


@pytest.mark.parametrize("stream", [0, 1])
@pytest.mark.parametrize(
    "rewrite", [pytest.param(each, marks=ON_GPU) for each in (in_comfy_forms, in_gguf)]
)
def test_a_captured_run_agrees_with_an_eager_one_on_plain_weights(rig, pair, rewrite, stream):
    packed, plain = (f"model.source={file}" for file in pair("flux1", rewrite))
    plan = {"device": "cuda", "precision": "bf16"}
    eager = rig("flux1", "train.steps=12", plain, name="eager", **plan).train()
    captured = rig("flux1", "train.steps=12", packed, graph=True, stream=stream, **plan).train()
    assert "capture failed" not in captured.notices()
    assert captured.losses() == pytest.approx(eager.losses(), rel=2e-2)


@pytest.mark.parametrize("kind", [pytest.param(each, marks=ON_GPU) for each in sorted(ON_DEVICE)])
def test_a_graph_captures_each_gguf_decoder(kind):
    blocks, values = random_blocks(kind, 5, 512)
    codes, packing = torch.from_numpy(blocks * 0).cuda(), GgufPacking(kind=kind, width=512)
    unpack(codes, packing, None, torch.bfloat16)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        weights = unpack(codes, packing, None, torch.bfloat16)
    codes.copy_(torch.from_numpy(blocks))
    graph.replay()
    assert_near(weights.cpu(), torch.from_numpy(values), 3e-3)
