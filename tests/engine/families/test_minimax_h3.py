"""What is special to MiniMax H3: its silence, its pruned files, its tokens and its short clips."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from impasto.engine.loading.loader import load, meta_model
from impasto.engine.loading.unused_weights import unused_weight_notices
from impasto.models.random_model import write_random_model
from impasto.models.single_file.lineage import derivative_of
from impasto.models.specs import family_spec
from tests.support import transformer_checks as checks
from tests.support.hollow_models import describe, offline  # noqa: F401
from tests.support.model_files import write_comfyui, write_hollow
from tests.support.rig import assert_near

pytestmark = pytest.mark.heavy


def pruned_files(folder, root):
    """ComfyUI's files: a table for the time embedder, and an encoder that ends at layer 50."""
    file = write_comfyui(folder, root)
    weights = load_file(file)
    # Give the time only 8 features, so that pruning to those loses nothing.
    for name in ("time_embedder.proj_out.weight", "time_embedder.proj_out.bias"):
        weights[name][8:] = 0
    save_file(weights, whole := file.with_stem("whole"))
    model = load(describe(whole), "transformer", torch.device("cpu"), torch.float32)
    embedded = model.time_embedder(model.time_proj(torch.linspace(0, 1, 1025)))
    pruned = {
        name: each[:, :8] if name.endswith("adaln_proj.linear.weight") else each
        for name, each in weights.items()
        if not name.startswith("time_embedder")
    }
    pruned["adaln_t_table"] = torch.nn.functional.silu(embedded)[:, :8]
    save_file({name: each.contiguous() for name, each in pruned.items()}, file.with_stem("pruned"))

    (encoder,) = (root / "models/text_encoders").iterdir()
    weights = {
        name.replace("model.language_", "").replace("model.visual", "visual"): each.clone()
        for name, each in load_file(encoder).items()
        if "language_model.norm" not in name
    }
    save_file(weights, encoder)
    return whole, file.with_stem("pruned")


@pytest.mark.parametrize("family", ["minimax-h3", "minimax-h3/pruned"])
def test_the_forward_can_be_captured(rig, tiny_model, tmp_path, family):
    files = pruned_files(tiny_model("minimax-h3"), tmp_path)
    subject = rig("minimax-h3", f"model.source={files['/' in family]}")
    assert subject.model.spec.full_name == family
    checks.check_capturable(subject)


def test_the_lean_paths_agree_with_the_plain_one(rig, monkeypatch):
    checks.check_lean_paths(rig, "minimax-h3", monkeypatch)


@pytest.mark.usefixtures("short_validation")
def test_a_pruned_file_predicts_as_the_whole_one_and_trains(rig, tiny_model, tmp_path):
    whole, pruned = (
        rig("minimax-h3", f"model.source={file}", "train.steps=1", name=file.stem, **plan)
        for file, plan in zip(
            pruned_files(tiny_model("minimax-h3"), tmp_path),
            ({}, {"weights": "full", "stream": 1, "stream_text": True}),
            strict=True,
        )
    )
    batch = checks.batch_of(pruned, checks.SHORT, checks.LONG)
    batch["timestep"] = torch.tensor([1000.0, 333.3])
    assert_near(
        batch["text"], checks.batch_of(rig("minimax-h3"), checks.SHORT, checks.LONG)["text"]
    )
    assert_near(pruned.denoiser.predict(batch), whole.denoiser.predict(batch), 1e-5)
    assert unused_weight_notices(pruned.model) == []
    assert any("held at silence" in str(each) for each in pruned.train().events("notice"))


def test_the_sound_is_normal_noise_at_its_own_level(rig):
    rig, sounds = rig("minimax-h3"), []
    rig.denoiser.module.register_forward_pre_hook(
        lambda _, args, named: sounds.append(named["sound"]), with_kwargs=True
    )
    batch = checks.batch_of(rig, checks.SHORT, checks.LONG)
    # A draw of a half, shifted by 12 for the video, is 3 / 4 for the sound.
    rig.denoiser.predict(batch | {"timestep": torch.tensor([1000, 12000 / 13])})
    noise = sounds[0].flatten(1) / torch.tensor([[1], [0.75]])
    assert noise.mean(1).abs().max() < 0.08
    torch.testing.assert_close(noise.std(1), torch.ones(2), rtol=0, atol=0.05)
    assert noise.corrcoef()[0, 1].abs() < 0.08


def test_a_picture_and_the_shortest_clip_are_encoded_and_decoded(rig):
    rig = rig("minimax-h3")
    vae = load(rig.model, "vae", rig.device, rig.dtype)
    for frames in (1, 5):
        pixels = torch.zeros(1, 3, frames, 32, 64)
        latents = rig.family.encode_media(vae, pixels)
        assert latents.shape[1:] == rig.family.latent_shape(64, 32, frames)
        assert rig.family.decode_media(vae, latents).shape == pixels.shape


def test_a_dialogue_mark_and_an_empty_caption_are_one_token_each(rig):
    texts = rig("minimax-h3").texts("<d>", "")
    assert len(texts.get("<d>")["text"]) == len(texts.get("")["text"]) == 1


@pytest.mark.parametrize(
    ("name", "what"),
    [
        ("minimax_h3_fl2va_pruned_bf16", None),
        ("minimax_h3_ref2va_pruned_bf16", "Ref2VA"),
        ("FL2VA/transformer/model-00001-of-00001", "original layout"),
    ],
)
def test_its_relatives_are_named(tmp_path, name, what):
    shapes = {
        "video_patch_proj.weight": [5376, 96],
        "audio_patch_proj.weight": [1],
        "token_refiner.blocks.0.attn.qkv_proj.weight": [1],
        "condition_proj.weight": [1, 5120],
        "final_layer.adaln_proj.linear.weight": [1, 8],
    }
    found = derivative_of(describe(write_hollow(tmp_path / f"{name}.safetensors", shapes)))
    assert what in found.what if what else found is None


def test_the_layers_after_the_fiftieth_of_a_folders_encoder_are_not_loaded(tmp_path):
    folder = write_random_model(family_spec("minimax-h3"), "tiny", tmp_path / "model")
    file = folder.path / "text_encoder/config.json"
    file.write_text(file.read_text().replace('layers": 50', 'layers": 64'))
    assert 'layers": 64' in file.read_text()
    assert len(meta_model(folder, "text_encoder").language_model.layers) == 50
