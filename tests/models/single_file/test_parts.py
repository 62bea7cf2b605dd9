"""Among files with the same header, the one that ComfyUI's workflow templates name is taken."""

import pytest

from tests.support.hollow_models import describe
from tests.support.model_files import go_offline, write_comfyui


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    go_offline(monkeypatch, tmp_path / "hub")


@pytest.mark.parametrize(
    ("family", "component", "usual", "alike"),
    [
        ("flux1", "text_encoder_2", "t5xxl_fp16", "flan-t5-xxl"),
        ("chroma", "text_encoder", "t5xxl_fp8_e4m3fn_scaled", "flan-t5-xxl"),
        ("sd35", "text_encoder_3", "t5xxl_fp16", "flan-t5-xxl"),
        ("qwen-image", "text_encoder", "qwen_2.5_vl_7b_fp8_scaled", "qwen_2.5_vl_7b_captioner"),
        ("krea2", "text_encoder", "qwen3vl_4b_bf16", "qwen3vl_4b_thinking"),
        ("wan/i2v-14b", "text_encoder", "umt5_xxl_fp8_e4m3fn_scaled", "tuned_umt5_xxl"),
        ("wan/i2v-14b", "image_encoder", "clip_vision_h", "a_tuned_vit_h"),
        ("wan/i2v-14b", "vae", "wan_2.1_vae", "wan_alpha_2.1_vae_alpha_channel"),
        ("qwen-image", "vae", "qwen_image_vae", "qwen_image_layered_vae"),
        ("krea2", "vae", "qwen_image_vae", "qwen_image_layered_vae"),
        ("krea2", "vae", "qwen_image_vae", "krea2RealVae_v10"),
        ("wan", "vae", "Wan2_1_VAE_bf16", "wan_tuned_vae"),
        ("z-image", "vae", "ae", "UltraFlux_vae"),
        ("flux2-klein", "vae", "flux2-vae", "a_tuned_vae"),
        ("anima", "vae", "qwen_image_vae", "qwen_image_layered_vae"),
    ],
)
def test_it_goes_before_a_larger_look_alike(family, component, usual, alike, tiny_model, tmp_path):
    model = str(write_comfyui(tiny_model(family), tmp_path))
    part = describe(model).parts[component].place
    part = part.rename(part.with_stem(usual))
    part.with_stem(alike).write_bytes(with_a_longer_header(part.read_bytes()))
    assert describe(model).parts[component].place == part


def with_a_longer_header(content):
    end = 8 + int.from_bytes(content[:8], "little")
    return end.to_bytes(8, "little") + content[8:end] + b" " * 8 + content[end:]
