"""What is special to LTX: its frozen sound, its connectors' files, and its other versions."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from impasto.adapters.merge import merge_adapter
from impasto.engine.families import family_for
from impasto.engine.loading import loader
from impasto.engine.loading.loader import load, load_frozen
from impasto.engine.loading.placement import Placement
from impasto.engine.training.build import load_module
from impasto.engine.training.loss import Batch
from impasto.models.folder import INDEX, VARIANT, ModelFolder
from impasto.models.hub import download, storage
from impasto.models.lookup import check_base_model, chosen_files
from impasto.models.single_file.reading import blueprint_folder
from impasto.models.specs import family_spec
from impasto.models.tensors import read_header, write_tensors
from impasto.planning.forecast import describe_workload
from impasto.settings.schema import ModelSettings
from impasto_system.errors import Refused
from impasto_system.progress import SILENT
from tests.support import transformer_checks as checks
from tests.support.hollow_models import describe, hollow, offline  # noqa: F401
from tests.support.loras import write_lora
from tests.support.model_files import write_comfyui
from tests.support.quantized_files import quantize
from tests.support.rig import assert_near, assert_same

pytestmark = pytest.mark.heavy

HEADER = {
    "patchify_proj.weight": [4096, 128],
    "audio_patchify_proj.weight": [1],
    "av_ca_a2v_gate_adaln_single.linear.weight": [1],
}


def weights_of(model, component):
    return load(model, component, torch.device("cpu"), torch.float32).state_dict()


def test_the_forward_can_be_captured(rig):
    checks.check_capturable(rig("ltx2"))


def test_the_lean_paths_agree_with_the_plain_one(rig, monkeypatch):
    checks.check_lean_paths(rig, "ltx2", monkeypatch)


@pytest.mark.parametrize("family", ["ltx2", "ltx2/2.5"])
def test_captions_are_the_same_with_the_encoders_on_disk(rig, family):
    streamed = rig(family, stream_text=True).texts(checks.SHORT, checks.LONG).get(checks.LONG)
    resident = rig(family)
    names = resident.model.spec.components.text
    parts = {name: load(resident.model, name, resident.device, resident.dtype) for name in names}
    assert_same(streamed, resident.family.encode_text(parts, checks.LONG))


def test_an_adapters_run_loads_exactly_the_weights_that_it_runs(rig):
    rig = rig("ltx2/2.5")
    whole = load(rig.model, "transformer", rig.device, rig.dtype).requires_grad_()
    rig.family.predict(whole, checks.batch_of(rig, checks.SHORT)).sum().backward()
    used = {name for name, weight in whole.named_parameters() if weight.grad is not None}
    assert load_module(rig.family, rig.plan, rig.device, SILENT).state_dict().keys() == used


def test_a_folders_gemma_4_is_read_tensor_by_tensor(tiny_model, monkeypatch):
    """Its vision layers have old names, for which transformers would read it whole."""
    monkeypatch.delattr(loader, "_load_with_its_library")
    model = describe(tiny_model("ltx2/2.5"))
    for read, placement in ((load_frozen, None), (load, Placement(on_disk=True))):
        encoder = read(model, "text_encoder", torch.device("cpu"), torch.float32, placement)
        assert encoder.model.embed_vision is None


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_plan_counts_the_weights_that_are_loaded(rig, method):
    settings = rig("ltx2", f"train.method={method}").settings
    spec = family_spec("ltx2")
    denoiser = family_for(blueprint_folder(spec), settings).meta_denoiser
    size = describe_workload(spec, settings).spec.footprint
    counted = sum(weight.numel() for weight in denoiser.parameters()) / 1e6
    assert size.block_weights + size.other_weights == pytest.approx(counted, rel=1e-3)


@pytest.mark.usefixtures("short_validation")
def test_a_fine_tune_leaves_the_sound_as_it_is_and_says_so(rig):
    rig = rig("ltx2", "train.method=full", "train.steps=2", "train.weight_decay=0.1").train()
    before, after = weights_of(rig.model, "transformer"), rig.weights()
    changed = {name for name, weight in after.items() if not torch.equal(weight, before[name])}
    assert "transformer_blocks.0.attn1.to_q.weight" in changed
    assert not [name for name in changed if "audio" in name or "a2v" in name]
    assert "sound layers stay frozen" in rig.notices()


@pytest.mark.parametrize("prefix", ["model.diffusion_model.", ""])
def test_connectors_are_joined_from_the_denoisers_file_and_the_projections(
    prefix, tiny_model, tmp_path
):
    folder = tiny_model("ltx2")
    file = write_comfyui(folder, tmp_path)
    whole = {name: tensor.clone() for name, tensor in load_file(file).items()}
    projection = file.parents[1] / "text_encoders" / "ltx-2.3_text_projection_bf16.safetensors"
    save_file({name: whole.pop(name) for name in list(whole) if "aggregate" in name}, projection)
    save_file({prefix + name.split(".", 2)[2]: tensor for name, tensor in whole.items()}, file)
    found = describe(file)
    pinned = describe(file, **chosen_files(found, ModelSettings()))
    assert pinned.parts == found.parts
    assert_same(weights_of(found, "connectors"), weights_of(describe(folder), "connectors"))


def test_parts_that_a_file_lacks_are_read_from_the_downloaded_model(tiny_model, tmp_path):
    folder = tiny_model("ltx2")
    published, file = describe(folder), tmp_path / "alone" / "a" / "model.safetensors"
    whole = load_file(write_comfyui(folder, tmp_path / "ComfyUI", vocabulary=False))
    file.parent.mkdir(parents=True)
    save_file({name: tensor for name, tensor in whole.items() if "aggregate" not in name}, file)
    shutil.rmtree(tmp_path / "ComfyUI")
    assert describe(file).missing.keys() == {"vae", "text_encoder", "connectors", "tokenizer"}
    repository = storage.repository_name(download.source_of_parts(published.spec))
    shutil.copytree(folder, storage.models_folder() / repository / "snapshots" / "0")
    for name in ("vae", "text_encoder", "connectors"):
        assert_same(weights_of(describe(file), name), weights_of(published, name))


def test_a_distilled_file_needs_a_training_adapter(hollow):
    check_base_model(str(hollow("ltx-2.3-22b-dev", HEADER)), ModelSettings())
    file = str(hollow("ltx-2.3-22b-distilled-1.1", HEADER))
    with pytest.raises(Refused, match=r"a distilled model.*Its base is LTX-2\.3"):
        check_base_model(file, ModelSettings())
    check_base_model(file, ModelSettings(training_adapter="mine.safetensors"))


def test_other_versions_are_refused_by_name(hollow, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("ltx2"), tmp_path / "folder")
    (folder / "transformer" / "config.json").write_text("{}")
    for source in (folder, hollow("a", HEADER | {"caption_projection.linear_1.weight": [1]})):
        with pytest.raises(Refused, match="is the first LTX-2"):
            describe(source)
    (folder / "transformer" / "config.json").write_text('{"gated_attn": true, "ff_bias": false}')
    with pytest.raises(Refused, match=r"is LTX-2\.5 with another text encoder"):
        describe(folder)


def split_files(folder, root):
    """As 2.5 is published: the encoder's file has the projections and the vocabulary."""
    file = write_comfyui(folder, root, vocabulary=False)
    whole = {name: tensor.clone() for name, tensor in load_file(file).items()}
    (encoder,) = (root / "models" / "text_encoders").iterdir()
    packed = {name: tensor.clone() for name, tensor in load_file(encoder).items()}
    packed |= {name: whole.pop(name) for name in list(whole) if "aggregate" in name}
    # Its tokenizer adds no start token.
    vocabulary = json.loads((folder / "tokenizer" / "tokenizer.json").read_bytes())
    text = json.dumps(vocabulary | {"post_processor": None}).encode()
    save_file(packed | {"tokenizer_json": torch.tensor(list(text), dtype=torch.uint8)}, encoder)
    save_file(whole, file)
    return file, encoder


def test_the_published_files_of_2_5_need_no_download(rig, tiny_model, tmp_path):
    file, encoder = split_files(tiny_model("ltx2/2.5"), tmp_path / "ComfyUI")
    from_files, from_folder = rig("ltx2/2.5", f"model.source={file}", name="a"), rig("ltx2/2.5")
    assert from_files.model.spec.title == "LTX-2.5"
    assert from_files.settings.model.text_encoders == (str(encoder),)
    for caption in (checks.LONG, ""):
        assert_same(*(each.texts(caption).get(caption) for each in (from_files, from_folder)))
    assert from_files.model.tensors("connectors").keys() == (
        from_folder.model.tensors("connectors").keys()
    )
    checks.check_capturable(from_files)


def test_2_5_trains_from_its_files_in_rotated_int8(rig, tiny_model, tmp_path):
    runs = []
    for name in ("packed", "plain"):
        files = split_files(tiny_model("ltx2/2.5"), tmp_path / name / "a" / "ComfyUI")
        for file in files:
            _, values = quantize(file, "int8-rotated")
            if name == "plain":
                write_tensors(file, values, {})
        runs.append(rig("ltx2/2.5", f"model.source={files[0]}", name=f"{name}-run"))
    assert all(map(runs[0].model.quantization, ("transformer", "text_encoder")))
    batches = (Batch.unpack(checks.batch_of(run, checks.LONG)) for run in runs)
    packed, plain = (run.disturb_adapter().loss_and_gradient(next(batches))[1] for run in runs)
    assert_near(packed, plain, 1e-3)


def test_a_merge_into_a_checkpoint_is_not_undone_by_its_connectors(tiny_model, tmp_path):
    folder, lora, to = tiny_model("ltx2"), tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    file = write_comfyui(folder, tmp_path)
    name = "transformer_blocks.0.attn1.to_q.weight"
    change = write_lora(folder, lora, layers="attn1.to_q")[name]
    merge_adapter(lora, str(file), to, 1.0, False)
    before, after = (load_file(each)[f"model.diffusion_model.{name}"] for each in (file, to))
    assert_near(after - before, change)


def test_one_version_never_takes_the_others_text_parts(tiny_model, tmp_path):
    new, encoder = split_files(tiny_model("ltx2/2.5"), tmp_path)
    old = write_comfyui(tiny_model("ltx2"), tmp_path)
    whole = {name: tensor.clone() for name, tensor in load_file(old).items()}
    projection = {name: whole.pop(name) for name in list(whole) if "aggregate" in name}
    save_file(whole, old)
    assert describe(old).missing.keys() == {"connectors"}

    save_file(projection, encoder.with_stem("ltx-2.3_text_projection_bf16"))
    repository = storage.repository_name(family_spec("ltx2").base_model.hub_id)
    shutil.copytree(tiny_model("ltx2"), storage.models_folder() / repository / "snapshots" / "1")
    # Google's own Gemma 4 has the same shapes.
    googles = {name: t.clone() for name, t in load_file(encoder).items() if "aggregate" not in name}
    save_file(googles, encoder.with_stem("gemma4_12b_it"))
    encoder.unlink()
    assert describe(new).missing.keys() == {"text_encoder", "connectors", "tokenizer"}


def test_the_vae_with_a_diffusion_decoder_is_named(hollow):
    vae = {"per_channel_statistics.std-of-means": [128], "decoder.conv_in_x_t.weight": [1]}
    hollow("ltx-2.5-video-vae-bf16", vae)
    model = describe(hollow("a", HEADER | {"keyframes_abs_pos_embedding": [1, 4096]}))
    assert "but the one with a diffusion decoder" in model.lack().cause


def test_a_written_file_tells_comfyui_its_version_and_keeps_its_embedding(tiny_model, tmp_path):
    headers = [
        read_header(write_comfyui(tiny_model(family), tmp_path, vocabulary=False))
        for family in ("ltx2", "ltx2/2.5")
    ]
    old, new = (json.loads(each.metadata["config"])["transformer"] for each in headers)
    assert (old["rope_type"], new) == ("split", old | {"ff_bias": False})
    assert headers[1].tensor("model.diffusion_model.keyframes_abs_pos_embedding").shape == (1, 32)


def test_the_base_of_2_5_is_never_confused_with_the_distilled_model(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("ltx2/2.5"), tmp_path / "mirror")
    index = json.loads((folder / INDEX).read_bytes())
    (folder / INDEX).write_text(json.dumps({k: v for k, v in index.items() if k != VARIANT}))
    (folder / "scheduler" / "scheduler_config.json").write_text('{"use_dynamic_shifting": false}')
    with pytest.raises(Refused, match="by its lack of a transformer_full folder, a distilled"):
        check_base_model(str(folder), ModelSettings())

    folder = folder.rename(tmp_path / "LTX-2.5-Diffusers")
    assert not download.is_downloaded(ModelFolder.open(folder))
    shutil.copytree(folder / "transformer", folder / "transformer_full")
    check_base_model(str(folder), ModelSettings())
    model = describe(folder)
    assert model.config("scheduler")["use_dynamic_shifting"]
    names = [file.relative_to(folder).as_posix() for file in folder.glob("*/*")]
    wanted = {name.partition("/")[0] for name in download.wanted_files(model, names)}
    assert wanted & {"transformer", "transformer_full"} == {"transformer_full"}
