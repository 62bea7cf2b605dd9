import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers.modular_pipelines.flux3.before_denoise import (
    Flux3TextRoPEInputsStep,
    _prepare_image_ids,
)
from diffusers.modular_pipelines.flux3.encoders import Flux3TextEncoderStep
from safetensors.numpy import load_file, save_file

from impasto.adapters.convert import convert_adapter
from impasto.engine.loading.loader import load, meta_model
from impasto.engine.training.loss import Batch
from impasto.models.folder import INDEXES, ModelFolder
from impasto.models.hub.download import wanted_files
from impasto.models.lookup import check_base_model
from impasto.models.single_file.reading import blueprint_folder
from impasto.models.specs import family_spec
from impasto.settings.schema import ModelSettings
from impasto_system.errors import Refused
from tests.support import transformer_checks as checks
from tests.support.hollow_models import describe
from tests.support.hub import FILES, fetch, hub  # noqa: F401
from tests.support.model_files import go_offline, write_comfyui
from tests.support.quantized_files import quantize
from tests.support.rig import assert_near, assert_same
from tests.support.stock import stock_for

pytestmark = pytest.mark.heavy

NAME, CPU = "flux3-klein", torch.device("cpu")
# With the tiny vocabulary of bytes, it needs a second window of 80 tokens.
LONGER = f"{checks.LONG}, at dusk"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    go_offline(monkeypatch, tmp_path / "hub")


@pytest.fixture
def published(tiny_model, tmp_path):
    """The publisher's folder: no scheduler, and a processor whose files are with the encoder's."""
    folder = shutil.copytree(tiny_model(NAME), tmp_path / "published")
    shutil.copytree(folder / "tokenizer", folder / "text_encoder", dirs_exist_ok=True)
    for name in ("tokenizer", "scheduler"):
        shutil.rmtree(folder / name)
    (folder / INDEXES[0]).unlink()
    file = folder / "text_encoder" / "model.safetensors"
    save_file({f"model.{name}": weight.copy() for name, weight in load_file(file).items()}, file)
    entries = {
        "text_encoder": ("transformers", "Qwen3VLForConditionalGeneration", "text_encoder"),
        "tokenizer": ("transformers", "Qwen3VLProcessor", "text_encoder"),
        "transformer": ("diffusers", "Flux3Transformer2DModel", "transformer"),
        "vae": ("diffusers", "AutoencoderKLFlux2", "vae"),
        "prompt_upsampler": ("transformers", "Qwen3_5ForConditionalGeneration", ""),
    }
    index = {name: [*cls, {"subfolder": place}] for name, (*cls, place) in entries.items()}
    (folder / INDEXES[1]).write_text(json.dumps(index | {"_class_name": "Flux3ModularPipeline"}))
    return folder


def test_predicting_can_be_captured(rig):
    rig = rig(NAME)
    before = torch.zeros(rig.family.latent_shape(64, 64))
    checks.check_capturable(rig, before=before, text_mask=torch.arange(80) < 70)


def test_the_lean_paths_learn_the_same(rig, monkeypatch):
    checks.check_lean_paths(rig, NAME, monkeypatch)


@pytest.mark.parametrize(("length", "tokens", "cut"), [(0, 80, 0), (62, 160, 0), (797, 800, 3)])
def test_a_caption_is_padded_and_cut_as_in_the_stock_pipeline(rig, length, tokens, cut):
    rig, caption = rig(NAME), "x" * length
    pipeline = stock_for(rig).pipeline()
    (expected,) = Flux3TextEncoderStep._get_qwen3_vl_prompt_embeds(
        pipeline.text_encoder, pipeline.tokenizer, caption, max_sequence_length=800
    )
    parts = {"tokenizer": pipeline.tokenizer.tokenizer, "text_encoder": pipeline.text_encoder}
    ours = rig.family.encode_text(parts, caption)["text"]
    assert len(ours) == tokens
    assert_near(ours, expected)
    # The template's opening has six tokens.
    assert rig.family.tokens_cut(parts, caption) == cut


def test_an_edit_in_a_padded_batch_is_the_stock_denoisers(rig):
    rig, generator = rig(NAME), torch.Generator().manual_seed(0)
    batch = checks.batch_of(rig, checks.SHORT, LONGER)
    references = [
        torch.randn(2, *rig.family.latent_shape(*size), generator=generator)
        for size in ((64, 96), (32, 64))
    ]
    batch |= {"before": references[0], "reference_0": references[1]}
    ours, stock = rig.denoiser.predict(batch), load(rig.model, "transformer", CPU, rig.dtype)
    for row, length in enumerate(batch["text_mask"].sum(1).tolist()):
        (expected,) = stock(
            hidden_states=batch["noisy"][row : row + 1].flatten(2).mT,
            encoder_hidden_states=batch["text"][row : row + 1, :length],
            timestep=batch["timestep"][row : row + 1] / 1000,
            img_ids=_prepare_image_ids(4, 8, 0.5),
            txt_ids=Flux3TextRoPEInputsStep._prepare_text_ids(torch.zeros(1, length)),
            image_cond_hidden_states=torch.cat(
                [r[row : row + 1].flatten(2).mT for r in references], 1
            ),
            image_cond_ids=torch.cat(
                [_prepare_image_ids(*r.shape[3:], 0.5, -n) for n, r in enumerate(references, 1)]
            ),
        ).sample
        assert_near(ours[row].flatten(1).mT, expected, 1e-5)


@pytest.mark.parametrize("is_edit", [False, True])
def test_block_swap_changes_no_gradient_whether_or_not_the_references_blocks_run(rig, is_edit):
    plain, swapped = (rig(NAME, stream=share).disturb_adapter() for share in (0, 1))
    batch = checks.batch_of(plain, checks.SHORT, LONGER)
    batch |= {"before": batch["target"].flip(0)} if is_edit else {}
    ours, wanted = (each.loss_and_gradient(Batch.unpack(batch))[1] for each in (swapped, plain))
    assert_near(ours, wanted, 1e-5)


def test_the_publishers_folder_trains_as_an_ordinary_one(rig, published):
    modular, usual = rig(NAME, model=published, name="modular"), rig(NAME)
    batches = [checks.batch_of(each, LONGER) for each in (modular, usual)]
    assert_same(*batches)
    shape = usual.family.latent_shape(128, 64)
    assert modular.family.process.scheduler(2, shape).sigmas[1] == pytest.approx(6.93 / 7.93)


def test_only_the_components_folders_are_downloaded(published, tiny_model, tmp_path):
    """The repository also has the publisher's own single files, at its top and in `variants`."""
    own = [path.relative_to(published).as_posix() for path in published.rglob("*.*")]
    names = [*own, "model.safetensors", "ae.safetensors", "variants/fp8r/model.safetensors"]
    assert wanted_files(ModelFolder.open(published), names) == sorted(own)

    write_comfyui(tiny_model(NAME), tmp_path)
    (encoder,) = (tmp_path / "models" / "text_encoders").iterdir()
    replaced = describe(published, text_encoders=[str(encoder)])
    assert set(own) - set(wanted_files(replaced, names)) == {"text_encoder/model.safetensors"}


@pytest.mark.usefixtures("hub")
def test_the_publishers_repository_is_fetched_whole(published, monkeypatch):
    for name in [*FILES]:
        monkeypatch.delitem(FILES, name)
    for path in published.rglob("*.*"):
        monkeypatch.setitem(FILES, path.relative_to(published).as_posix(), path.read_bytes())
    folder = Path(fetch()["path"])
    assert {path.relative_to(folder).as_posix() for path in folder.rglob("*.*")} == FILES.keys()


def test_the_distilled_model_is_refused_whatever_it_is_called(published, tiny_model, tmp_path):
    file = write_comfyui(tiny_model(NAME), tmp_path)
    weights = {name: weight.copy() for name, weight in load_file(file).items()}
    save_file(weights | {"ref_time_in.in_layer.weight": weights["time_in.in_layer.weight"]}, file)
    config = published / "transformer" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"flow_map": True}))
    for source in (file, published, "black-forest-labs/flux-3-image-klein"):
        with pytest.raises(Refused, match=r"distilled.*base is.*flux3-klein"):
            check_base_model(str(source), ModelSettings(is_base=True))


def test_a_file_with_fused_queries_keys_and_values_is_read(tiny_model, tmp_path):
    file = write_comfyui(tiny_model(NAME), tmp_path)
    weights = {name: weight.copy() for name, weight in load_file(file).items()}
    for name in [name for name in weights if ".q_proj." in name]:
        parts = [weights.pop(name.replace("q_proj", f"{each}_proj")) for each in "qkv"]
        weights[name.replace("q_proj", "qkv")] = np.concatenate(parts)
    save_file(weights, file.with_stem("fused"))
    models = describe(file.with_stem("fused")), describe(file)
    fused, split = (load(each, "transformer", CPU, torch.float32).state_dict() for each in models)
    assert_same(fused, split)

    quantize(file.with_stem("fused"), "int8-rotated")
    model = describe(file.with_stem("fused"))
    assert model.quantization("transformer")
    for name, weight in load(model, "transformer", CPU, torch.float32).state_dict().items():
        assert_near(weight, split[name], 0.02)


def test_a_conversion_keeps_the_last_modulations_order_for_comfyui(tmp_path):
    name, up = "lora_unet_final_layer_image_adaLN_modulation_1", np.arange(4, dtype="f4")[:, None]
    theirs = {f"{name}.lora_up.weight": up, f"{name}.lora_down.weight": np.ones((1, 2), "f4")}
    save_file(theirs, tmp_path / "theirs.safetensors")
    convert_adapter(tmp_path / "theirs.safetensors", tmp_path / "ours.safetensors", NAME, False)
    ours = load_file(tmp_path / "ours.safetensors")
    assert ours[f"{name}.lora_B.weight"].ravel().tolist() == [0, 1, 2, 3]
    assert ours["diffusion_model.norm_out.linear.lora_B.weight"].ravel().tolist() == [2, 3, 0, 1]


def test_the_bundled_config_and_the_footprint_count_the_published_weights():
    """The distilled model's manifest has 359 tensors, of which two embed its second time."""
    spec = family_spec(NAME)
    module, counts = meta_model(blueprint_folder(spec), "transformer"), spec.footprint
    weights = 5_548_681_984 - 3072 * (256 + 3072)
    assert (len(module.state_dict()), module.num_parameters()) == (357, weights)
    assert counts.block_weights + counts.other_weights == pytest.approx(weights / 1e6, abs=1)
