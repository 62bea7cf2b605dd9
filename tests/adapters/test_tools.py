"""Shrinking, combining and scaling adapter files, with dense matrices as the judge."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from impasto.adapters.block_strengths import as_text, block_of, blocks_of, strengths_of
from impasto.adapters.convert import Recipe, combine_adapters, convert_adapter
from impasto.adapters.layer_names import adapted_layers
from impasto.adapters.loaded import load_adapters
from impasto.adapters.low_rank import leading_svd
from impasto.adapters.merge import weight_change
from impasto.adapters.reading import read_adapter
from impasto.adapters.shrink import SAFE_SHARE, Loss
from impasto.adapters.slider_tag import SLIDER_ENTRIES
from impasto.models.specs import family_spec
from impasto.models.tensors import read_header
from impasto.runs.outputs.reworking import summary_of
from impasto_system.errors import Refused

DOUBLE, SINGLE = "transformer_blocks.1.attn.to_out.0", "single_transformer_blocks.2.norm.linear"
KEY = "down_blocks.1.attentions.0.transformer_blocks.0.attn2.to_k"
CONV, TEXT = "down_blocks.0.resnets.1.conv1", "te2.encoder.layers.0.mlp.fc1"
SDXL = {KEY: (12, 2048), CONV: (12, 5, 3, 3), TEXT: (12, 7)}
FLUX = {DOUBLE: (12, 9), SINGLE: (12, 9)}
WAN = {"blocks.0.self_attn.q": (12, 1536), "blocks.1.ffn.0": (12, 9)}


def lora(shapes, rank=4, seed=0, kinds=("lora_up.weight", "lora_down.weight")):
    random, tensors = np.random.default_rng(seed), {}
    for name, (outputs, *inputs) in shapes.items():
        for up, down in zip(kinds[::2], kinds[1::2], strict=True):
            tensors[f"{name}.{up}"] = random.normal(size=(outputs, rank, *[1] * len(inputs[1:])))
            tensors[f"{name}.{down}"] = random.normal(size=(rank, *inputs))
        tensors[f"{name}.alpha"] = np.array(2.0)
    return tensors


@pytest.fixture
def write(tmp_path):
    def saved(tensors, name="secret", **metadata):
        path = tmp_path / f"{name}.safetensors"
        save_file({key: np.asarray(each, "f4") for key, each in tensors.items()}, path, metadata)
        return path

    return saved


@pytest.fixture
def to(tmp_path):
    return tmp_path / "result.safetensors"


def changes(path, family=None):
    (adapter,) = load_adapters([path], family)
    return {name: weight_change(factors) for name, factors in adapter.layers.items()}


def assert_changes(path, expected, family=None):
    found = changes(path, family)
    assert found.keys() == expected.keys()
    for name, change in expected.items():
        np.testing.assert_allclose(found[name], change, atol=0.02, err_msg=name)


def nearest(matrix, rank):
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    return left[:, :rank] * values[:rank] @ right[:rank]


def test_shrinking_gives_the_nearest_lora_and_says_what_it_keeps(write, to, impasto):
    header = {"ss_dataset_dirs": '{"/home/anna": {}}', "modelspec.trigger_phrase": "ohwx"}
    whole = changes(path := write(lora(SDXL), **header))
    told = json.loads(impasto("convert", path, "--rank", "2", "--out", to, "--json").stdout)
    small = {name: nearest(change, 2) for name, change in whole.items()}
    assert_changes(to, small)
    energies = sum(np.linalg.svd(each, compute_uv=False)[:4] ** 2 for each in whole.values())
    _, kept, at_rank_3, _ = energies.cumsum() / energies.sum()
    assert kept < SAFE_SHARE < at_rank_3
    assert told["loss"]["kept"] == pytest.approx(kept, abs=1e-4)
    assert (told["loss"]["worst_layer"], told["loss"]["safe_rank"], told["rank"]) == (KEY, 3, 2)
    assert "The likeness may not be kept" in told["warning"]
    assert load_file(to)["lora_unet_input_blocks_2_0_in_layers_2.lora_down.weight"].shape == (
        2,
        5,
        3,
        3,
    )
    header = read_header(to).metadata
    assert (header["ss_network_dim"], header["modelspec.trigger_phrase"]) == ("2", "ohwx")
    assert header["modelspec.description"].startswith("Shrunk from rank 4 to 2, keeping ")
    assert not any(word in str(header) for word in ("anna", "secret"))

    assert "already exists" in impasto("convert", path, "--rank", "1", "--out", to, status=2).stderr
    assert read_adapter(to).rank == 2
    assert "has rank 4 already" in impasto("convert", path, "--rank", "4", status=2).stderr


def test_a_rank_that_loses_nothing_brings_no_warning(write, to):
    tensors = lora(FLUX)
    for name in FLUX:
        tensors[f"{name}.lora_up.weight"][:, 2:] = 0
    loss = convert_adapter(write(tensors), to, None, False, Recipe(rank=2)).loss
    assert (loss.kept, loss.warning) == (pytest.approx(1), None)


def test_a_slider_stays_one_and_keeps_no_other_tag(write, to):
    path = write(lora(FLUX), **{"modelspec.tags": "anna, slider"})
    convert_adapter(path, to, None, False, Recipe(rank=2))
    assert read_header(to).metadata["modelspec.tags"] == "slider"


@pytest.mark.parametrize(("strength", "has_hint"), [(0.5, True), (-1, False)])
def test_a_slider_that_is_turned_round_no_longer_says_which_way(write, to, strength, has_hint):
    convert_adapter(write(lora(FLUX), **SLIDER_ENTRIES), to, None, False, Recipe(strength))
    convert_adapter(to, again := to.with_stem("again"), None, False, Recipe(rank=2))
    header = read_header(again).metadata
    assert (header["modelspec.tags"], "modelspec.usage_hint" in header) == ("slider", has_hint)


@pytest.mark.parametrize(("own", "ending"), [(0.97, "in a."), (0.5, "in a, which keeps 50 %.")])
def test_a_layers_own_share_is_told_only_if_it_is_below_the_whole(write, to, own, ending):
    result = convert_adapter(write(lora(FLUX)), to, None, False, Recipe(rank=2))
    assert summary_of(replace(result, loss=Loss(0.94, "a", own, False, 2))).endswith(ending)


def test_every_blocks_option_is_folded_in(write, to, impasto):
    whole = changes(path := write(lora(FLUX)))
    impasto("convert", path, "--blocks", "single=0", "--blocks", "double=0.5", "--out", to)
    assert_changes(to, {DOUBLE: 0.5 * whole[DOUBLE]}, "flux1")


def test_a_layer_that_is_written_as_one_is_shrunk_as_one(write, to):
    name = "diffusion_model.layers.0.attention.qkv"
    convert_adapter(write(lora({name: (18, 6)})), to, "ideogram4", False, Recipe(rank=2))
    assert load_file(to)[f"{name}.lora_A.weight"].shape == (2, 6)


def test_combining_is_exact_and_credits_every_maker(write, to, impasto):
    about = {"modelspec.author": "Ann", "modelspec.trigger_phrase": "ohwx", "ss_steps": "70"}
    first = write(lora(SDXL), "first", **about)
    about = {"modelspec.author": "Bo", "modelspec.trigger_phrase": "ink"}
    second = write(lora({KEY: SDXL[KEY], CONV: SDXL[CONV]}, 3, seed=1), "second", **about)
    impasto("combine", first, second, "--weights", "0.5,-1", "--out", to)
    one, other = changes(first), changes(second)
    expected = {name: 0.5 * change - other.get(name, 0) for name, change in one.items()}
    assert_changes(to, expected)
    header = read_header(to).metadata
    assert (header["modelspec.author"], header["modelspec.trigger_phrase"]) == (
        "Ann; Bo",
        "ohwx, ink",
    )
    assert (header["ss_network_dim"], header.get("ss_steps")) == ("7", None)

    combine_adapters([(first, 0.5), (second, -1)], to, None, True, Recipe(rank=5))
    assert_changes(to, {name: nearest(change, 5) for name, change in expected.items()})
    assert "2 LoRAs" in impasto("combine", first, second, "--weights", "0,5,1", status=2).stderr


@pytest.mark.parametrize(
    ("shapes", "weight", "cause"),
    [
        (SDXL, 1, "different families: secret.safetensors is for FLUX.1.*other.* XL"),
        (FLUX | {DOUBLE: (12, 10)}, 1, "models of different sizes"),
        (FLUX, 0, "has the weight 0"),
        (FLUX, float("nan"), "cannot be nan"),
    ],
)
def test_what_cannot_be_combined_is_refused(write, to, shapes, weight, cause):
    weighted = [(write(lora(FLUX)), 1), (write(lora(shapes), "other"), weight)]
    with pytest.raises(Refused, match=cause):
        combine_adapters(weighted, to, None, False)
    assert not to.exists()


def test_an_input_is_never_replaced(write):
    first, second = write(lora(FLUX)), write(lora(FLUX), "other")
    with pytest.raises(Refused, match="one of the files to combine"):
        combine_adapters([(first, 1), (second, 1)], second, None, overwrite=True)


LOHA = lora(FLUX, kinds=("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"))
LOKR = {f"{n}.lokr_w{side}": np.ones((2 + side, 3)) for n in FLUX for side in (1, 2)}
DORA = lora(FLUX) | {f"{name}.dora_scale": np.ones((1, 9)) for name in FLUX}


@pytest.mark.parametrize("tensors", [LOHA, LOKR, DORA], ids=["loha", "lokr", "dora"])
def test_other_kinds_are_neither_shrunk_nor_combined(write, to, tensors):
    path = write(tensors)
    with pytest.raises(Refused, match="cannot be shrunk") as refusal:
        convert_adapter(path, to, None, False, Recipe(rank=1))
    assert "extract a LoRA" in refusal.value.advice
    with pytest.raises(Refused, match="cannot be combined"):
        combine_adapters([(write(lora(FLUX), "plain"), 1), (path, 1)], to, None, False)


@pytest.mark.parametrize("tensors", [lora(FLUX), LOHA, LOKR], ids=["lora", "loha", "lokr"])
def test_strengths_are_folded_in(write, to, tensors):
    whole = changes(path := write(tensors))
    convert_adapter(path, to, None, False, Recipe(0.5, "double.0-3 = -0.5"))
    assert_changes(to, {DOUBLE: -0.25 * whole[DOUBLE], SINGLE: 0.5 * whole[SINGLE]})


def test_a_dora_keeps_or_drops_whole_blocks(write, to):
    with pytest.raises(Refused, match="only at strengths 0 and 1"):
        convert_adapter(write(DORA), to, None, False, Recipe(blocks="double=0.5"))
    convert_adapter(write(DORA), to, None, False, Recipe(blocks="double=0"))
    assert list(changes(to)) == [SINGLE]


def test_diffs_are_scaled_added_up_and_left_out_on_request(write, to, impasto):
    norm, bias = "diffusion_model.blocks.0.norm3.diff", "diffusion_model.blocks.1.ffn.0.diff_b"
    diffs = {norm: np.ones(3), bias: np.ones(12), "diffusion_model.head.head.diff_b": np.zeros(3)}
    speed = write(lora(WAN) | diffs)
    other = write(lora(WAN) | {"lora_unet_blocks_0_norm3.diff": np.full(3, 4)}, "other")

    def written():
        return {key: each[0] for key, each in load_file(to).items() if ".diff" in key}

    assert convert_adapter(speed, to, None, True, Recipe(2, "block.1=0.25", rank=2)).diffs == 2
    assert written() == {norm: 2, bias: 0.5}
    combine_adapters([(speed, 1), (other, 0.5)], to, None, True)
    assert written() == {norm: 3, bias: 1}
    with pytest.raises(Refused, match="cannot train") as refusal:
        read_adapter(to).require_usable()
    assert "--no-diffs" in refusal.value.remedy
    assert "2 diff tensors" in impasto("convert", speed).stderr
    impasto("convert", speed, "--no-diffs", "--out", to, "--overwrite")
    assert written() == {}


@pytest.mark.parametrize(
    ("family", "layer", "block"),
    [
        ("flux1", DOUBLE, "double.1"),
        ("flux1", SINGLE, "single.2"),
        ("flux1", "time_text_embed.text_embedder.linear_1", "other"),
        ("qwen-image", DOUBLE, "block.1"),
        ("z-image", "noise_refiner.1.attention.to_q", "noise_refiner.1"),
        ("sdxl", KEY, "down.1.0"),
        ("sdxl", CONV, "down.0.1"),
        ("sdxl", "up_blocks.0.upsamplers.0.conv", "up.0"),
        ("sdxl", "mid_block.attentions.0.proj_in", "mid"),
        ("sd15", "te.encoder.layers.0.mlp.fc1", "text"),
    ],
)
def test_blocks_have_short_names(family, layer, block):
    assert str(block_of(layer, family_spec(family))) == block


@pytest.mark.parametrize(
    ("family", "typed", "plain"),
    [
        ("flux1", "Double.0 - 5 = 0.5;  single=0", "double.0-5=0.5, single=0"),
        ("flux1", "all=0 single.7=1", "double=0, single.0-6=0, single.8-37=0"),
        ("flux1", "double=1", ""),
        ("sdxl", "up.0=\N{MINUS SIGN}1 up.0.1=2", "up.0.0=-1, up.0.1=2, up.0.2=-1"),
    ],
)
def test_rules_are_read_and_written(family, typed, plain):
    blocks = blocks_of(adapted_layers(spec := family_spec(family)), spec)
    assert as_text(strengths := strengths_of(blocks, typed)) == plain
    assert strengths_of(blocks, plain) == strengths


def test_written_rules_spare_the_blocks_inside_a_level():
    layers = ["up_blocks.0.upsamplers.0.conv", "up_blocks.0.resnets.1.conv1"]
    blocks = blocks_of(layers, family_spec("sdxl"))
    for strengths in ({blocks[0]: 0, blocks[1]: 1}, {blocks[0]: 1, blocks[1]: 0}):
        assert strengths_of(blocks, as_text(strengths)) == strengths


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("double.7=1", "no block double.7.*It has double.1, single.2"),
        ("double=0,5", "'5' is not a block"),
        ("single=nan", "cannot be 'nan'"),
        ("all=0", "nothing is left"),
    ],
)
def test_bad_rules_are_refused(write, to, rules, cause):
    with pytest.raises(Refused) as refusal:
        convert_adapter(write(lora(FLUX)), to, None, False, Recipe(blocks=rules))
    assert re.search(cause, f"{refusal.value.cause} {refusal.value.advice}")


def test_the_sampled_svd_is_near_the_exact_one():
    random = np.random.default_rng(0)
    slowly_fading = random.normal(size=(300, 200)) / np.sqrt(np.arange(1, 201))
    matrix = (slowly_fading @ random.normal(size=(200, 400))).astype("f4")
    found = weight_change(leading_svd(matrix, 8).factors(8, (400,)))
    assert np.linalg.norm(matrix - found) < 1.001 * np.linalg.norm(matrix - nearest(matrix, 8))
