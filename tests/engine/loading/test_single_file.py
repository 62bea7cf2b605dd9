"""All-in-one checkpoints, written here with the original names."""

import pytest
import torch
from diffusers.loaders.single_file_utils import (
    convert_ldm_unet_checkpoint,
    convert_ldm_vae_checkpoint,
)
from safetensors.torch import load_file, save_file

from impasto.engine.loading.loader import empty_model, load
from impasto.engine.loading.weights import match_weights
from impasto.models.random_model import write_random_model
from impasto.models.single_file.writing import lazy_tensors, write_model_file
from impasto.models.specs import family_spec
from impasto_system.errors import Refused
from tests.support.hollow_models import describe
from tests.support.model_files import go_offline, write_hollow
from tests.support.published_names import original_vae, renamed
from tests.support.rig import assert_same

pytestmark = pytest.mark.heavy

RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
UNET = {
    r"^time_embedding.linear_(\d)": lambda m: f"time_embed.{2 * int(m[1]) - 2}",
    r"^add_embedding.linear_(\d)": lambda m: f"label_emb.0.{2 * int(m[1]) - 2}",
    r"^conv_in": "input_blocks.0.0",
    r"^conv_norm_out": "out.0",
    r"^conv_out": "out.2",
    r"(resnets.\d).(\w+)": lambda m: f"{m[1]}.{RESNET[m[2]]}",
    r"mid_block.resnets.(\d)": lambda m: f"middle_block.{2 * int(m[1])}",
    r"mid_block.attentions.0": "middle_block.1",
}
OPEN_CLIP = {
    "embeddings.position_embedding.weight": "positional_embedding",
    "embeddings.token": "token",
    "final_layer_norm": "ln_final",
    "encoder.layers": "transformer.resblocks",
    "layer_norm": "ln_",
    "self_attn": "attn",
    "fc1": "c_fc",
    "fc2": "c_proj",
}


def original_unet(weights, config):
    slots = config["layers_per_block"] + 1

    def slot(m):
        block, is_down = int(m[2]), m[1] == "down"
        if m[3] == "downsamplers":
            return f"input_blocks.{slots * (block + 1)}.0.op"
        if m[3] == "upsamplers":
            place = 2 if "Attn" in config["up_block_types"][block] else 1
            return f"output_blocks.{slots * (block + 1) - 1}.{place}.conv"
        side, place = "input" if is_down else "output", int(m[3] == "attentions")
        return f"{side}_blocks.{slots * block + int(m[4]) + is_down}.{place}"

    return renamed(weights, UNET | {r"^(down|up)_blocks\.(\d)\.(\w+)\.(\d)(\.conv\b)?": slot})


def original_open_clip(weights):
    weights = renamed(weights, OPEN_CLIP)
    weights["text_projection"] = weights.pop("text_projection.weight").T
    for name in [name for name in weights if "q_proj." in name]:
        parts = [weights.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        weights[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    return weights


def original_names(model, modules):
    tensors = {}
    for component, prefix in model.spec.single_file.items():
        weights = renamed(modules(component).state_dict(), {"^text_model.": ""})
        if component == "unet":
            weights = original_unet(weights, model.config("unet"))
        elif component == "vae":
            weights = original_vae(weights)
        elif component == "text_encoder_2":
            weights = original_open_clip(weights)
        else:
            weights = renamed(weights, {"^": "text_model."})
        tensors |= {prefix + name: t.contiguous() for name, t in weights.items()}
    return tensors


@pytest.fixture
def checkpoint(tiny_model, tmp_path, monkeypatch):
    go_offline(monkeypatch, tmp_path / "hub")

    def write(family, change=lambda tensors: tensors):
        model = describe(tiny_model(family))
        cpu = torch.device("cpu")
        tensors = original_names(model, lambda name: load(model, name, cpu, torch.float32))
        save_file(change(tensors), tmp_path / "my model.safetensors")
        return tmp_path / "my model.safetensors"

    return write


@pytest.mark.parametrize("family", ["sd15", "sdxl"])
def test_a_checkpoint_trains_to_the_same_weights_as_its_folder(rig, checkpoint, family):
    from_file = rig(family, "train.steps=2", model=checkpoint(family), stream=0.5).train()
    from_folder = rig(family, "train.steps=2", name="folder", stream=0.5).train()
    assert from_file.model.spec.name == family
    assert_same(from_file.weights(), from_folder.weights())


@pytest.mark.parametrize("family", ["sd15", "sdxl"])
def test_every_layer_of_the_published_architecture_is_found(family, tmp_path):
    model = write_random_model(family_spec(family), "full", tmp_path / "standin")
    tensors = original_names(model, lambda name: empty_model(model, name))
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    opened = describe(write_hollow(tmp_path / "model.safetensors", shapes))
    found = 0
    for name in model.spec.single_file:
        empty = empty_model(opened, name)
        matched = match_weights(opened, name, empty, opened.tensors(name))
        found += sum(empty.get_parameter(each).numel() for each in matched)
    assert found == sum(tensor.numel() for tensor in tensors.values())


@pytest.mark.parametrize("family", ["sd15", "sdxl"])
def test_we_write_the_original_names_and_diffusers_reads_them(checkpoint, family, tiny_model):
    expected, model = checkpoint(family), describe(tiny_model(family))
    components = {name: lazy_tensors(model.tensors(name)) for name in model.spec.single_file}
    write_model_file(expected.with_stem("ours"), model, components)
    written = load_file(expected.with_stem("ours"))
    assert_same(written, load_file(expected))
    for name, convert in (
        ("unet", convert_ldm_unet_checkpoint),
        ("vae", convert_ldm_vae_checkpoint),
    ):
        module = load(model, name, torch.device("cpu"), torch.float32)
        assert_same(convert(dict(written), module.config), module.state_dict())


def test_the_marks_of_v_prediction_are_read(rig, checkpoint):
    marks = {"v_pred": torch.zeros(1), "ztsnr": torch.zeros(1)}
    settings = rig("sdxl", model=checkpoint("sdxl", lambda tensors: tensors | marks)).settings
    assert (settings.model.prediction, settings.model.zero_terminal_snr) == ("v", True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda _: {"lora_unet_x.lora_up.weight": torch.zeros(1)}, "is a LoRA"),
        (lambda _: {"double_blocks.0.weight": torch.zeros(1)}, "not an ordinary"),
        (lambda t: {n: v for n, v in t.items() if "first_stage" not in n}, "has no VAE"),
        (lambda t: t | {"edm_mean": torch.zeros(1)}, "EDM"),
        (lambda t: {n: v for n, v in t.items() if ".out.2." not in n}, "lacks unet.conv_out"),
    ],
)
def test_other_files_are_named_as_what_they_are(rig, checkpoint, change, words):
    with pytest.raises(Refused, match=words):
        rig("sd15", model=checkpoint("sd15", change)).train()


def test_a_cut_off_file_is_refused(checkpoint):
    path = checkpoint("sd15")
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(Refused, match="cut off"):
        describe(path)
