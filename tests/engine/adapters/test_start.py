"""Starting from adapter files and converting them, with diffusers' converters as the reference."""

import re

import numpy as np
import pytest
import torch
from diffusers.loaders import lora_conversion_utils as stock
from safetensors.numpy import load_file
from safetensors.torch import save_file

from impasto.adapters.convert import convert_adapter
from impasto.adapters.layer_names import layer_names, plain_name
from impasto.adapters.shapes import ADAPTER_METHODS
from impasto.engine.adapters.adapter import Part, build_adapter
from impasto.engine.adapters.start import check_start, start_from
from impasto.engine.families import family_for
from impasto.engine.families.flux1 import Flux1
from impasto.engine.loading.loader import empty_model, load
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_spec, family_specs
from impasto.planning.adapter_start import start_settings
from impasto.runs.checkpoints import CheckpointMetadata, write_checkpoint
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.outputs.export import export_checkpoint
from impasto.settings.overrides import BadSetting, build_settings, parse_assignments
from tests.support.comfy import patched
from tests.support.rig import assert_near

pytestmark = pytest.mark.heavy

CPU = torch.device("cpu")


class Subject:
    """A tiny denoiser, and the settings that a front end would resolve for it."""

    def __init__(self, name, folder, *assignments, size="tiny"):
        self.folder, self.spec = folder, family_spec(name)
        self.model = write_random_model(self.spec, size, folder / "model")
        layer = parse_assignments(["save.dtype=fp32", *assignments])
        self.settings = build_settings(layer, start_settings(build_settings(layer), self.spec))
        self.family = family_for(self.model, self.settings)
        self.meta_model = empty_model(self.model, self.spec.components.denoiser)

    def adapt(self, others=None):
        self.module = load(self.model, self.spec.components.denoiser, CPU, torch.float32)
        targets = self.family.adapter_targets(self.module)
        self.adapter = build_adapter(self.module, targets, self.settings, others or {})
        return self

    def start(self, others=None):
        check_start(self.meta_model, self.family, self.settings.adapter.start)
        start_from(self.adapt(others).adapter, self.family, self.settings.adapter.start, "")
        return self

    def export(self):
        adapter, chosen = self.adapter, self.settings.adapter
        adapter.master.add_(0.05 * torch.randn(len(adapter.master)))
        metadata = CheckpointMetadata(
            step=1,
            family=self.spec.name,
            rank=chosen.rank,
            alpha=chosen.alpha,
            prediction="flow",
            export_names={layer: self.family.export_name(layer) for layer in adapter.layers},
            triggers=(),
            pictures=1,
            data_fingerprint="",
            method=self.settings.train.method,
        )
        run, path = RunFolder(self.folder), self.folder / "out.safetensors"
        write_checkpoint(run, metadata, adapter.weights(), {"step": np.ones(1)})
        export_checkpoint(find_checkpoint(run), self.settings, path)
        return path

    def change(self, path):
        """What the adapter adds to the layer's output, for each input alone."""
        layer = self.module.get_submodule(path)
        x = torch.eye(layer.base.weight.shape[1])
        x = x[..., None, None].expand(-1, -1, 3, 3) if layer.base.weight.ndim == 4 else x
        return (layer(x) - layer.base(x)).detach()


OWN = [(name, "lora") for name in family_specs()]
OWN += [(name, method) for name in ("ddpm", "sdxl") for method in ADAPTER_METHODS[1:]]


@pytest.mark.parametrize(("name", "method"), OWN)
def test_starting_from_our_own_file_gives_its_change_at_any_alpha(name, method, tmp_path):
    choices = f"train.method={method}", "adapter.rank=3", "adapter.alpha=2"
    first = Subject(name, tmp_path / "a", *choices, *["adapter.factor=4"] * (method == "lokr"))
    path = first.adapt().export()
    implied = Subject(name, tmp_path / "b", f"adapter.start={path}").settings
    assert (implied.train.method, implied.adapter.rank, implied.adapter.alpha) == (method, 3, 2)
    second = Subject(name, tmp_path / "c", f"adapter.start={path}", "adapter.alpha=7").start()
    for layer in first.adapter.layers:
        assert_near(second.change(layer), first.change(layer), 1e-3)


@pytest.mark.parametrize("name", family_specs())
def test_the_engine_and_the_converter_name_each_layer_alike(name, tmp_path):
    subject = Subject(name, tmp_path, size="full")
    for layer in subject.family.adapter_targets(subject.meta_model):
        exported = subject.family.export_name(layer)
        assert layer_names(name).in_export(layer) == exported
        in_kohyas_form = "lora_unet_" + exported.partition(".")[2].replace(".", "_")
        for stored in (exported, in_kohyas_form):
            assert layer_names(name).in_diffusers(plain_name(stored)) == [layer]


def test_a_module_may_choose_and_name_its_layers_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(Flux1, "adapted_layers", r".*\.to_q")
    monkeypatch.setattr(Flux1, "export_name", lambda _, layer: f"own.{layer}")
    first = Subject("flux1", tmp_path / "a", "adapter.rank=3", "adapter.alpha=2").adapt()
    path = first.export()
    assert all(re.match(r"own\..*\.to_q\.", key) for key in load_file(path))
    second = Subject("flux1", tmp_path / "b", f"adapter.start={path}").start()
    for layer in first.adapter.layers:
        assert_near(second.change(layer), first.change(layer), 1e-3)


def write_lora(path, shapes, kohya=True):
    """In bf16, with ranks and alphas that differ between layers."""
    tensors = {}
    for index, (name, (outputs, inputs)) in enumerate(shapes.items()):
        rank, (down, up) = 2 + index % 2, ("down", "up") if kohya else "AB"
        tensors[f"{name}.lora_{down}.weight"] = torch.randn(rank, inputs).bfloat16()
        tensors[f"{name}.lora_{up}.weight"] = torch.randn(outputs, rank).bfloat16()
        if kohya:
            tensors[f"{name}.alpha"] = torch.tensor(1.0 + index % 3).bfloat16()
    save_file(tensors, path)
    return {key: tensor.float() for key, tensor in tensors.items()}


def kohya(*names):
    return ["lora_unet_" + name.replace(".", "_") for name in names]


DOUBLE = [
    f"double_blocks.0.{side}_{layer}"
    for side in ("img", "txt")
    for layer in ("attn.qkv", "attn.proj", "mlp.0", "mlp.2")
]
FLUX = [*DOUBLE, "single_blocks.0.linear1", "single_blocks.0.linear2"]
WAN = [f"blocks.0.{kind}_attn.{layer}" for kind in ("self", "cross") for layer in "qkvo"]
KREA = ["attn.wq", "attn.wk", "attn.wv", "attn.wo", "attn.gate", "mlp.gate", "mlp.up", "mlp.down"]
FOREIGN = {
    "flux1": (kohya(*FLUX), stock._convert_kohya_flux_lora_to_diffusers),
    "flux2-klein": (
        [f"diffusion_model.{name}" for name in FLUX],
        stock._convert_non_diffusers_flux2_lora_to_diffusers,
    ),
    "wan": (
        kohya(*WAN, "blocks.0.ffn.0", "blocks.0.ffn.2"),
        stock._convert_musubi_wan_lora_to_diffusers,
    ),
    "krea2": (
        [f"diffusion_model.blocks.0.{name}" for name in KREA],
        stock._convert_non_diffusers_krea2_lora_to_diffusers,
    ),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_converting_agrees_with_diffusers(name, tmp_path):
    (names, convert), path = FOREIGN[name], tmp_path / "theirs.safetensors"
    # diffusers cuts FLUX.1's fused layers at the published width.
    shapes = {n: (7 * 3072, 3072) if n.endswith("linear1") else (12, 4) for n in names}
    expected = convert(write_lora(path, shapes, kohya=names[0].startswith("lora_unet")))
    result = convert_adapter(path, tmp_path / "ours.safetensors", name, overwrite=False)
    ours = load_file(tmp_path / "ours.safetensors")
    assert (2 * result.layers, len(ours), result.left_out) == (len(expected), len(expected), [])
    for layer in {key.partition(".lora_")[0] for key in expected}:
        up, down = (expected[f"{layer}.lora_{side}.weight"][:, :64] for side in "BA")
        exported = layer_names(name).in_export(layer.removeprefix("transformer."))
        our_up, our_down = (ours[f"{exported}.lora_{side}.weight"][:, :64] for side in "BA")
        assert_near(torch.tensor(our_up).float() @ torch.tensor(our_down).float(), up @ down, 2e-3)


def test_fused_layers_of_mixed_ranks_start_with_the_files_change(tmp_path):
    width = Subject("flux1", tmp_path / "a").meta_model.inner_dim
    names = kohya("double_blocks.0.img_attn.qkv", "single_blocks.0.linear1")
    modulation, untrained = kohya("double_blocks.0.img_mod.lin", "time_in.out_layer")
    sizes = (3 * width, width), (7 * width, width), (6 * width, width), (width, width)
    path = tmp_path / "theirs.safetensors"
    tensors = write_lora(path, dict(zip([*names, modulation, untrained], sizes, strict=True)))

    with pytest.raises(BadSetting, match=r"does not train: time_text_embed") as refusal:
        Subject("flux1", tmp_path / "b", f"adapter.start={path}").start()
    advice = "adapter.exclude=" + re.search("'(.*)'", refusal.value.remedy)[1]
    subject = Subject("flux1", tmp_path / "c", f"adapter.start={path}", advice).start()

    attention = ["attn.to_q", "attn.to_k", "attn.to_v"]
    parts = {"transformer_blocks": attention, "single_transformer_blocks": [*attention, "proj_mlp"]}
    for name, (stack, layers) in zip(names, parts.items(), strict=True):
        ours = torch.cat([subject.change(f"{stack}.0.{layer}") for layer in layers], 1).T
        assert_near(ours, torch.tensor(patched(np.zeros(ours.shape), tensors, name)))
    ours = subject.change("transformer_blocks.0.norm1.linear").T
    assert_near(ours, torch.tensor(patched(np.zeros(ours.shape), tensors, modulation)))
    assert not subject.change("transformer_blocks.0.ff.net.2").any()


def test_text_encoders_start_from_the_file_too_or_it_is_refused(tmp_path):
    path, stored = (
        tmp_path / "t.safetensors",
        "lora_te_text_model_encoder_layers_0_self_attn_q_proj",
    )
    plain = Subject("sd15", tmp_path / "a")
    layer = "mid_block.attentions.0.transformer_blocks.0.attn1.to_q"
    shapes = {stored: (32, 32), kohya(layer)[0]: plain.meta_model.get_submodule(layer).weight.shape}
    tensors = write_lora(path, shapes)
    with pytest.raises(BadSetting, match=r"train\.text_learning_rate"):
        Subject("sd15", tmp_path / "b", f"adapter.start={path}").start()

    encoder = load(plain.model, "text_encoder", CPU, torch.float32)
    (query,) = (n for n, _ in encoder.named_modules() if n.endswith("layers.0.self_attn.q_proj"))
    subject = Subject("sd15", tmp_path / "c", f"adapter.start={path}", "train.text_learning_rate=1")
    subject.start({"te": Part(encoder, [query])}).module = encoder
    assert_near(subject.change(query).T, torch.tensor(patched(np.zeros((32, 32)), tensors, stored)))


def test_a_file_for_a_model_of_another_size_is_refused_from_the_meta_model(tmp_path):
    path = tmp_path / "theirs.safetensors"
    write_lora(path, {"transformer.transformer_blocks.0.attn.to_q": (5, 5)})
    subject = Subject("flux1", tmp_path, f"adapter.start={path}")
    with pytest.raises(BadSetting, match=r"attn\.to_q has another size"):
        check_start(subject.meta_model, subject.family, path)


def test_a_run_goes_on_from_the_loss_at_which_the_file_left_off(rig):
    first = rig("flux1", "train.method=dora", "train.steps=2", "save.dtype=fp32").train()
    start = f"adapter.start={first.run.adapter('tiny')}"
    second = rig("flux1", start, "adapter.alpha=1", "train.steps=1", name="second").train()
    before, after = (event.loss for event in first.events("validation"))
    assert abs(second.events("validation")[0].loss - after) < abs(before - after) / 100
