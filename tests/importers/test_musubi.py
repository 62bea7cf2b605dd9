"""musubi-tuner's configs. The right values are read from its source."""

import json
import shutil
from pathlib import Path

import pytest
import tomlkit

from impasto.importers.import_config import import_config
from impasto.settings.overrides import build_settings
from impasto_system.errors import Refused
from tests.support.hollow_models import QWEN as QWEN_SHAPES
from tests.support.imported import Run
from tests.support.model_files import write_hollow
from tests.support.pictures import put

WAN = {"network_module": "networks.lora_wan"}
QWEN = {"network_module": "networks.lora_qwen_image"}


@pytest.fixture
def musubi(tmp_path):
    def run(*data_sets, **options):
        config = {"dit": "model.safetensors", "network_module": "networks.lora_zimage"}
        if data_sets:
            general = {"resolution": 64, "caption_extension": ".txt", "enable_bucket": True}
            document = {"general": general, "datasets": list(data_sets)}
            (tmp_path / "set.toml").write_text(tomlkit.dumps(document))
            config["dataset_config"] = "set.toml"
        return Run(tmp_path / "config.toml", config | options)

    return run


def test_a_config_with_its_data_set_and_prompts(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("foreign"), tmp_path / "trainer")
    imported = import_config(folder / "musubi.toml")
    settings = build_settings(imported.overrides)
    train, sample, [pictures] = settings.train, settings.sample, settings.data.folders
    assert (imported.tool, imported.like) == ("musubi-tuner", "qwen-image-edit-2509")
    assert (settings.adapter.rank, settings.adapter.alpha, train.epochs) == (24, 1, 6)
    assert (train.optimizer, train.learning_rate, train.batch_size) == ("adamw8bit", 7e-5, 2)
    assert (settings.noise.distribution, settings.noise.shift) == ("logit_normal", 2.4)
    assert (pictures.repeats, pictures.before.name, pictures.subfolders) == (3, "animals", False)
    assert (sample.width, sample.height, sample.seed, sample.guidance) == (512, 768, 3, 4.5)
    assert sample.prompts == ("put a hat on the fox", "make it winter --l 3.0 --n blur")
    assert not [entry.setting for entry in imported.entries if entry.fate == "left_out"]
    assert imported.differences == []


def test_its_defaults(musubi, tmp_path):
    put(tmp_path / "img/a.png", caption="one\ntwo")
    (tmp_path / "set.toml").write_text('[[datasets]]\nimage_directory = "img"')
    settings = musubi(dataset_config="set.toml").settings
    train, noise = settings.train, settings.noise
    assert (settings.adapter.rank, settings.adapter.alpha, settings.save.dtype) == (4, 1, "fp32")
    assert (train.learning_rate, train.steps, train.warmup_steps) == (2e-6, 1600, 0)
    assert (noise.distribution, noise.shift, settings.validation.pictures) == ("uniform", 1, 0)
    # 960 x 544, and all lines of a caption.
    assert (settings.data.resolution, settings.data.caption_lines) == (723, "join")


@pytest.mark.parametrize(
    ("options", "like"),
    [
        (WAN, "wan2.1-t2v-14b"),
        (WAN | {"task": "t2v-1.3B"}, "wan2.1-t2v-1.3b"),
        (WAN | {"task": "i2v-14B"}, "wan2.1-i2v-14b-480p"),
        (QWEN, "qwen-image"),
        (QWEN | {"edit": True}, "qwen-image-edit"),
        (QWEN | {"edit": True, "model_version": "Edit-2511"}, "qwen-image-edit-2511"),
        ({"network_module": "networks.lora_flux"}, "flux1-kontext"),
        ({"network_module": "networks.lora_flux_2", "model_version": "klein-9b"}, "flux2-klein-9b"),
        ({"network_module": "musubi_tuner.networks.lora_krea2"}, "krea2"),
        ({"network_module": "networks.lora_ideogram4"}, "ideogram4"),
        ({"network_module": "networks.lokr", "dit": "z_image_bf16.safetensors"}, "z-image"),
    ],
)
def test_the_family_is_told_by_the_options(musubi, options, like):
    assert musubi(**options).imported.like == like


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"network_module": "networks.lora"}, "HunyuanVideo"),
        ({"network_module": "networks.lora_framepack"}, "FramePack"),
        ({"network_module": "networks.lora_flux_2"}, r"FLUX\.2 dev"),
        (WAN | {"task": "t2v-14B-FC"}, "task = t2v-14B-FC"),
        (WAN | {"one_frame": True}, "one-frame"),
        (QWEN | {"model_version": "layered"}, "model_version = layered"),
        ({"network_module": "networks.loha"}, "does not say which kind of model"),
    ],
)
def test_other_models_are_refused(musubi, options, words):
    with pytest.raises(Refused, match=words):
        musubi(**options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"timestep_sampling": "sigmoid", "discrete_flow_shift": 5}, (0, 1, 1)),
        ({"timestep_sampling": "shift", "sigmoid_scale": 1.2}, (0, 1.2, 1)),
        ({"timestep_sampling": "logsnr", "logit_mean": -6, "logit_std": 2}, (3, 1, 1)),
        ({"weighting_scheme": "logit_normal", "logit_mean": 0.5}, (-0.5, 1, 1)),
        (QWEN | {"timestep_sampling": "qwen_shift", "discrete_flow_shift": 5}, (0, 1, None)),
        ({"network_module": "networks.lora_ideogram4"}, (0, 1.5, None)),
    ],
)
def test_timesteps(musubi, options, expected):
    noise = musubi(**options).settings.noise
    assert noise.distribution == "logit_normal"
    assert (noise.logit_mean, noise.logit_std, noise.shift) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"timestep_sampling": "shift", "preserve_distribution_shape": True}, (0, 500)),
        # The first 500 of its sigmas, from 1 down to 3 * 0.5 / (1 + 2 * 0.5).
        ({}, (750, 1000)),
    ],
)
def test_a_range_of_timesteps(musubi, options, expected):
    noise = musubi(max_timestep=500, discrete_flow_shift=3, **options).settings.noise
    assert (noise.min_timestep, noise.max_timestep) == expected


def test_wan_22_with_both_experts(musubi):
    imported = import_of(musubi, dit="low.safetensors", dit_high_noise="high.safetensors")
    assert imported.overrides["model"] == {
        "source": "high.safetensors",
        "low_noise": "low.safetensors",
    }
    assert imported.differences == []


@pytest.mark.parametrize(
    ("dit", "span", "expert", "is_same"),
    [
        ("a.safetensors", (875, 1000), "high_noise", True),
        ("a.safetensors", (0, 875), "low_noise", True),
        ("wan_high_noise.safetensors", (0, 1000), "high_noise", False),
    ],
)
def test_wan_22_with_one_expert(musubi, dit, span, expert, is_same):
    limits = {"min_timestep": span[0], "max_timestep": span[1], "preserve_distribution_shape": True}
    imported = import_of(musubi, dit=dit, **limits)
    assert imported.overrides["model"]["expert"] == expert
    assert (imported.differences == []) == is_same


def import_of(musubi, **options):
    return musubi(**WAN, task="t2v-A14B", **options).imported


def test_an_edit_model_that_its_file_does_not_show_is_named(musubi, tmp_path):
    write_hollow(tmp_path / "model.safetensors", QWEN_SHAPES)
    assert "variant" not in musubi(**QWEN).imported.overrides["model"]
    edit = musubi(**QWEN, model_version="edit-2509").imported
    assert edit.overrides["model"]["variant"] == "qwen-image/edit-2509"


def test_patterns_choose_layers_by_their_original_names(musubi):
    patterns = ["exclude_patterns=['.*']", r"include_patterns=['blocks\\.[01]\\.cross_attn\\.k']"]
    assert musubi(**WAN, network_args=patterns).layers() == {
        "blocks.0.attn2.to_k",
        "blocks.1.attn2.to_k",
    }


def test_a_folder_is_read_without_subfolders_or_the_repeats_in_its_name(musubi, tmp_path):
    put(tmp_path / "5_fox/a.png", caption="a fox")
    put(tmp_path / "5_fox/inner/b.png", caption="another")
    run = musubi({"image_directory": "5_fox", "num_repeats": 2})
    assert (run.seen(), run.captions, run.said) == ({"a": 2}, {"a": {"a fox"}}, "")
    put(tmp_path / "5_fox/bare.png")
    assert "1 picture with no caption file" in musubi({"image_directory": "5_fox"}).said


def test_a_list_of_pictures(musubi, tmp_path):
    put(tmp_path / "img/a.png", caption="not this")
    put(tmp_path / "img/unlisted.png")
    row = {"image_path": str(tmp_path / "img/a.png"), "caption": "a fox"}
    (tmp_path / "list.jsonl").write_text(json.dumps(row))
    run = musubi({"image_jsonl_file": "list.jsonl"})
    assert (run.captions, run.said) == ({"a": {"a fox"}}, "")
    (tmp_path / "list.jsonl").write_text(json.dumps(row | {"control_path_0": "b.png"}))
    assert (
        "control pictures that list.jsonl lists" in musubi({"image_jsonl_file": "list.jsonl"}).said
    )


def test_numbered_controls_and_those_of_samples(musubi, tmp_path):
    put(tmp_path / "img/a.png", caption="add the hat")
    for number in (0, 1):
        put(tmp_path / f"control/a_{number}.png")
    (tmp_path / "p.txt").write_text("add it --ci control/a_0.png --ci control/a_1.png --d 1")
    data_set = {"image_directory": "img", "control_directory": "control"}
    run = musubi(data_set, **QWEN, model_version="edit-2511", sample_prompts="p.txt")
    [example] = run.examples
    assert [each.file.name for each in example.references] == ["a_1.png"]
    assert [each.name for each in run.settings.sample.pictures] == ["a_0.png", "a_1.png"]


@pytest.mark.parametrize(
    ("keys", "frames"),
    [
        ({"target_frames": [1, 25, 48]}, 45),
        ({"frame_extraction": "full", "target_frames": [9]}, 129),
        ({"frame_extraction": "full", "max_frames": 81}, 81),
    ],
)
def test_the_length_of_clips(musubi, tmp_path, keys, frames):
    assert musubi({"video_directory": "clips"} | keys, **WAN).settings.data.frames == frames
    alone = import_config(tmp_path / "set.toml")
    assert (alone.tool, alone.overrides["data"]["frames"]) == ("musubi-tuner", frames)
