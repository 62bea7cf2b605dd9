import hashlib
import json
import shutil

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from impasto.models.specs import family_spec
from impasto.runs.checkpoints import FORMAT, write_checkpoint
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.outputs.export import diffusers_warning, export_checkpoint
from impasto.runs.outputs.results import export_results
from impasto.settings.config_file import write_config
from impasto.settings.overrides import build_settings
from impasto.settings.presets import write_preset
from impasto.settings.schema import Settings
from impasto_system.errors import Refused
from impasto_system.progress import SILENT
from tests.support.recorded_runs import describe, lora

# All that a run's config must have.
COMPLETE = {
    "model": {"source": "someone/model"},
    "data": {"resolution": 64},
    "adapter": {"rank": 2, "alpha": 1},
    "train": {"batch_size": 1, "learning_rate": 1e-4, "steps": 3, "warmup_steps": 0},
    "sample": {"count": 1, "steps": 1, "every": 0, "width": 64, "height": 64},
    "save": {"every": 0},
    "validation": {"every": 0},
}


def export(folder, family, value=0.5, weights=None, **changes):
    metadata = describe(family, **changes)
    write_checkpoint(RunFolder(folder), metadata, weights or lora(value), {"step": np.ones(1)})
    export_checkpoint(find_checkpoint(RunFolder(folder)), Settings(), folder / "out.safetensors")
    return folder / "out.safetensors"


@pytest.mark.parametrize(("family", "alpha"), [("sd15", "1.0"), ("flux1", "2")])
def test_metadata_describes_the_file(tmp_path, family, alpha):
    path = export(tmp_path, family)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    content = path.read_bytes()
    digest = hashlib.sha256(content[8 + int.from_bytes(content[:8], "little") :]).hexdigest()
    assert metadata["modelspec.hash_sha256"] == f"0x{digest}"
    assert (metadata["ss_network_dim"], metadata["ss_network_alpha"]) == ("2", alpha)
    assert metadata["ss_tag_frequency"] == '{"1_ohwx": {"ohwx": 1}}'
    assert metadata["modelspec.prediction_type"] == "v"


@pytest.mark.parametrize(("value", "dtype"), [(0.5, np.float16), (1e6, np.float32)])
def test_a_value_past_fp16_is_not_made_infinite(tmp_path, value, dtype):
    up = load_file(export(tmp_path, "sd15", value))["lora_unet_x_y.lora_up.weight"]
    assert (up.dtype, up.max()) == (dtype, value)


def test_a_checkpoint_of_a_later_release_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("impasto.runs.checkpoints.FORMAT", FORMAT + 1)
        export(tmp_path, "sd15", conv_rank=2)
    with pytest.raises(Refused, match="Update Impasto"):
        find_checkpoint(RunFolder(tmp_path))


def test_each_expert_has_its_own_file_and_the_command_says_who_loads_them(tmp_path, impasto):
    run, experts = RunFolder(tmp_path), {"high_noise": 2, "low_noise": 6}
    weights = {}
    for expert, value in experts.items():
        weights |= lora(value, f"{expert}/a.b")
        weights[f"{expert}/a.b.magnitude"] = np.full((1, 3), 1.0001, "f4")
    metadata = describe("wan", experts=tuple(experts), method="dora", validation_loss=1)
    write_checkpoint(run, metadata, weights, {"step": np.ones(1)})
    write_config(run.config, build_settings(COMPLETE))
    run.events.touch()
    export_results(run, Settings(), SILENT)
    said = json.loads(impasto("export", tmp_path, "--json").stdout)

    assert "diffusers cannot load" in said["warning"]
    assert len(list(tmp_path.glob("*.safetensors"))) == 6
    for (expert, value), asked_for in zip(experts.items(), said["files"], strict=True):
        ends = (run.adapter(tmp_path.name, tag) for tag in (expert, f"best-{expert}"))
        for tensors in map(load_file, (*ends, asked_for)):
            assert tensors["unet.x.y.lora_B.weight"].max() == value / 2
            assert tensors["unet.x.y.dora_scale"].max() == np.float32(1.0001)


def test_no_expert_is_written_if_one_would_replace_a_file(tmp_path):
    (tmp_path / "out-low.safetensors").write_text("mine")
    weights = lora(1, "high/a.b") | lora(1, "low/a.b")
    with pytest.raises(Refused, match="already exists"):
        export(tmp_path, "wan", weights=weights, experts=("high", "low"))
    assert [path.read_text() for path in tmp_path.glob("*.safetensors")] == ["mine"]


@pytest.mark.parametrize(
    ("family", "method", "loads"),
    [
        ("flux1", "lora", True),
        ("flux1", "lokr", False),
        ("z-image", "lokr", True),
        ("sd15", "loha", False),
        ("sd15", "embedding", True),
        ("sdxl", "embedding", False),
        ("sdxl", "full", True),
    ],
)
def test_the_warning_is_for_what_diffusers_does_not_load_as_it_is(family, method, loads):
    assert (diffusers_warning(describe(family, method=method)) is None) == loads


def test_diffusers_reads_an_sd15_embedding_under_its_trigger(tmp_path, tiny_model):
    from diffusers import StableDiffusionPipeline

    vectors = np.arange(64, dtype="f4").reshape(2, 32)
    path = export(tmp_path, "sd15", weights={"embedding.clip_l": vectors}, method="embedding")
    pipeline = StableDiffusionPipeline.from_pretrained(tiny_model("sd15"))
    pipeline.load_textual_inversion(str(path))
    prompt = pipeline.maybe_convert_prompt("ohwx", pipeline.tokenizer)
    tokens = pipeline.tokenizer(prompt, add_special_tokens=False).input_ids
    table = pipeline.text_encoder.get_input_embeddings().weight.detach().numpy()
    np.testing.assert_array_equal(table[tokens], vectors)


def test_an_sdxl_embedding_has_the_names_that_comfyui_asks_for(tmp_path):
    weights = {"embedding.clip_l": np.ones((2, 3), "f4"), "embedding.clip_g": np.ones((2, 5), "f4")}
    tensors = load_file(export(tmp_path, "sdxl", weights=weights, method="embedding"))
    assert {name: value.shape for name, value in tensors.items()} == {
        "clip_l": (2, 3),
        "clip_g": (2, 5),
    }


def stored_run(folder, choices=None, family="sd15", weights=None, method="lora", **layer):
    run = RunFolder(folder)
    write_checkpoint(run, describe(family, method=method), weights or lora(1), {"step": np.ones(1)})
    write_config(run.config, build_settings(COMPLETE, layer))
    write_preset(run.choices, choices or {})
    run.events.touch()
    return run


def header_of(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


@pytest.mark.parametrize(
    ("chosen", "name", "title"),
    [
        (None, "family-album-2019", None),
        (None, "family-album-2019-best", None),
        (None, "Family Album_2019 v2", None),
        (None, "anonymous", "anonymous"),
        ("cat", "cat-best", "cat-best"),
        ("cat", "dog", "dog"),
        ("family album 2019", "family album 2019", None),
    ],
)
def test_no_folders_name_is_inside_an_adapter(tmp_path, chosen, name, title):
    run = stored_run(
        tmp_path / "family-album-2019",
        chosen and {"save": {"name": chosen}},
        save={"name": chosen or "family-album-2019"},
        data={"folders": [str(tmp_path / "family album 2019")]},
    )
    export_checkpoint(find_checkpoint(run), run.settings(), run.adapter(name))
    header = header_of(run.adapter(name))
    assert b"album" not in run.adapter(name).read_bytes().lower()
    assert header["modelspec.title"] == (title or f"{family_spec('sd15').title} LoRA")
    assert header.get("ss_output_name") == title


def test_an_export_into_the_run_replaces_only_its_own_earlier_export(tmp_path, impasto):
    run = stored_run(tmp_path / "cat")
    path = run.adapter("cat", "step-000003")
    for _ in range(2):
        impasto("export", run.path)
    stored_run(run.path, weights=lora(2))
    for content in (path.read_bytes(), b"someone else's"):
        path.write_bytes(content)
        assert "already exists" in impasto("export", run.path, status=2).stderr
        assert path.read_bytes() == content


def fine_tune(folder, family, tiny_model):
    base = shutil.copytree(tiny_model(family), folder / "base")
    denoiser = base / family_spec(family).components.denoiser
    weights = load_file(denoiser / "diffusion_pytorch_model.safetensors")
    source = {"source": str(base)}
    return base, stored_run(folder / "run", None, family, weights, "full", model=source)


def test_a_fine_tune_is_not_exported_without_its_vae(tmp_path, tiny_model, impasto):
    base, run = fine_tune(tmp_path, "sd15", tiny_model)
    moved = base.rename(tmp_path / "moved")
    assert f"impasto relink {run.path} OLD NEW" in impasto("export", run.path, status=2).stderr
    assert not list(run.path.glob("*.safetensors"))
    moved.rename(base)
    for _ in range(2):
        said = json.loads(impasto("export", run.path, "--json").stdout)
    parts = {name.partition(".")[0] for name in load_file(said["adapter"])}
    assert (parts, said["warning"]) == ({"model", "first_stage_model", "cond_stage_model"}, None)
    assert "run" not in header_of(said["adapter"])["modelspec.title"]


def test_a_fine_tune_names_the_parts_that_it_could_not_take(tmp_path, tiny_model, impasto):
    import torch
    from safetensors.torch import load_file as load_torch

    base, run = fine_tune(tmp_path, "sd15", tiny_model)
    vae = base / "vae/diffusion_pytorch_model.safetensors"
    torch.save(load_torch(vae), vae.with_suffix(".bin"))
    vae.unlink()
    said = json.loads(impasto("export", run.path, "--json").stdout)
    assert "pickled files: vae." in said["warning"]
    assert any(name.startswith("cond_stage_model") for name in load_file(said["adapter"]))


def test_a_fine_tune_says_that_its_folder_needs_the_base_model(tmp_path, tiny_model, impasto):
    base, run = fine_tune(tmp_path, "flux1", tiny_model)
    shutil.rmtree(base)
    assert "relink" in json.loads(impasto("export", run.path, "--json").stdout)["warning"]


def test_a_fine_tune_replaces_no_folder_of_another(tmp_path, tiny_model, impasto):
    _, run = fine_tune(tmp_path, "sd15", tiny_model)
    (run.path / "run-step-000003-diffusers").mkdir()
    assert "-diffusers already exists" in impasto("export", run.path, status=2).stderr
