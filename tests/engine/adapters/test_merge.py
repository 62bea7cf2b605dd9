"""A merged model, against what ComfyUI makes of the model with the adapter."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from safetensors.torch import load_file

from impasto.adapters.merge import merge_adapter
from impasto_system.errors import Refused
from tests.support.comfy import patched
from tests.support.model_files import go_offline, write_comfyui

pytestmark = pytest.mark.heavy

LORA = {"lora_up.weight": (32, 2), "lora_down.weight": (2, 32), "alpha": ()}
KINDS = {
    "lora": LORA,
    "dora": LORA | {"dora_scale": (1, 32)},
    "loha": {
        f"hada_w{n}_{side}": (32, 2) if side == "a" else (2, 32) for n in "12" for side in "ab"
    },
    "lokr": {"lokr_w1": (4, 2), "lokr_w2": (8, 16)},
}
QUERY = "input_blocks.4.1.transformer_blocks.0.attn1.to_q"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    go_offline(monkeypatch, tmp_path / "hub")


def write_adapter(path, layers):
    random = np.random.default_rng(0)
    tensors = {
        f"{layer}.{name}": np.asarray(random.uniform(0.1, 1, shape), np.float32)
        for layer, factors in layers.items()
        for name, shape in factors.items()
    }
    save_file(tensors, path)
    return tensors


def assert_merged(merged, model, adapter, layers, strength):
    before, after = load_file(model), load_file(merged)
    for layer, name in layers.items():
        weight = before[name].numpy()
        change = patched(weight, adapter, layer) - weight
        before[name] = torch.tensor(weight + strength * change, dtype=torch.float32)
    torch.testing.assert_close(after, before)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_merges_into_a_folders_unet_and_text_encoder(kind, tiny_model, tmp_path):
    text = "text_model.encoder.layers.1.mlp.fc1"
    layers = {
        f"lora_unet_{QUERY}".replace(".", "_"): f"model.diffusion_model.{QUERY}.weight",
        f"lora_te1_{text}".replace(".", "_"): f"conditioner.embedders.0.transformer.{text}.weight",
        f"lora_te2_{text}".replace(".", "_"): (
            "conditioner.embedders.1.model.transformer.resblocks.1.mlp.c_fc.weight"
        ),
    }
    adapter = write_adapter(tmp_path / "a", dict.fromkeys(layers, KINDS[kind]))
    result = merge_adapter(tmp_path / "a", str(tiny_model("sdxl")), tmp_path / "merged", 0.5, False)
    assert (result.layers, result.left_out) == (3, [])
    model = write_comfyui(tiny_model("sdxl"), tmp_path)
    assert_merged(tmp_path / "merged", model, adapter, layers, 0.5)


def test_the_command_merges_a_fused_layer_into_a_file(impasto, tiny_model, tmp_path):
    model, file = write_comfyui(tiny_model("flux1"), tmp_path), tmp_path / "a.safetensors"
    fused, text = (
        "lora_unet_single_blocks_1_linear1",
        "lora_te1_text_model_encoder_layers_0_mlp_fc1",
    )
    adapter = write_adapter(file, {fused: LORA | {"lora_up.weight": (7 * 32, 2)}, text: LORA})
    result = json.loads(impasto("convert", file, "--merge", model, "--json").stdout)
    assert result["left_out"] == ["te1.encoder.layers.0.mlp.fc1"]
    assert_merged(result["model"], model, adapter, {fused: "single_blocks.1.linear1.weight"}, 1)

    with pytest.raises(Refused, match="one of the files to merge"):
        merge_adapter(file, str(model), model, 1, overwrite=True)
    with pytest.raises(Refused, match="and not for Stable Diffusion XL"):
        merge_adapter(file, str(tiny_model("sdxl")), tmp_path / "other", 1, False)
    write_adapter(file, {"lora_unet_single_blocks_1_linear2": LORA})
    with pytest.raises(Refused, match="does not fit"):
        merge_adapter(file, str(model), tmp_path / "other", 1, False)


def test_one_expert_is_merged_without_the_other(tiny_model, tmp_path):
    high = write_comfyui(tiny_model("wan/t2v-a14b"), tmp_path)
    low = high.with_name(high.name.replace("high", "low"))
    high.unlink()
    layer, file = "lora_unet_blocks_0_self_attn_q", tmp_path / "a.safetensors"
    adapter = write_adapter(file, {layer: LORA})
    assert merge_adapter(file, str(low), tmp_path / "merged", 1, False).family == "wan/t2v-a14b"
    assert_merged(tmp_path / "merged", low, adapter, {layer: "blocks.0.self_attn.q.weight"}, 1)
