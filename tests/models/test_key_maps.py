"""Names and fused rows, there and back. test_layouts.py holds the names against diffusers'."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from impasto.adapters.layer_names import adapted_layers, layer_names, plain_name
from impasto.adapters.matching import diffusers_layers
from impasto.adapters.reading import read_adapter
from impasto.adapters.writing import layer_tensors
from impasto.models.layouts import layouts
from impasto.models.single_file.writing import as_published, lazy_tensors
from impasto.models.specs import all_specs
from impasto.models.tensors import read_header, write_tensors
from impasto_system.errors import Refused

SPECS = {name: spec for name, spec in all_specs().items() if spec.name in layouts()}
FUSED = [
    (family, layer)
    for family, layout in layouts().items()
    for layer, parts in layout.layers.items()
    if family in SPECS and len(parts) > 1
]
sizes = st.integers(1, 5)
fewer = settings(max_examples=settings().max_examples // 2)


def adaptable(spec):
    names = adapted_layers(spec)
    assert names
    return names


@pytest.mark.parametrize("family", SPECS)
def test_every_adaptable_weight_has_one_place_in_a_published_file(family):
    spec = SPECS[family]
    keys = layer_names(spec.name).keys
    for name in (f"{layer}.weight" for layer in adaptable(spec)):
        theirs, place = keys.theirs(name)
        assert keys.ours(theirs)[place] == name


@pytest.mark.parametrize("family", SPECS)
def test_every_exported_name_is_read_back_with_dots_or_underscores(family):
    spec = SPECS[family]
    for layer in adaptable(spec):
        exported = layer_names(spec.name).in_export(layer)
        in_kohyas_form = "lora_unet_" + exported.partition(".")[2].replace(".", "_")
        for stored in (exported, in_kohyas_form, f"base_model.model.{layer}"):
            assert layer_names(spec.name).in_diffusers(plain_name(stored)) == [layer]


@pytest.mark.parametrize("count", [10**30, -1, 0.5, ["x", True], None])
def test_a_damaged_count_of_blocks_is_refused(count):
    with pytest.raises(Refused, match="num_layers is"):
        adapted_layers(SPECS["wan"], {"num_layers": count})


def rows_of(count, width, rest):
    """Up to three equal parts, and for a fourth the rest. It is cut by the layer's inputs."""
    return [width] * min(count, 3) + [rest] * (count - 3)


@fewer
@given(fused=st.sampled_from(FUSED), block=st.integers(0, 999), width=sizes, rest=sizes)
def test_a_fused_weight_is_cut_and_joined_without_loss(tmp_path, fused, block, width, rest):
    family, layer = fused
    keys, path = layer_names(family).keys, tmp_path / "a.safetensors"
    name = f"{'single_blocks' if layer == 'linear1' else 'blocks'}.{block}.{layer}"
    ours = keys.ours(f"{name}.weight")
    rows = rows_of(len(ours), width, rest)
    weight = np.arange(sum(rows) * width, dtype="f4").reshape(-1, width)
    stored = {f"{name}.weight": weight, f"{name}.bias": -weight[:, 0]}
    write_tensors(path, stored, {})
    parts = keys.translate(read_header(path).weights())
    assert [parts[each].shape for each in ours] == [(count, width) for count in rows]
    assert np.array_equal(np.concatenate([parts[each].values() for each in ours]), weight)
    joined = as_published(keys, lazy_tensors(parts))
    assert {key: each.read().tobytes() for key, each in joined.items()} == {
        key: each.tobytes() for key, each in stored.items()
    }


@fewer
@given(
    fused=st.sampled_from(FUSED),
    form=st.sampled_from(["kohya", "folded"]),
    shape=st.tuples(sizes, sizes, sizes),
    alpha=st.floats(0.125, 64, width=32),
)
def test_the_parts_of_a_fused_lora_make_its_whole_change(tmp_path, fused, form, shape, alpha):
    (family, layer), (width, rest, rank), path = fused, shape, tmp_path / "a.safetensors"
    rows = rows_of(len(layouts()[family].layers[layer]), width, rest)
    rng = np.random.default_rng(0)
    up, down = rng.random((sum(rows), rank), "f4"), rng.random((rank, width), "f4")
    name = f"unet.blocks.7.{layer}"
    write_tensors(path, layer_tensors(name, {"up": up, "down": down}, rank, alpha, form), {})
    parts = diffusers_layers(read_adapter(path), SPECS[family]).values()
    changes = [part["up"] @ part["down"] for part in parts]
    assert list(map(len, changes)) == rows
    assert np.allclose(np.concatenate(changes), up @ down * alpha / rank, rtol=1e-5)
