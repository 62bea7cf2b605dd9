"""Reading, inspecting and converting other trainers' adapter files, without torch."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from impasto.adapters.convert import convert_adapter
from impasto.adapters.metadata import describe_family
from impasto.adapters.reading import read_adapter
from impasto.models.specs import family_spec
from impasto.models.tensors import read_header
from impasto.planning.adapter_start import start_file, start_settings
from impasto.runs.checkpoints import CheckpointMetadata
from impasto.runs.outputs.inspect import inspect_file
from impasto.settings.overrides import BadSetting, build_settings, parse_assignments
from impasto_system.errors import Refused
from tests.support.comfy import patched
from tests.support.model_files import write_hollow

FLUX = "lora_unet_single_blocks_0_linear2"
FUSED = "lora_unet_double_blocks_0_img_attn_qkv"
UNET_KEY = "lora_unet_input_blocks_4_1_transformer_blocks_0_attn2_to_k"


def layer(name, alpha=None, **shapes):
    random = np.random.default_rng(0)
    tensors = {f"{name}.{key}": random.normal(size=s).astype("f2") for key, s in shapes.items()}
    return tensors | ({f"{name}.alpha": np.array(alpha, "f2")} if alpha else {})


def lora(name, rank=2, alpha=1, inputs=6, **more):
    shapes = {"lora_down.weight": (rank, inputs), "lora_up.weight": (12, rank)}
    return layer(name, alpha, **shapes, **more)


@pytest.fixture
def write(tmp_path):
    def saved(tensors, name="theirs", **metadata):
        save_file(tensors, tmp_path / f"{name}.safetensors", metadata)
        return tmp_path / f"{name}.safetensors"

    return saved


def implied(path, *assignments, family="flux1"):
    given = build_settings(parse_assignments([f"adapter.start={path}", *assignments]))
    return start_settings(given, family_spec(family))


@pytest.mark.parametrize(
    ("name", "inputs", "families"),
    [
        (UNET_KEY, 768, {"sd15"}),
        (UNET_KEY, 2048, {"sdxl"}),
        (FLUX.replace("linear2", "modulation_lin"), 6, {"flux1"}),
        ("lora_transformer_single_transformer_blocks_0_proj_mlp", 6, {"flux1", "chroma"}),
        ("lora_unet_joint_blocks_0_x_block_attn_qkv", 4, {"sd35"}),
        ("lora_unet_layers_0_attention_qkv", 4, {"z-image"}),
        ("diffusion_model.transformer_blocks.0.img_mlp.net.2", 6, {"qwen-image"}),
        ("lora_unet_blocks_0_self_attn_output_proj", 6, {"anima"}),
        ("lora_unet_blocks_0_cross_attn_k_img", 6, {"wan"}),
        ("base_model.model.blocks.0.attn.wq", 6, {"krea2"}),
        ("lora_unet_content_mode_blocks_image_cond_0_q_proj", 3072, {"flux3-klein"}),
        ("transformer.single_transformer_blocks.0.attn.to_q", 3072, {"flux1", "chroma"}),
        ("something.else", 6, set()),
    ],
)
def test_the_family_is_told_from_names_and_widths(write, name, inputs, families):
    assert set(inspect_file(write(lora(name, inputs=inputs)))["families"]) == families


def test_the_file_gives_the_settings_and_refuses_others(write):
    path = write(lora(FLUX, rank=4, alpha=2) | lora(FUSED))
    adapter = {"start": str(path), "rank": 4, "alpha": 2}
    assert implied(path) == {"train": {"method": "lora"}, "adapter": adapter}
    assert implied(path, "adapter.alpha=9")["adapter"]["alpha"] == 9
    for conflict in ("adapter.rank=8", "train.method=loha"):
        with pytest.raises(BadSetting, match=f"{conflict.replace('=', ' is ')}, but"):
            implied(path, conflict)
    with pytest.raises(BadSetting, match=r"for .*FLUX\.1.*, and not for"):
        implied(path, family="sdxl")


def test_a_lokrs_factor_and_rank_follow_from_its_shapes(write):
    tensors = layer(FLUX, 1e4, lokr_w1=(4, 4), lokr_w2=(64, 256))
    assert implied(write(tensors))["adapter"].items() >= {"rank": 64, "factor": 4}.items()


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (layer("first_stage_model", weight=(2, 2), alpha=1), "not an adapter"),
        (layer(FLUX, **{"lora_up.weight": (2, 2)}), "lacks part"),
        (lora(FLUX, dora_scale=(12, 1)), "magnitudes of the weights' rows"),
        (lora(FLUX, diff_b=(12,)), "cannot train, such as .*diff_b"),
        (lora(FLUX) | layer(FUSED, lokr_w1=(2, 2), lokr_w2=(6, 3)), "mixture"),
        (lora(FLUX, alpha=np.nan), "not finite"),
        (lora(FLUX) | {f"{FLUX}.lora_up.weight": np.ones((12, 3), "f2")}, "do not fit each"),
    ],
)
def test_a_file_whose_change_cannot_be_kept_is_refused(write, tensors, cause):
    with pytest.raises(BadSetting, match=cause):
        implied(write(tensors))


def test_a_missing_or_cut_off_file_is_named_as_such(write):
    path = write(lora(FLUX))
    path.write_bytes(path.read_bytes()[:-9])
    (page := path.with_stem("page")).write_text("<!DOCTYPE html><html>Sign in</html>")
    for bad, cause in ((path, "cut off"), (path.with_stem("other"), "no file"), (page, "web page")):
        with pytest.raises(BadSetting, match=cause):
            implied(bad)


def test_embeddings_and_models_are_inspected(write, tmp_path, impasto):
    header = describe_family(family_spec("sd15"), "embedding")
    header["modelspec.trigger_phrase"] = "ohwx"
    facts = inspect_file(write({"ohwx": np.ones((4, 768), "f2")}, **header))
    assert (facts["families"], facts["tokens"], facts["triggers"]) == (["sd15"], 4, ["ohwx"])

    shapes = {"head.modulation": [1], "patch_embedding.weight": [1536, 16]}
    said = impasto("inspect", write_hollow(tmp_path / "mine.safetensors", shapes)).stdout
    assert said.split()[:4] == ["Kind", "model", "Family", "wan"]
    assert "24,577" in said

    with pytest.raises(Refused, match="not an adapter, an embedding or a model"):
        inspect_file(write(layer("other", weight=(2, 2))))


def test_a_trigger_is_not_shown_as_a_tag_nor_a_size_as_a_pair(write, impasto):
    tags = json.dumps({"1_ohwx": {"ohwx": 1}, "10_fox": {"fox": 9, " snow": 2}})
    file = write(lora(FLUX), ss_tag_frequency=tags, ss_resolution="(64, 64)", ss_clip_skip="None")
    said = [line.split(None, 1) for line in impasto("inspect", file).stdout.splitlines()]
    assert dict(said[-3:]) == {"Triggers": "ohwx", "Tags": "fox, snow", "Resolution": "64 x 64 px"}


def test_a_fine_tune_that_is_its_checkpoint_is_inspected(write):
    known = {"step": 7, "family": "ddpm", "rank": 1, "alpha": 1, "prediction": "epsilon"}
    rest = {"export_names": {}, "triggers": (), "pictures": 3, "data_fingerprint": ""}

    def saved(method):
        about = CheckpointMetadata(method=method, **known, **rest).model_dump_json()
        return write(layer("conv_in", weight=(2, 2)), impasto_format="2", impasto=about)

    facts = inspect_file(saved("full"))
    assert (facts["families"], facts["settings"]["steps"]) == (["ddpm"], "7")
    with pytest.raises(Refused, match="a run's checkpoint"):
        inspect_file(saved("lora"))


def test_one_experts_file_names_the_others(write):
    spec = family_spec("wan")
    experts = {"high_noise": "transformer", "low_noise": "transformer_2"}
    spec = spec.model_copy(
        update={"components": spec.components.model_copy(update={"experts": experts})}
    )
    high, low, both = (write(lora(FLUX), name) for name in ("a-high_noise", "a-low_noise", "b"))
    assert start_file(high, spec, "low_noise") == low
    assert start_file(high.with_stem("a"), spec, "high_noise") == high
    assert start_file(both, spec, "low_noise") == both
    for names in (("c_HIGH_v2", "c_LOW_v2"), ("catHighNoise", "catLowNoise")):
        high, low = (write(lora(FLUX), name) for name in names)
        assert [start_file(low, spec, expert) for expert in experts] == [high, low]
    heels, alone = (write(lora(FLUX), name) for name in ("high_heels", "d-high"))
    assert start_file(heels, spec, "low_noise") == heels
    assert start_file(alone, spec, "low_noise") == alone.with_stem("d-low")
    high, _ = (write(lora(FLUX), name) for name in ("e_highv2", "e_lowv2"))
    assert start_file(high, spec, "low_noise") == high.with_stem("e_lowv2")
    for other_word in (write(lora(FLUX), name) for name in ("f_HIGHER_2", "g_low_vram")):
        assert {start_file(other_word, spec, expert) for expert in experts} == {other_word}


@pytest.mark.parametrize(
    "shapes",
    [
        {"hada_w1_a": (12, 2), "hada_w1_b": (2, 6), "hada_w2_a": (12, 2), "hada_w2_b": (2, 6)},
        {"lora_up.weight": (12, 2), "lora_down.weight": (2, 6)},
    ],
)
def test_a_fused_layer_is_cut_by_rows(write, tmp_path, shapes):
    theirs, to = layer(FUSED, 3, **shapes), tmp_path / "ours.safetensors"
    convert_adapter(write(theirs), to, "flux1", overwrite=False)
    names = [f"transformer.transformer_blocks.0.attn.to_{part}" for part in "qkv"]
    ours = np.concatenate([patched(np.zeros((4, 6)), load_file(to), name) for name in names])
    np.testing.assert_allclose(ours, patched(np.zeros((12, 6)), theirs, FUSED), atol=0.02)


def test_a_fused_lokr_is_refused_and_nothing_is_written(write, tmp_path):
    path = write(layer(FUSED, lokr_w1=(2, 2), lokr_w2=(6, 3)))
    with pytest.raises(Refused, match="cannot be cut"):
        convert_adapter(path, tmp_path / "ours.safetensors", "flux1", overwrite=False)
    assert list(tmp_path.glob("*.safetensors")) == [path]


def test_the_commands_inspect_and_convert(write, impasto):
    text = "lora_te2_text_model_encoder_layers_0_mlp_fc1"
    theirs = lora(UNET_KEY, 4, 2, 2048) | lora(text, 2, 8) | lora("lora_unet_no_such_layer")
    header = {"ss_tag_frequency": '{"a": {"cat": 1, " ohwx": 5}}', "ss_steps": "70"}
    path = write(theirs, **header, **{"modelspec.trigger_phrase": "ohwx"})

    facts = json.loads(impasto("inspect", path, "--json").stdout)
    assert (facts["families"], facts["rank"], facts["text_layers"]) == (["sdxl"], 4, 1)
    assert (facts["triggers"], facts["tags"]) == (["ohwx"], ["ohwx", "cat"])
    assert "Steps          70" in impasto("inspect", path).stdout

    assert "left out" in impasto("convert", path).stderr
    ours = load_file(path.with_stem("theirs-converted"))
    assert ours[f"{text}.alpha"] == ours[f"{UNET_KEY}.alpha"]
    for name, frozen in ((UNET_KEY, np.zeros((12, 2048))), (text, np.zeros((12, 6)))):
        expected = patched(frozen, theirs, name)
        np.testing.assert_allclose(patched(frozen, ours, name), expected, atol=0.02)
    assert "already exists" in impasto("convert", path, status=2).stderr


QUERY = "transformer.single_transformer_blocks.0.attn.to_q"
CLIP = "text_encoder.text_model.encoder.layers.0.mlp.fc1"


def peft(name=QUERY, rank=4):
    return layer(name, **{"lora_A.weight": (rank, 6), "lora_B.weight": (12, rank)})


def strength(path, name=QUERY):
    """Of the converted layer as ComfyUI applies it, beside the product of the original factors."""
    to, zeros = path.with_stem("ours"), np.zeros((12, 6))
    convert_adapter(path, to, "flux1", overwrite=True)
    ours, theirs = (patched(zeros, load_file(each), name) for each in (to, path))
    return pytest.approx(np.linalg.norm(ours) / np.linalg.norm(theirs), rel=0.01)


@pytest.mark.parametrize(
    ("key", "config", "scale"),
    [
        ("lora_adapter_metadata", {"transformer.r": 4, "transformer.lora_alpha": 16}, 4),
        ("lora_adapter_metadata", {"r": 4, "lora_alpha": 2}, 0.5),
        ("lora_adapter_metadata", {"r": 4, "lora_alpha": 16, "use_rslora": True}, 8),
        ("lora_adapter_metadata", {"lora_alpha": 16, "alpha_pattern": {"attn.to_q": 8}}, 2),
        ("lora_adapter_metadata", {"lora_alpha": 16, "alpha_pattern": {"o_q": 8}}, 4),
        ("lora_config", {"r": 4, "lora_alpha": 8}, 2),
        ("lora_alpha", 12, 3),
        # Converters multiply this one in, and leave it in the header.
        ("ss_network_alpha", 1, 1),
    ],
)
def test_an_alpha_in_the_header_counts(write, key, config, scale):
    path = write(peft(), **{key: json.dumps(config)})
    assert inspect_file(path)["alpha"] == implied(path)["adapter"]["alpha"] == 4 * scale
    assert strength(path) == scale
    assert inspect_file(path.with_stem("ours"))["alpha_from"] is None


def test_each_network_has_its_own_alpha_and_a_tensor_outranks_it(write):
    config = json.dumps({"transformer.lora_alpha": 16, "text_encoder.lora_alpha": 2})
    path = write(peft() | peft(CLIP), lora_adapter_metadata=config)
    assert (strength(path), strength(path, CLIP)) == (4, 0.5)
    tensor = {f"{QUERY}.alpha": np.array(1, "f4")}
    assert strength(write(peft() | tensor, lora_adapter_metadata=config)) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_beside_the_file_counts_for_its_own_adapter_alone(write, tmp_path, encoding):
    (tmp_path / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 16}', encoding)
    assert strength(write(peft(), "renamed")) == 4
    assert inspect_file(tmp_path / "ours.safetensors")["alpha_from"] is None
    assert strength(write(peft(rank=2), "another")) == 1
    assert strength(write(peft(), "adapter_model")) == 4
    assert strength(write(peft(), "copy")) == 4
    assert strength(write(peft() | peft(CLIP), "another")) == 1
    with pytest.raises(Refused, match="other ranks"):
        read_adapter(write(peft(rank=2), "adapter_model"))


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"lora_alpha": 0}', '{"lora_alpha": null}', '{"alpha_pattern": {"(": 1}}']
)
def test_a_config_that_cannot_be_read_is_refused(write, text):
    with pytest.raises(Refused, match="should give the adapter's alpha"):
        read_adapter(write(peft(), lora_adapter_metadata=text))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("double_blocks.3.processor.qkv_lora1", "3.attn.to_q 3.attn.to_k 3.attn.to_v"),
        ("double_blocks.3.processor.qkv_lora2", " ".join(f"3.attn.add_{x}_proj" for x in "qkv")),
        ("double_blocks.3.processor.proj_lora1", "3.attn.to_out.0"),
        ("double_blocks.3.processor.proj_lora2", "3.attn.to_add_out"),
        ("single_blocks.3.processor.qkv_lora", "3.attn.to_q 3.attn.to_k 3.attn.to_v"),
        ("single_blocks.3.processor.proj_lora", "3.proj_out"),
        ("transformer.transformer_blocks.3.attn.processor.to_out_lora", "3.attn.to_out.0"),
    ],
)
def test_factors_in_an_attention_processor_are_read(write, tmp_path, theirs, ours):
    tensors = layer(theirs, **{"down.weight": (2, 6), "up.weight": (12, 2)})
    convert_adapter(write(tensors), tmp_path / "ours.safetensors", "flux1", overwrite=False)
    stored = load_file(tmp_path / "ours.safetensors")
    stack = f"transformer.{'single_' if theirs.startswith('single') else ''}transformer_blocks"
    zeros = np.zeros((12 // len(ours.split()), 6))
    change = np.concatenate([patched(zeros, stored, f"{stack}.{name}") for name in ours.split()])
    down, up = tensors.values()
    np.testing.assert_allclose(change, up @ down, atol=0.02)


def test_a_lora_of_an_unknown_form_is_not_called_something_else(write):
    with pytest.raises(Refused, match="a LoRA in a form that Impasto does not read"):
        inspect_file(write(layer("blocks.0.q_lora", left=(2, 2), right=(2, 2))))


@pytest.mark.parametrize(
    ("names", "width", "families"),
    [
        (["double_blocks_18_img_attn_qkv", "single_blocks_37_linear2"], 3072, "flux1 chroma"),
        (["double_blocks_7_img_attn_qkv", "single_blocks_23_linear2"], 4096, "flux2-klein/9b"),
        (["transformer_blocks_59_attn_to_q"], 3072, "qwen-image"),
        (["transformer_blocks_37_attn_to_q"], 2432, "sd35/large"),
        (["blocks_39_attn1_to_q"], 5120, "wan/t2v-14b"),
    ],
)
def test_sizes_tell_the_family_and_a_tie_that_changes_nothing_needs_no_option(
    write, tmp_path, names, width, families
):
    tensors = {k: v for name in names for k, v in lora(f"lora_unet_{name}", inputs=width).items()}
    result = convert_adapter(write(tensors), tmp_path / "ours.safetensors", None, overwrite=False)
    assert result.families == families.split()
    header = read_header(tmp_path / "ours.safetensors").metadata
    assert ("modelspec.architecture" in header) == (len(result.families) == 1)


def test_inspect_shows_what_a_header_discloses_and_convert_leaves_it_behind(write, impasto):
    header = {
        "ss_output_name": "secret album",
        "modelspec.title": "secret album",
        "ss_dataset_dirs": json.dumps({"10_secret": {"n_repeats": 10}}),
        "ss_tag_frequency": json.dumps({"10_secret": {"secret tag": 3}, "1_ohwx": {"ohwx": 1}}),
        "ss_datasets": json.dumps([{"image_dir": "/home/secret/pictures"}]),
        "ss_sd_model_name": r"C:\Users\secret\model.safetensors",
        "ss_network_args": '{"secret": 1}',
        "modelspec.license": "https://example.invalid/terms/1",
        "ss_steps": "70",
    }
    path = write(lora(FLUX), "secret album", **header)
    assert inspect_file(path)["discloses"] == {
        "title": "secret album",
        "name": "secret album",
        "licence": header["modelspec.license"],
        "folders": ["10_secret"],
        "paths": ["/home/secret/pictures", header["ss_sd_model_name"]],
        "other_entries": ["ss_datasets"],
    }
    assert "Folders        10_secret" in impasto("inspect", path).stdout
    impasto("convert", path, "--family", "flux1")
    ours = path.with_stem("secret album-converted")
    assert b"secret" not in ours.read_bytes()
    facts = inspect_file(ours)
    assert (facts["triggers"], facts["settings"]) == (["ohwx"], {"steps": "70"})
    assert facts["discloses"]["licence"] == header["modelspec.license"]


def test_a_config_is_found_through_links_and_spares_ai_toolkits_files(write, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 16}')
    assert strength(write(peft(), "folded", training_info='{"step": 1}')) == 1
    link = tmp_path / "loras/cat.safetensors"
    link.parent.mkdir()
    link.symlink_to(write(peft(), "adapter_model"))
    assert strength(link) == 4


def test_rank_stabilisation_counts_beside_a_plain_alpha_in_the_header(write):
    assert strength(write(peft(), lora_alpha="16", use_rslora="True")) == 8


@pytest.mark.parametrize("name", ["cat_HIGH_e50", "cat-high-000010", "cat_low_v2", "CatHighLora"])
def test_a_numbered_experts_file_never_starts_the_other_expert(write, name):
    with pytest.raises(Refused, match="is for one expert"):
        implied(write(lora("diffusion_model.blocks.0.ffn.0"), name), family="wan/t2v-a14b")


def test_convert_names_the_embeddings_that_it_leaves_out(write, impasto):
    path = write(lora(FLUX) | {"bundle_emb.zxqv.clip_l": np.ones((2, 4), "f4")})
    assert "embeddings were left out: zxqv." in impasto("convert", path, "--family", "flux1").stderr
