"""Files for a family whose query, key and value are one layer in ComfyUI."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from impasto.adapters.convert import convert_adapter
from impasto.adapters.matching import diffusers_layers, families_of
from impasto.adapters.merge import weight_change
from impasto.adapters.reading import read_adapter
from impasto.models.specs import family_spec
from impasto.planning.validate import check_together
from impasto.settings.overrides import BadSetting, build_settings
from impasto_system.errors import Refused
from tests.support.comfy import patched

ATTENTION, WIDTH = "diffusion_model.layers.0.attention", 6
KEYS = {
    "lora": [("lora_B.weight", "lora_A.weight")],
    "loha": [("hada_w1_a", "hada_w1_b"), ("hada_w2_a", "hada_w2_b")],
}


def factors(layer, rank, method="lora", rows=WIDTH, columns=WIDTH):
    random, tensors = np.random.default_rng(list(layer.encode())), {}
    for up, down in KEYS[method]:
        tensors[f"{layer}.{up}"] = random.standard_normal((rows, rank), "f4")
        tensors[f"{layer}.{down}"] = random.standard_normal((rank, columns), "f4")
    return tensors


def converted(tensors, folder):
    save_file(tensors, folder / "theirs.safetensors")
    convert_adapter(folder / "theirs.safetensors", folder / "ours.safetensors", "ideogram4", False)
    return folder / "ours.safetensors"


@pytest.mark.parametrize("method", KEYS)
def test_parts_of_any_rank_are_joined_exactly_and_read_back_as_they_were(method, tmp_path):
    theirs = factors(f"{ATTENTION}.to_q", 2, method) | factors(f"{ATTENTION}.to_v", 4, method)
    path, zeros = converted(theirs, tmp_path), np.zeros((WIDTH, WIDTH))
    query, value = (patched(zeros, theirs, f"{ATTENTION}.{part}") for part in ("to_q", "to_v"))
    applied = patched(np.zeros((3 * WIDTH, WIDTH)), load_file(path), f"{ATTENTION}.qkv")
    np.testing.assert_allclose(applied, np.vstack([query, zeros, value]), atol=0.03)
    file = read_adapter(path)
    layers = diffusers_layers(file, family_spec("ideogram4"))
    assert (file.rank, [name[-4:] for name in layers]) == (4, ["to_q", "to_v"])
    np.testing.assert_allclose(list(map(weight_change, layers.values())), [query, value], atol=0.03)


def test_a_layer_that_was_trained_as_one_keeps_its_rank(tmp_path):
    theirs = factors(f"{ATTENTION}.qkv", 3, rows=3 * WIDTH) | factors(f"{ATTENTION}.o", 3)
    ours = load_file(converted(theirs, tmp_path))
    assert ours.keys() == theirs.keys()
    for key, value in theirs.items():
        np.testing.assert_allclose(ours[key], value, atol=2e-3)


def test_a_lokr_is_refused_before_it_is_trained_or_converted(tmp_path):
    with pytest.raises(BadSetting) as refusal:
        check_together(build_settings({"train": {"method": "lokr"}}), family_spec("ideogram4"))
    assert refusal.value.advice == "Use lora, loha or full."
    lokr = {f"{ATTENTION}.to_q.lokr_w{n}": np.ones((2, 2), "f4") for n in (1, 2)}
    with pytest.raises(Refused, match="cannot be joined"):
        converted(lokr, tmp_path)


@pytest.mark.parametrize("layer", ["attention.to_q", "feed_forward.w1"])
def test_z_images_file_has_the_same_names_and_is_told_by_its_width(layer, tmp_path):
    save_file(factors(f"transformer.layers.0.{layer}", 1, columns=3840), tmp_path / "z")
    assert [spec.name for spec in families_of(read_adapter(tmp_path / "z"))] == ["z-image"]
