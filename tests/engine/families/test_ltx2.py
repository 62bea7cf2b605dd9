"""What is special to LTX-2.3: its frozen sound, its connectors' files, and its other versions."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from impasto.engine.loading.loader import load
from impasto.models.hub import download, storage
from impasto.models.lookup import check_base_model, chosen_files
from impasto.settings.schema import ModelSettings
from impasto_system.errors import Refused
from tests.support import transformer_checks as checks
from tests.support.hollow_models import describe, hollow, offline  # noqa: F401
from tests.support.model_files import write_comfyui
from tests.support.rig import assert_same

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


def test_captions_are_the_same_with_the_encoders_on_disk(rig):
    streamed = rig("ltx2", stream_text=True).texts(checks.SHORT, checks.LONG).get(checks.LONG)
    resident = rig("ltx2")
    names = resident.model.spec.components.text
    parts = {name: load(resident.model, name, resident.device, resident.dtype) for name in names}
    assert_same(streamed, resident.family.encode_text(parts, checks.LONG))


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


@pytest.mark.parametrize(
    ("tensor", "config", "what"),
    [
        ("caption_projection.linear_1.weight", {}, "the first LTX-2"),
        ("keyframes_abs_pos_embedding", {"gated_attn": True, "ff_bias": False}, r"LTX-2\.5"),
    ],
)
def test_other_versions_are_refused_by_name(tensor, config, what, hollow, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("ltx2"), tmp_path / "folder")
    (folder / "transformer" / "config.json").write_text(json.dumps(config))
    for source in (folder, hollow("a", HEADER | {tensor: [1]})):
        with pytest.raises(Refused, match=f"is {what}"):
            describe(source)
