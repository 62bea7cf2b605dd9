"""Extracting LoRAs, and what the adapter tools write, as stock diffusers applies it."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline
from safetensors.numpy import load_file, save_file

from impasto.adapters.convert import Recipe, combine_adapters
from impasto.adapters.extract import extract_adapter
from impasto.adapters.merge import merge_adapter
from impasto.models.tensors import read_header
from impasto_system.errors import Refused
from tests.support.loras import write_lora
from tests.support.model_files import go_offline, write_comfyui

pytestmark = pytest.mark.heavy
LAYERS = r"(attn\d?\.to_q|conv1|conv_shortcut|proj_out|q_proj|out_proj|fc1)\.weight"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    go_offline(monkeypatch, tmp_path / "hub")


def fine_tune(base, folder, components, rank=3):
    """Change some layers and one bias. Return the changes, by component and layer."""
    shutil.copytree(base, folder)
    random, changes = np.random.default_rng(0), {}
    for component in components:
        (file,) = (folder / component).glob("*.safetensors")
        weights = load_file(file)
        for name in filter(re.compile(LAYERS).search, weights):
            up = random.normal(size=(len(weights[name]), rank))
            change = 0.01 * up @ random.normal(size=(rank, weights[name][0].size))
            weights[name] += change.reshape(weights[name].shape)
            changes[component, name.removesuffix(".weight")] = change
        if component == components[0]:
            bias = min(name for name in weights if name.endswith(".bias"))
            weights[bias][0] += 2
        save_file(weights, file, {"format": "pt"})
    return changes


def applied_by_diffusers(model, lora):
    pipeline = DiffusionPipeline.from_pretrained(model)
    pipeline.load_lora_weights(str(lora), adapter_name="a")
    return {
        (component, name): layer.get_delta_weight("a").detach().flatten(1).numpy()
        for component, module in pipeline.components.items()
        if isinstance(module, torch.nn.Module)
        for name, layer in module.named_modules()
        if "a" in getattr(layer, "lora_A", ())
    }


def assert_same(found, expected):
    def plain(changes):
        return {(part, n.removeprefix("text_model.")): each for (part, n), each in changes.items()}

    found, expected = plain(found), plain(expected)
    assert found.keys() == expected.keys()
    for name, change in expected.items():
        np.testing.assert_allclose(found[name], change, atol=5e-4, err_msg=name)


@pytest.mark.parametrize(
    ("family", "components"), [("sd15", ["unet", "text_encoder"]), ("flux1", ["transformer"])]
)
def test_an_extraction_holds_the_layers_changes_and_counts_the_rest(
    impasto, tiny_model, tmp_path, family, components
):
    base, tuned, to = tiny_model(family), tmp_path / "anna", tmp_path / "out.safetensors"
    changes = fine_tune(base, tuned, components)
    asked = "extract", tuned, "--base", base, "--rank", "4", "--out", to, "--json"
    told = json.loads(impasto(*asked).stdout)
    assert_same(applied_by_diffusers(base, to), changes)
    in_layers = sum((change**2).sum() for change in changes.values())
    assert told["loss"]["kept"] == pytest.approx(in_layers / (in_layers + 4), abs=1e-4)
    assert told["beyond_reach"] == pytest.approx(4 / (in_layers + 4), abs=1e-4)
    assert not any(word in str(read_header(to).metadata) for word in ("anna", str(base)))


def test_a_merged_file_gives_its_lora_back(tiny_model, tmp_path):
    folder, merged, to = (
        tiny_model("flux1"),
        tmp_path / "merged.safetensors",
        tmp_path / "b.safetensors",
    )
    changes = write_lora(folder, lora := tmp_path / "a.safetensors", layers=r"to_k|^norm_out")
    merge_adapter(lora, str(folder), merged, 1, overwrite=False)
    expected = {("transformer", n.removesuffix(".weight")): c for n, c in changes.items()}
    for base in (folder, file := write_comfyui(folder, tmp_path)):
        assert extract_adapter(str(merged), str(base), to, 3, True).loss.warning is None
        assert_same(applied_by_diffusers(folder, to), expected)
    assert extract_adapter(str(merged), str(file), to, 1, True).loss.safe_rank == 3
    with pytest.raises(Refused, match="one of the files to compare"):
        extract_adapter(str(merged), str(file), file, 3, True)
    with pytest.raises(Refused, match="differ in no layer"):
        extract_adapter(str(file), str(folder), to, 3, True)
    with pytest.raises(Refused, match=r"is a model of FLUX\.1, and"):
        extract_adapter(str(file), str(tiny_model("sd15")), to, 3, True)


@pytest.mark.parametrize(
    ("family", "component", "everywhere", "in_places", "rule"),
    [
        # The two ranks of `proj_out` differ from each other, and from the commonest.
        ("flux1", "transformer", "to_[qkv]|blocks.*proj_out", r"^proj_out|\.to_q", "single=0.5"),
        ("sd15", "unet", "to_[qkv]|conv1", r"conv1|\.to_q", "up=0.5"),
    ],
)
def test_a_combination_of_mixed_ranks_is_the_sum(
    tiny_model, tmp_path, family, component, everywhere, in_places, rule
):
    model, (first, second, to) = tiny_model(family), (tmp_path / f"{n}.safetensors" for n in "abc")
    one = write_lora(model, first, 0, 3, everywhere)
    other = write_lora(model, second, 1, 2, in_places)
    combine_adapters([(first, 0.5), (second, -1)], to, family, False, Recipe(blocks=rule))
    expected = {}
    for name in one | other:
        change = (0.5 * one.get(name, 0) - other.get(name, 0)).flatten(1)
        scale = 0.5 if name.startswith(rule.partition("=")[0]) else 1
        expected[component, name.removesuffix(".weight")] = scale * change
    assert_same(applied_by_diffusers(model, to), expected)
