import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from impasto.engine.families.ideogram4 import as_patches, patch_statistics
from impasto.engine.loading.loader import load
from impasto.engine.loading.unused_weights import unused_weight_notices
from impasto.models.folder import ModelFolder
from impasto.models.lookup import check_base_model
from impasto.settings.overrides import BadSetting
from impasto.settings.schema import ModelSettings
from tests.support import transformer_checks as checks
from tests.support.model_files import go_offline, write_comfyui
from tests.support.rig import assert_near

pytestmark = pytest.mark.heavy


def test_predicting_can_be_captured(rig):
    checks.check_capturable(rig("ideogram4"))


def test_padding_changes_nothing(rig, monkeypatch):
    checks.check_padding_changes_nothing(rig("ideogram4"), monkeypatch)


def test_the_lean_paths_learn_the_same(rig, monkeypatch):
    checks.check_lean_paths(rig, "ideogram4", monkeypatch)


def test_a_long_caption_is_cut_by_as_many_tokens_as_is_said(rig):
    rig = rig("ideogram4")
    parts = {
        name: load(rig.model, name, rig.device, rig.dtype) for name in rig.family.components.text
    }
    caption = '{"high_level_description":"' + "x" * 90 + '"}'
    whole = len(rig.family.encode_text(parts, caption)["text"])
    rig.family.caption_tokens = 100
    assert len(rig.family.encode_text(parts, caption)["text"]) == 100
    assert rig.family.tokens_cut(parts, caption) == whole - 100 > 0


def test_latents_have_the_publishers_statistics_and_not_the_vaes(rig):
    rig, pixels = rig("ideogram4"), torch.rand(1, 3, 1, 32, 48)
    vae, (shift, scale) = load(rig.model, "vae", rig.device, rig.dtype), patch_statistics()
    assert [shift[0], scale[-1]] == pytest.approx([0.01984364, 1.68533454])
    raw = vae.encode(pixels[:, :, 0]).latent_dist.mode()[:, :, None]
    assert_near(as_patches(rig.family.encode_media(vae, pixels)), (as_patches(raw) - shift) / scale)


def in_fp8(weights):
    """Each matrix in fp8 with a scale for each row, and the values that those stand for."""
    stored, values = dict(weights), dict(weights)
    for name, weight in weights.items():
        if weight.ndim == 2 and "embed_" not in name and "pos_embed" not in name:
            scale = weight.abs().amax(1) / 448
            stored[name] = (weight / scale[:, None]).to(torch.float8_e4m3fn)
            stored[f"{name}_scale"], values[name] = scale, stored[name].float() * scale[:, None]
    return stored, values


def test_the_publishers_folder_has_fused_layers_in_fp8_with_a_scale_for_each_row(
    tiny_model, tmp_path
):
    folder = shutil.copytree(tiny_model("ideogram4"), tmp_path / "ideogram-4-fp8")
    for component in ("transformer", "text_encoder"):
        (file,) = (folder / component).glob("*.safetensors")
        stored, values = in_fp8({name: each.clone() for name, each in load_file(file).items()})
        stored = {name.replace("to_out.0", "o"): each for name, each in stored.items()}
        for name in [name for name in stored if ".to_q." in name]:
            parts = [stored.pop(name.replace("to_q", each)) for each in ("to_q", "to_k", "to_v")]
            joined = np.concatenate([each.view(torch.uint8) for each in parts])
            stored[name.replace("to_q", "qkv")] = torch.tensor(joined).view(parts[0].dtype)
        save_file(stored, file)
        loaded = load(ModelFolder.open(folder), component, torch.device("cpu"), torch.float32)
        torch.testing.assert_close(loaded.state_dict(), values)
    assert unused_weight_notices(ModelFolder.open(folder)) == []


def test_the_unconditional_transformer_is_named_for_what_it_is(tiny_model, tmp_path, monkeypatch):
    go_offline(monkeypatch, tmp_path / "hub")
    file = write_comfyui(tiny_model("ideogram4"), tmp_path)
    check_base_model(str(file), ModelSettings())
    file = file.rename(file.with_stem("ideogram4_unconditional_fp8_scaled"))
    with pytest.raises(BadSetting, match="the unconditional transformer"):
        check_base_model(str(file), ModelSettings())
