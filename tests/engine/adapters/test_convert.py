"""Converting a LoRA of every layer of a model, with diffusers' loader as the judge."""

import diffusers
import numpy as np
import pytest
import torch
from peft import LoHaConfig, LoKrConfig, LoraConfig, get_peft_model
from safetensors.numpy import load_file, save_file
from torch import nn

from impasto.adapters.convert import convert_adapter
from impasto.adapters.layer_names import plain_name
from impasto.adapters.merge import weight_change
from impasto.adapters.reading import read_adapter
from impasto.engine.loading.loader import empty_model, load
from impasto.models.key_map import KeyMap
from impasto.models.layouts import layouts
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_spec
from impasto.models.tensors import swap_halves

pytestmark = pytest.mark.heavy

LOADERS = {
    "sd15": "StableDiffusion",
    "sdxl": "StableDiffusionXL",
    "sd35": "SD3",
    "flux1": "Flux",
    "chroma": "Flux",
    "flux2-klein": "Flux2",
    "flux3-klein": "Flux3",
    "z-image": "ZImage",
    "qwen-image": "QwenImage",
    "qwen-image21": "QwenImage",
    "krea2": "Krea2",
    "anima": "Anima",
    "wan": "Wan",
    "ltx2": "LTX2",
    "minimax-h3": "MiniMaxH3",
}
T5 = "encoder_block_0_layer_1_DenseReluDense_wi_0"
TEXT_LAYERS = {"flux1": f"lora_te2_{T5}", "sd35": f"lora_te3_{T5}", "chroma": f"lora_te1_{T5}"}
TEXT_LAYERS |= dict.fromkeys(
    ("flux2-klein", "flux3-klein", "z-image", "qwen-image", "krea2", "anima"),
    "lora_te_layers_0_mlp_up_proj",
)


def layers_of(module):
    kinds = nn.Linear | nn.Conv2d
    return {name: each for name, each in module.named_modules() if isinstance(each, kinds)}


def random_model(family, folder, size):
    spec = family_spec(family)
    model, name = write_random_model(spec, size, folder / size), spec.components.denoiser
    return model, name, KeyMap(layouts()[family], model.config(name))


def write_lora(path, layers, keys, form):
    """Returns each layer's change in diffusers. Query, key and value are fused as published."""
    random, fused, changes = np.random.default_rng(0), {}, {}
    for name, layer in layers.items():
        theirs, place = keys.theirs(f"{name}.weight") if form != "diffusers" else (name, 0)
        outputs, *inputs = layer.weight.shape
        # At full size only the names count.
        outputs, inputs = (outputs, inputs) if not layer.weight.is_meta else (4, [4])
        down, ups = fused.setdefault(theirs, (random.normal(size=(2, *inputs)), {}))
        up = random.normal(size=(outputs, 2, *[1] * (len(inputs) - 1)))
        changes[name] = up.reshape(outputs, 2) @ down.reshape(2, -1)
        ups[place] = swap_halves(up) if theirs != name and keys.is_swapped(f"{name}.") else up
    tensors = {}
    for theirs, (down, ups) in fused.items():
        name = theirs.removesuffix(".weight")
        name = (
            f"diffusion_model.{name}" if form == "dots" else "lora_unet_" + name.replace(".", "_")
        )
        tensors[f"{name}.lora_down.weight"] = down.astype("f4")
        tensors[f"{name}.lora_up.weight"] = np.concatenate(
            [ups[n] for n in sorted(ups)], dtype="f4"
        )
    save_file(tensors, path)
    return changes


@pytest.mark.parametrize("family", LOADERS)
def test_every_layer_of_the_published_model_is_kept_in_every_form(family, tmp_path):
    model, name, keys = random_model(family, tmp_path, "full")
    layers, names = layers_of(empty_model(model, name)), []
    for form in ("kohya", "dots", "diffusers"):
        write_lora(tmp_path / "theirs.safetensors", layers, keys, form)
        to = tmp_path / f"{form}.safetensors"
        result = convert_adapter(tmp_path / "theirs.safetensors", to, None, overwrite=False)
        assert (result.families, result.left_out, result.layers) == ([family], [], len(layers))
        names.append(set(load_file(to)))
    assert names[0] == names[1] == names[2]


@pytest.mark.parametrize("family", LOADERS)
def test_diffusers_applies_every_layer_as_it_was_trained(family, tmp_path):
    model, name, keys = random_model(family, tmp_path, "tiny")
    module = load(model, name, torch.device("cpu"), torch.float32)
    layers = layers_of(module)
    if family == "sdxl":
        # The tiny UNet has fewer blocks in a level than the publisher's numbers assume.
        layers = {n: each for n, each in layers.items() if not n.startswith(("up_", "down_"))}
    path, to = tmp_path / "theirs.safetensors", tmp_path / "ours.safetensors"
    changes = write_lora(path, layers, keys, "diffusers" if family == "sd15" else "kohya")
    if text := TEXT_LAYERS.get(family):
        factors = {f"{text}.lora_{side}.weight": np.ones((2, 2), "f4") for side in ("up", "down")}
        save_file(load_file(path) | factors, path)
    result = convert_adapter(path, to, family, overwrite=False)
    assert (result.left_out, len(result.comfyui_only)) == ([], bool(text))

    loader = getattr(diffusers.loaders, f"{LOADERS[family]}LoraLoaderMixin")
    found = loader.lora_state_dict(to, **({"unet_config": module.config} if name == "unet" else {}))
    tensors, alphas = found if isinstance(found, tuple) else (found, None)
    module.load_lora_adapter(tensors, prefix=name, network_alphas=alphas, adapter_name="a")
    for layer, change in changes.items():
        applied = module.get_submodule(layer).get_delta_weight("a").detach().flatten(1)
        np.testing.assert_allclose(applied, change, atol=0.02, err_msg=layer)


PATTERNS = {"rank_pattern": {"b": 3}, "alpha_pattern": {r"^1\.a": 5, "b": 7}, "r": 2}


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(lora_alpha=16, **PATTERNS),
        LoraConfig(lora_alpha=16, use_rslora=True, **PATTERNS),
        LoHaConfig(alpha=16, **PATTERNS),
        LoKrConfig(alpha=16, **PATTERNS),
        LoKrConfig(alpha=16, r=8),
    ],
)
def test_a_folder_that_peft_saved_is_read_at_its_strength(config, tmp_path):
    blocks = (nn.ModuleDict({name: nn.Linear(64, 64) for name in "ab"}) for _ in range(2))
    config.target_modules = {"a", "b"}
    model = get_peft_model(nn.Sequential(*blocks), config)
    for weight in model.parameters():
        nn.init.normal_(weight)
    model.save_pretrained(tmp_path)
    layers = read_adapter(tmp_path / "adapter_model.safetensors").layers
    for name in ("0.a", "0.b", "1.a", "1.b"):
        expected = model.base_model.model.get_submodule(name).get_delta_weight("default").detach()
        np.testing.assert_allclose(weight_change(layers[plain_name(name)]), expected, atol=1e-3)
