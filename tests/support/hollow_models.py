"""Model files that are only a header, at the published sizes."""

import json

import pytest

from impasto.models.lookup import describe_model
from impasto.settings.schema import ModelSettings
from tests.support.hub import hub  # noqa: F401
from tests.support.model_files import go_offline, write_hollow


def wan(width, channels, **more):
    return {"head.modulation": [1, 2, width], "patch_embedding.weight": [width, channels]} | more


def flux(marker, text=4096, width=3072, channels=64):
    return {
        marker: [1],
        "guidance_in.in_layer.weight": [1],
        "double_blocks.0.img_attn.qkv.weight": [1],
        "final_layer.linear.weight": [1],
        "img_in.weight": [width, channels],
        "txt_in.weight": [1, text],
    }


def unet(channels, text):
    return {
        "input_blocks.0.0.weight": [320, channels],
        "output_blocks.0.0.in_layers.0.weight": [1],
        "middle_block.1.transformer_blocks.0.attn2.to_k.weight": [1, text],
    }


FLUX1, FLUX2 = "vector_in.in_layer.weight", "double_stream_modulation_img.lin.weight"


QWEN = {
    "txt_norm.weight": [3584],
    "img_in.weight": [3072, 64],
    "transformer_blocks.0.img_mod.1.weight": [1],
    "proj_out.weight": [1],
}


Z_IMAGE = {
    "cap_embedder.1.weight": [3840, 2560],
    "cap_pad_token": [1],
    "noise_refiner.0.feed_forward.w1.weight": [1],
}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    go_offline(monkeypatch, tmp_path / "hub")


@pytest.fixture
def hollow(tmp_path):
    return lambda name, *content: write_hollow(tmp_path / f"{name}.safetensors", *content)


def describe(path, **settings):
    return describe_model(str(path), ModelSettings(**json.loads(json.dumps(settings, default=str))))
