"""A file in fp8 stays in fp8 while it waits in RAM, and loses nothing by that."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from impasto.engine.loading import quantized
from impasto.engine.loading.loader import load
from impasto.engine.loading.quantized import QuantizedLinear
from impasto.planning import footprint
from impasto.planning.forecast import describe_workload, with_stored_dtypes
from impasto_system.home import cache_folder
from tests.support.model_files import go_offline, write_comfyui
from tests.support.rig import DEVICES, assert_near, assert_same

pytestmark = pytest.mark.heavy

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    go_offline(monkeypatch, tmp_path / "hub")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def narrow(file, spared="nothing"):
    stored = load_file(file)
    for name, tensor in list(stored.items()):
        if "block" in name and tensor.ndim == 2 and tensor.dtype != E4M3 and spared not in name:
            scale = tensor.abs().max() / 448
            stored[name] = (tensor / scale).to(E4M3)
            stored[name.removesuffix("weight") + "scale_weight"] = scale
    save_file(stored, file)
    return file


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("kind", "largest", "scale"), [(E4M3, 448, 0.0013), (E4M3, 0.2, 1), (E5M2, 0.2, 1)]
)
def test_the_stored_values_come_back(kind, largest, scale, dtype):
    noise = torch.randn(32, 64, generator=torch.Generator().manual_seed(0))
    stored = (noise / noise.abs().max() * largest).to(kind).float()
    layer = QuantizedLinear((stored * scale).to(dtype), None, "fp8", False, scale)
    assert_same(layer.weight, stored.to(dtype) * torch.tensor(scale, dtype=dtype))


@pytest.mark.parametrize("device", DEVICES)
def test_a_streamed_denoiser_gives_the_same_gradient(rig, tiny_model, tmp_path, device, held):
    def gradient(**plan):
        run = rig("flux1", f"model.source={file}", device=device, **plan).disturb_adapter()
        return run.loss_and_gradient(run.batches().training(1)[0].to(run.device))[1]

    file = write_comfyui(tiny_model("flux1"), tmp_path)
    gradient(stream=1)
    wide = sum(held)
    held.clear()
    narrow(file, spared="img_mlp.0")
    assert_near(gradient(stream=1), gradient())
    assert sum(held) < 0.4 * wide
    narrow(file)
    assert_near(gradient(weights="fp8"), gradient())


@pytest.mark.parametrize("device", DEVICES)
def test_a_streamed_text_encoder_gives_the_same_text(rig, tiny_model, tmp_path, device, held):
    def encoded(**plan):
        for entry in cache_folder().glob("encoded/text/*/*"):
            entry.unlink()
        run = rig("chroma", f"model.source={file}", device=device, **plan)
        return run.texts("a fox").get("a fox")

    file = write_comfyui(tiny_model("chroma"), tmp_path)
    narrow(next(tmp_path.glob("models/text_encoders/*")))
    plain, streamed = encoded(), encoded(stream_text=True)
    assert not held
    for name, value in plain.items():
        assert_near(streamed[name].float(), value.float())


def test_a_device_without_fp8_is_given_none(rig, tiny_model, tmp_path, monkeypatch):
    class NoFp8OnMeta(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, arguments=(), options=None):
            result = function(*arguments, **options or {})
            tensors = [each for each in (*arguments, result) if isinstance(each, torch.Tensor)]
            assert not (any(t.is_meta for t in tensors) and any(t.dtype == E4M3 for t in tensors))
            return result

    # These stand in for Apple's.
    monkeypatch.setattr(quantized, "_WITHOUT_FP8", ("cpu", "meta"))
    file = narrow(write_comfyui(tiny_model("flux1"), tmp_path))
    run = rig("flux1", f"model.source={file}", stream=1)
    types = {weight.dtype for weight in run.denoiser.module.state_dict().values()}
    assert types == {torch.float32, torch.uint8}
    with NoFp8OnMeta():
        load(run.model, "transformer", torch.device("meta"), run.dtype)


def test_experts_that_differ_in_what_is_narrow_take_turns_exactly(rig, tiny_model, tmp_path):
    file = write_comfyui(tiny_model("wan/t2v-a14b"), tmp_path)
    for expert, spared in zip(sorted(file.parent.iterdir()), ("ffn.0", "ffn.2"), strict=True):
        narrow(expert, spared)
    source = f"model.source={file}"
    plain, streamed = (rig("wan/t2v-a14b", source, stream=share).train() for share in (0, 1))
    assert streamed.losses() == pytest.approx(plain.losses(), rel=1e-5)


def test_the_planner_counts_one_byte_for_such_weights(rig, tiny_model, tmp_path):
    def beyond_the_engine(**plan):
        run = rig("chroma", f"model.source={file}", precision="bf16", **plan)
        work = with_stored_dtypes(describe_workload(run.model.spec, run.settings), run.model)
        return footprint.ram_gib(work, run.plan) - footprint.ENGINE_RAM_GIB

    file = write_comfyui(tiny_model("chroma"), tmp_path)
    wide = beyond_the_engine(stream=1)
    save_file({name: tensor.to(E4M3) for name, tensor in load_file(file).items()}, file)
    assert beyond_the_engine(stream=1) == pytest.approx(wide * (1 + 2 / 64) / 2)
