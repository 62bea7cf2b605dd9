"""Frozen weights in RAM keep their file's type, and give what they would if widened."""

import contextlib
import shutil

import pytest
import torch
from diffusers.models import embeddings
from safetensors.torch import load_file, save_file
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from impasto.engine.link import RunLink
from impasto.engine.loading import loader
from impasto.engine.loading.loader import load, load_frozen
from impasto.engine.loading.stored_layers import StoredLayer
from impasto.planning import footprint
from impasto.planning.forecast import describe_workload, with_stored_dtypes
from impasto_system.errors import Refused
from impasto_system.home import cache_folder
from tests.support.model_files import go_offline, write_comfyui
from tests.support.rig import DEVICES, assert_near, assert_same

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("short_validation")]

E4M3, E5M2, CPU = torch.float8_e4m3fn, torch.float8_e5m2, torch.device("cpu")


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    go_offline(monkeypatch, tmp_path / "hub")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def both_ways(monkeypatch):
    """What a function gives with narrow weights, and with weights that are widened at once."""

    def run(function):
        with monkeypatch.context() as patch:
            patch.setattr(loader, "can_stay_as_stored", lambda *_: False)
            wide = function("wide")
        shutil.rmtree(cache_folder() / "encoded", ignore_errors=True)
        return function("narrow"), wide

    return run


@pytest.fixture
def narrow_folder(tiny_model, tmp_path):
    def write(family, dtype=torch.bfloat16):
        folder = shutil.copytree(tiny_model(family), tmp_path / tiny_model(family).name)
        for file in folder.rglob("*.safetensors"):
            store_in(file, dtype)
        return folder

    return write


def store_in(file, dtype, scaled=False):
    stored = load_file(file)
    for name, tensor in list(stored.items()):
        if scaled and tensor.ndim > 1 and name.endswith(".weight"):
            scale = stored[name.removesuffix("weight") + "scale_weight"] = tensor.abs().max() / 448
            stored[name] = (tensor / scale).to(dtype)
        elif tensor.is_floating_point() and not scaled:
            stored[name] = tensor.to(dtype)
    save_file(stored, file, {"format": "pt"})
    return file


def bytes_held(module):
    tensors = (*module.parameters(), *module.buffers())
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())


def has_narrow_layers(module):
    return any(isinstance(layer, StoredLayer) for layer in module.modules())


def gradient_of(run):
    batch = run.batches().training(1)[0].to(run.device)
    return run.disturb_adapter().loss_and_gradient(batch)[1]


def test_every_family_learns_and_draws_the_same(rig, family, narrow_folder, both_ways):
    def outcome(name):
        run = rig(family, name=name, model=folder)
        assert has_narrow_layers(run.denoiser.module) == (name == "narrow")
        with contextlib.closing(RunLink(run.run)) as link:
            sampler, _ = run.sampler("a fox", link)
            return sampler.pixels("a fox", 5), gradient_of(run)

    folder = narrow_folder(family)
    for narrow, wide in zip(*both_ways(outcome), strict=True):
        assert_near(narrow, wide)


@pytest.mark.parametrize(
    ("dtype", "scaled", "precision"),
    [
        (torch.float16, False, "fp32"),
        (E4M3, False, "fp32"),
        (E5M2, False, "bf16"),
        (E4M3, True, "bf16"),
    ],
)
def test_a_checkpoint_is_held_in_about_its_size_with_its_own_values(
    rig, tiny_model, tmp_path, dtype, scaled, precision
):
    file = store_in(write_comfyui(tiny_model("sd15"), tmp_path), dtype, scaled)
    run, total = rig("sd15", f"model.source={file}", precision=precision), 0
    for name in ("unet", "vae", "text_encoder"):
        narrow, wide = (each(run.model, name, CPU, run.dtype) for each in (load_frozen, load))
        total += bytes_held(narrow)
        for path, weight in wide.named_parameters():
            layer, _, own = path.rpartition(".")
            assert_same(getattr(narrow.get_submodule(layer), own), weight)
    assert total < 1.3 * file.stat().st_size


@pytest.mark.parametrize(
    "settings",
    [
        ["train.method=dora"],
        ["train.method=loha"],
        ["train.method=lokr"],
        ["train.text_learning_rate=0.001"],
        ["train.method=embedding", "data.trigger=ohwx"],
        ["train.method=full"],
    ],
    ids=lambda settings: settings[0],
)
def test_every_method_trains_the_same(rig, narrow_folder, both_ways, settings):
    folder = narrow_folder("sd15", torch.float16)
    narrow, wide = both_ways(lambda name: rig("sd15", *settings, name=name, model=folder).train())
    assert narrow.losses() == pytest.approx(wide.losses(), rel=1e-4)
    assert has_narrow_layers(narrow.denoiser.module) == (settings != ["train.method=full"])


@pytest.mark.parametrize("stream", [0, 1])
def test_no_wide_weight_waits_for_the_backward_pass(rig, narrow_folder, monkeypatch, stream):
    def watched(layer, codes):
        weight = widened(layer, codes)
        if not isinstance(layer, nn.Embedding):
            storages.append(StorageWeakRef(weight.untyped_storage()))
        return weight

    storages, widened = [], StoredLayer._dequantize
    run = rig("sd15", model=narrow_folder("sd15"), stream=stream)
    denoiser, (batch,) = run.denoiser, run.batches().training(1)
    monkeypatch.setattr(StoredLayer, "_dequantize", watched)
    loss = denoiser.loss(batch)
    assert loss.requires_grad
    assert {storage.expired() for storage in storages} == {True}


@pytest.mark.parametrize("device", DEVICES)
def test_streamed_blocks_take_half_the_ram_in_fp32(rig, narrow_folder, both_ways, held, device):
    def outcome(_):
        held.clear()
        run = rig("z-image", model=folder, device=device, stream=1, stream_text=True)
        return gradient_of(run), sum(held)

    folder = narrow_folder("z-image")
    (narrow, narrow_bytes), (wide, wide_bytes) = both_ways(outcome)
    assert_near(narrow, wide)
    assert narrow_bytes == wide_bytes / 2


@pytest.mark.parametrize("device", DEVICES)
def test_layers_that_t5_computes_in_fp32_widen_as_they_come_from_disk(
    rig, narrow_folder, held, device
):
    def encoded(**plan):
        shutil.rmtree(cache_folder() / "encoded", ignore_errors=True)
        run = rig("chroma", model=folder, device=device, precision="fp16", **plan)
        return run.texts("a fox").get("a fox")["text"].float()

    folder = narrow_folder("chroma", torch.float16)
    assert_near(encoded(stream_text=True), encoded())
    assert not held


@pytest.mark.parametrize("stream", [0, 1])
@pytest.mark.parametrize(
    "types", [(torch.float16, torch.float16), (torch.float16, torch.bfloat16), (E4M3, E4M3)]
)
def test_experts_take_turns_in_narrow_layers(rig, tiny_model, tmp_path, both_ways, types, stream):
    file = write_comfyui(tiny_model("wan/t2v-a14b"), tmp_path)
    for expert, dtype in zip(sorted(file.parent.iterdir()), types, strict=True):
        store_in(expert, dtype, scaled=dtype == E4M3)
    narrow, wide = both_ways(
        lambda name: rig("wan/t2v-a14b", f"model.source={file}", name=name, stream=stream).train()
    )
    assert narrow.losses() == pytest.approx(wide.losses(), rel=1e-5)
    are_alike = types[0] == types[1]
    assert has_narrow_layers(narrow.denoiser.module) == are_alike
    work = with_stored_dtypes(describe_workload(narrow.model.spec, narrow.settings), narrow.model)
    assert work.fp8_share + work.half_share == pytest.approx(float(are_alike), abs=0.1)


def test_a_clip_with_its_published_names_stays_narrow(rig, narrow_folder):
    folder = narrow_folder("sd15")
    stored = load_file(file := folder / "text_encoder" / "model.safetensors")
    names = {f"text_model.{name.removeprefix('text_model.')}": name for name in stored}
    save_file({name: stored[own] for name, own in names.items()}, file, {"format": "pt"})
    model, ids = rig("sd15", model=folder).model, torch.arange(9)[None]
    narrow, wide = (each(model, "text_encoder", CPU, torch.float32) for each in (load_frozen, load))
    assert bytes_held(narrow) < 1.3 * file.stat().st_size
    assert_same(narrow(ids).last_hidden_state, wide(ids).last_hidden_state)


@pytest.mark.parametrize("dtype", [torch.float16, E4M3])
def test_a_stored_position_table_is_neither_worked_out_nor_dequantize(
    rig, tiny_model, tmp_path, monkeypatch, dtype
):
    def only_in_outline(*arguments, **options):
        table = work_out(*arguments, **options)
        assert table.is_meta
        return table

    file = store_in(write_comfyui(tiny_model("sd35"), tmp_path), dtype)
    model, work_out = rig("sd35", f"model.source={file}").model, embeddings.get_2d_sincos_pos_embed
    monkeypatch.setattr(embeddings, "get_2d_sincos_pos_embed", only_in_outline)
    table = load_frozen(model, "transformer", CPU, torch.float32).pos_embed.pos_embed
    (stored,) = (value for name, value in load_file(file).items() if name.endswith("pos_embed"))
    assert table.itemsize == 2
    assert_same(table.float(), stored.float())


def test_a_weight_of_the_wrong_size_is_still_refused(rig, narrow_folder):
    run = rig("sd15", model=(folder := narrow_folder("sd15")))
    stored = load_file(file := next(folder.glob("unet/*.safetensors")))
    stored["conv_in.weight"] = stored["conv_in.weight"].transpose(0, 1).contiguous()
    save_file(stored, file)
    with pytest.raises(Refused, match="does not have the size"):
        load_frozen(run.model, "unet", CPU, torch.float32)


def test_the_planner_counts_two_bytes_for_such_weights(rig, narrow_folder):
    def beyond_the_engine(**model):
        run = rig("z-image", **model, stream=1)
        work = with_stored_dtypes(describe_workload(run.model.spec, run.settings), run.model)
        return footprint.ram_gib(work, run.plan) - footprint.ENGINE_RAM_GIB

    wide = beyond_the_engine()
    assert beyond_the_engine(model=narrow_folder("z-image")) == pytest.approx(wide / 2)
