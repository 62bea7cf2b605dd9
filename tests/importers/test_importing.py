import json
import shutil
import tomllib
from pathlib import Path

import pytest
import yaml

from impasto.adapters.targets import is_wanted
from impasto.dataset.synthetic import paint_sunsets
from impasto.importers.import_config import import_config
from impasto.importers.report import readable
from impasto.models import library
from impasto.planning.resolve import resolve, resolve_recipe
from impasto.runs.processes.ranks import UsableGpu
from impasto.settings.config_file import read_config
from impasto.settings.form import FolderForm
from impasto.settings.overrides import build_settings, merge
from impasto_system.errors import Refused
from tests.support.model_files import write_hollow
from tests.support.pictures import put

CONFIGS = ["kohya.toml", "kohya_ss.json", "onetrainer.json", "ai-toolkit.yaml"]


@pytest.fixture
def foreign(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("foreign"), tmp_path / "trainer")
    for name, count in (("5_fox", 4), ("animals", 6)):
        paint_sunsets(folder / "pictures" / name, count, ((64, 64),))
    return folder


def imported(path, old="", new=""):
    """Its settings, and its report by name."""
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new), encoding="utf-8")
    result = import_config(path)
    resolve_recipe(merge(result.overrides, {"model": {"source": result.like}}))
    return build_settings(result.overrides), {entry.setting: entry for entry in result.entries}


def test_sd_scripts_with_its_data_set(foreign):
    settings, report = imported(foreign / "kohya.toml")
    train, data = settings.train, settings.data
    assert (settings.adapter.rank, settings.adapter.alpha) == (24, 1)
    assert (train.learning_rate, train.text_learning_rate) == (3e-4, 2e-4)
    assert (train.optimizer, train.weight_decay, train.beta1) == ("adamw8bit", 0.05, 0.8)
    assert (train.epochs, train.steps, train.batch_size, train.cycles) == (6, None, 2, 1)
    assert (data.caption_lines, data.keep_tags, data.resolution) == ("first", 1, 1024)
    assert [(f.path.name, f.repeats, f.regularisation) for f in data.folders] == [
        ("5_fox", 10, False),
        ("animals", 1, True),
    ]
    # 4 pictures 10 times, and as many regularisation pictures, in batches of 2.
    assert (settings.save.every_epochs, train.warmup_steps) == (2, 24)
    assert settings.model.source == "D:/models/fox-xl.safetensors"
    fates = {name: entry.fate for name, entry in report.items()}
    assert fates["pretrained_model_name_or_path"] == "attention"
    assert fates["gradient_checkpointing"] == "automatic"
    assert fates["max_train_steps"] == fates["keep_tokens"] == "idle"
    assert (fates["network_args.conv_dim"], settings.adapter.conv_rank) == ("carried", 8)
    assert fates["an_option_of_next_year"] == "left_out"
    assert report["network_alpha"].is_default


def test_an_imported_epoch_is_as_long_as_it_was(foreign, tiny_model):
    layer = import_config(foreign / "kohya.toml").overrides
    job = resolve(merge(layer, {"model": {"source": str(tiny_model("sdxl"))}}))
    assert job.settings.train.steps == 6 * 40


@pytest.mark.parametrize(
    ("model", "adapter", "file"),
    [
        ("Tongyi-MAI/Z-Image-Turbo", "ostris/zimage_turbo_training_adapter/v1.safetensors", ""),
        (
            "black-forest-labs/FLUX.1-schnell",
            "ostris/FLUX.1-schnell-training-adapter",
            "/pytorch_lora_weights.safetensors",
        ),
    ],
)
def test_ai_toolkits_assistant_is_the_training_adapter(foreign, model, adapter, file):
    own = {"name_or_path": model, "arch": "zimage" if "Z-" in model else "flux"}
    job = {"type": "sd_trainer", "network": {"linear": 8}}
    job["model"] = own | {"assistant_lora_path": adapter}
    (path := foreign / "turbo.yaml").write_text(
        yaml.dump({"job": "extension", "config": {"process": [job]}})
    )
    settings, report = imported(path)
    assert settings.model.source in ("z-image-turbo", "flux1-schnell")
    assert settings.model.training_adapter == adapter + file
    assert report["model.assistant_lora_path"].fate != "attention"


def test_kohyas_base_weights_are_held_frozen(foreign):
    names = ["D:/style.safetensors", "D:/turbo_training_adapter_v2.safetensors", "D:/b.safetensors"]
    path = foreign / "kohya.toml"
    more = f"base_weights = {names}\nbase_weights_multiplier = [0.5]\nnetwork_dim"
    path.write_text(path.read_text("utf-8").replace("network_dim", more), "utf-8")
    result = import_config(path)
    model = build_settings(result.overrides).model
    assert [each.name for each in model.loras] == ["style.safetensors", "b.safetensors"]
    assert (model.lora_strengths, model.training_adapter) == ((0.5, 1), names[1])
    assert {e.fate for e in result.entries if e.setting == "base_weights"} == {"attention"}


def test_kohya_ss(foreign):
    settings, report = imported(foreign / "kohya_ss.json")
    train, sample = settings.train, settings.sample
    assert (train.optimizer, train.learning_rate, train.weight_decay) == ("prodigy", 2, 0.1)
    assert (train.epochs, train.warmup_steps, train.clip_norm) == (4, 8, 0.5)
    assert settings.data.flip
    assert [(f.path.name, f.repeats) for f in settings.data.folders] == [("5_fox", 5)]
    assert (settings.noise.distribution, settings.noise.shift) == ("logit_normal", 3.2)
    lines = ("a fox --n blur", "Füchse --w 512")
    assert (sample.prompts, sample.width, sample.steps) == (lines, 832, 12)
    assert settings.model.text_encoders == ("C:/models/t5xxl.safetensors",)
    assert "does not apply to FLUX.1" in report["text_encoder_lr"].reason
    assert report["min_snr_gamma"].fate == "idle"
    assert report["prompts[2].width"].fate == report["prompts[1].negative_prompt"].fate == "carried"


def test_onetrainer_with_its_concepts(foreign):
    settings, report = imported(foreign / "onetrainer.json")
    train, data = settings.train, settings.data
    assert (settings.model.source, settings.save.name) == ("chroma1-hd", "fox")
    assert (train.method, settings.adapter.rank, settings.adapter.alpha) == ("dora", 16, 1)
    assert (train.learning_rate, train.warmup_steps, train.epochs) == (4e-4, 50, 100)
    assert (train.optimizer, train.beta1, train.weight_decay) == ("lion", 0.95, 0)
    assert (settings.noise.logit_std, settings.noise.shift) == (1.5, 1)
    assert (data.caption_lines, data.keep_tags, data.flip) == ("random", 1, True)
    assert [(f.path.name, f.repeats) for f in data.folders] == [("animals", 2)]
    assert (settings.sample.prompts, settings.sample.every_epochs) == (("a fox",), 2)
    assert report["concepts[2].path"].fate == "idle"


def test_ai_toolkit(foreign):
    settings, report = imported(foreign / "ai-toolkit.yaml")
    assert (settings.adapter.rank, settings.adapter.alpha) == (32, None)
    assert (settings.train.learning_rate, settings.train.ema) == (2e-4, 0.99)
    assert (settings.data.resolution, settings.data.extra_resolutions) == (1024, (512,))
    (folder,) = settings.data.folders
    assert (folder.path, folder.before) == (Path("/elsewhere/fox"), Path("/elsewhere/before"))
    assert (settings.prior.target, settings.prior.subject) == ("model", "animal")
    assert settings.memory == build_settings().memory
    assert report["datasets[1].folder_path"].fate == "attention"


def test_a_job_with_no_name_does_not_get_the_folder_above(foreign):
    settings, _ = imported(foreign / "ai-toolkit.yaml", "name: fox", "name:")
    assert settings.data.folders[0].path.name == "[name]"


def test_ai_toolkit_heeds_alpha_only_for_a_unet(foreign):
    path = foreign / "ai-toolkit.yaml"
    path.write_text(path.read_text().replace("Qwen/Qwen-Image-Edit", "someone/model"))
    settings, report = imported(path, "qwen_image_edit", "sdxl")
    assert (settings.adapter.alpha, settings.data.folders[0].before) == (8, None)
    assert report["datasets[1].control_path"].fate == "attention"


@pytest.mark.parametrize(
    "controls",
    [
        "control_path: [/a, /b, /c]",
        "control_path: /x\n          control_path_1: /a\n          control_path_2: /b\n"
        "          control_path_3: /c",
    ],
)
def test_several_control_folders_become_references_where_the_model_takes_them(foreign, controls):
    path = foreign / "ai-toolkit.yaml"
    path.write_text(path.read_text().replace("control_path: /elsewhere/before", controls))
    (folder,) = imported(path)[0].data.folders
    assert (folder.before, folder.references) == (Path("/a"), ())
    path.write_text(path.read_text().replace("Qwen/Qwen-Image-Edit", "someone/model"))
    (folder,) = imported(path, "qwen_image_edit", "flux2_klein_4b")[0].data.folders
    assert (folder.before, *folder.references) == (Path("/a"), Path("/b"), Path("/c"))


@pytest.mark.parametrize(
    ("architecture", "hub_id", "name", "further"),
    [
        ("qwen_image_edit_plus:2511", "Qwen/Qwen-Image-Edit-2511", "qwen-image-edit-2511", 1),
        ("flux_kontext", "black-forest-labs/FLUX.1-Kontext-dev", "flux1-kontext", 0),
    ],
)
def test_editing_models_come_with_their_samples(tmp_path, architecture, hub_id, name, further):
    first, second = (str(put(tmp_path / file)) for file in ("a.png", "b.png"))
    job = {
        "type": "sd_trainer",
        "network": {"type": "lora", "linear": 16},
        "model": {"arch": architecture, "name_or_path": hub_id},
        "datasets": [{"folder_path": "/after", "control_path": "/before"}],
        "sample": {"samples": [{"prompt": "mix", "ctrl_img_1": first, "ctrl_img_2": second}]},
    }
    path = tmp_path / "job.json"
    path.write_text(json.dumps({"job": "extension", "config": {"name": "a", "process": [job]}}))
    settings, _ = imported(path)
    assert settings.model.source == name
    assert list(map(str, settings.sample.pictures)) == [first, second][: 1 + further]


def test_a_model_that_is_here_tells_its_own_family(foreign, tiny_model):
    path = foreign / "kohya.toml"
    _, report = imported(path, "D:/models/fox-xl.safetensors", tiny_model("flux1").as_posix())
    assert report["pretrained_model_name_or_path"].fate == "carried"
    assert report["min_snr_gamma"].fate == "idle"


def test_another_machines_model_is_looked_for_in_the_library(foreign, tmp_path):
    shapes = {"head.modulation": [1], "patch_embedding.weight": [1536, 16]}
    own = write_hollow(tmp_path / "models" / "FOX-XL.safetensors", shapes)
    library.add_folder(own.parent)
    result = import_config(foreign / "kohya.toml")
    assert (result.overrides["model"]["source"], result.like) == (str(own), "wan2.1-t2v-1.3b")
    shutil.copytree(own.parent, tmp_path / "more")
    library.add_folder(tmp_path / "more")
    assert import_config(foreign / "kohya.toml").overrides["model"]["source"].startswith("D:/")


@pytest.mark.parametrize(
    ("name", "fields", "gpus", "fate"),
    [
        ("kohya_ss.json", {"num_processes": 2}, (0, 1), "changed"),
        ("kohya_ss.json", {"num_processes": 2, "gpu_ids": "2, 0,1"}, (2, 0), "changed"),
        ("kohya_ss.json", {"gpu_ids": "4,5"}, (4, 5), "attention"),
        ("kohya_ss.json", {"num_processes": 8, "num_machines": 2}, None, "attention"),
        ("onetrainer.json", {"device_indexes": "1,2"}, (1, 2), "changed"),
        ("onetrainer.json", {"device_indexes": ""}, (0, 1, 2), "changed"),
    ],
)
def test_several_gpus_carry_over(foreign, monkeypatch, name, fields, gpus, fate):
    cards = [UsableGpu(number, "card", 24, "cuda") for number in range(3)]
    monkeypatch.setattr("impasto.importers.shared.usable_gpus", lambda: cards)
    path = foreign / name
    path.write_text(json.dumps(json.loads(path.read_bytes()) | fields | {"multi_gpu": True}))
    settings, report = imported(path)
    assert (settings.device.gpus, report["multi_gpu"].fate) == (gpus, fate)
    if name == "onetrainer.json":
        # A tenth of 100 epochs of 12 pictures, with 4 on each GPU in a step.
        path.write_text(
            json.dumps(json.loads(path.read_bytes()) | {"learning_rate_warmup_steps": 0.1})
        )
        assert imported(path)[0].train.warmup_steps == {2: 15, 3: 10}[len(gpus)]


def test_the_report_names_a_flagged_path_once_and_says_what_was_not_set(foreign):
    parts = readable(import_config(foreign / "kohya.toml").entries)
    text = "\n".join(line for part in parts for line in part.lines)
    assert text.count("fox-xl.safetensors") == 1
    assert "sample_prompts (not set) -> sample.every = 0" in text


@pytest.mark.parametrize("optimizer", ["SGDNesterov", "Adafactor"])
def test_a_rate_that_meant_something_else_is_not_kept(foreign, optimizer):
    settings, report = imported(foreign / "kohya.toml", "AdamW8bit", optimizer)
    assert settings.train.learning_rate is None
    assert report["unet_lr"].fate == "left_out"


def leaves(value, key=""):
    if isinstance(value, dict):
        return [leaf for name, inner in value.items() for leaf in leaves(inner, name)]
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [leaf for inner in value for leaf in leaves(inner)]
    return [key]


@pytest.mark.parametrize("name", CONFIGS)
def test_every_setting_is_accounted_for_and_no_secret_is_shown(foreign, name):
    text = (foreign / name).read_text(encoding="utf-8")
    document = (tomllib.loads if name.endswith(".toml") else yaml.safe_load)(text)
    entries = import_config(foreign / name).entries
    # The options in that one are listed by their own names.
    for key in set(leaves(document)) - {"additional_parameters"}:
        assert any(key in entry.setting for entry in entries), key
    assert all(entry.reason for entry in entries if entry.fate != "carried")
    assert "made-up-secret" not in repr(entries)


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("kohya.toml", "networks.lora", "networks.oft", "of the kind oft"),
        ("kohya.toml", "network_dim = 24", "v2 = true", "Stable Diffusion 2"),
        ("kohya.toml", "= 24", '= "many"', "network_dim in kohya.toml is 'many'"),
        ("kohya_ss.json", "C:\\\\models", "C:\\models", "line 4"),
        ("onetrainer.json", "CHROMA_1", "SANA", "model type SANA"),
        ("onetrainer.json", '"LORA"', '"EMBEDDING"', "cannot be trained with"),
        ("onetrainer-concepts.json", "", "", "Name the main config"),
        ("ai-toolkit.yaml", "control_path", "other_path", "learns from pairs"),
        ("ai-toolkit.yaml", "name: fox", 'name: "fox', "not valid YAML"),
    ],
)
def test_a_refusal_states_its_reason(foreign, name, old, new, words):
    with pytest.raises(Refused, match=words):
        imported(foreign / name, old, new)


def test_the_command_writes_a_config_and_never_overwrites_unasked(foreign, impasto, tmp_path):
    source, ours = foreign / "kohya.toml", tmp_path / "ours.toml"
    report = impasto("import", source, "--out", ours).stdout
    assert "network_alpha = 1 (its default) -> adapter.alpha = 1" in report
    assert read_config(ours)["adapter"].items() >= {"rank": 24, "alpha": 1}.items()
    other = foreign / "ai-toolkit.yaml"
    assert "--overwrite" in impasto("import", other, "--out", ours, status=2).stderr
    impasto("import", source, "--out", source, "--overwrite", status=2)
    assert read_config(ours)["adapter"]["rank"] == 24
    result = json.loads(impasto("import", other, "--out", ours, "--overwrite", "--json").stdout)
    assert (result["tool"], read_config(ours)["adapter"]["rank"]) == ("ai-toolkit", 32)


@pytest.mark.parametrize(
    ("line", "extension"),
    [
        ('caption_extension = ".tags"', ".tags"),
        ("", ".caption"),
        ('caption_extension = ".txt"', None),
    ],
)
def test_the_caption_extension_carries_over(foreign, line, extension):
    for caption in list(foreign.rglob("*.txt")):
        caption.rename(caption.with_suffix(extension or ".txt"))
    data_set = foreign / "kohya-data.toml"
    data_set.write_text(data_set.read_text().replace('caption_extension = ".txt"', line))
    settings, report = imported(foreign / "kohya.toml")
    assert [folder.caption_extension for folder in settings.data.folders] == [extension] * 2
    assert {e.fate for name, e in report.items() if "caption_extension" in name} == {"carried"}


def test_a_folders_dialog_keeps_the_options_that_it_does_not_show():
    folder = FolderForm(path="pictures", options={"caption_extension": ".tags", "repeats": "2"})
    folder.set_options({"repeats": ""})
    assert folder.options == {"caption_extension": ".tags"}


def test_ai_toolkits_qwen_image_21_has_comfyuis_fused_layer(foreign):
    job = {
        "type": "sd_trainer",
        "model": {"name_or_path": "Comfy-Org/Qwen-Image-2.1", "arch": "qwen_image_2"},
        "network": {"linear": 8, "network_kwargs": {"ignore_if_contains": ["gate_up"]}},
    }
    (path := foreign / "qwen.yaml").write_text(
        yaml.dump({"job": "extension", "config": {"process": [job]}})
    )
    settings, _ = imported(path)
    assert settings.model.source == "qwen-image-2.1"
    layers = (f"transformer_blocks.0.img_mlp.{name}" for name in ("gate_layer", "proj", "out"))
    assert [is_wanted(name, settings.adapter) for name in layers] == [False, False, True]
