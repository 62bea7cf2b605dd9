"""What someone who comes with their own models, captions and habits meets first."""

import json

import pytest

from impasto.adapters.writing import file_to_write
from impasto.dataset.synthetic import paint_sunsets
from impasto.models import library
from impasto.models.lookup import describe_model
from impasto.planning.resolve import resolve_recipe
from impasto.settings.overrides import BadSetting, parse_assignments
from impasto.settings.schema import ModelSettings
from impasto_system.errors import Refused


def touched(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


@pytest.fixture
def comfyui(tmp_path):
    touched(tmp_path / "ComfyUI" / "main.py")
    touched(tmp_path / "ComfyUI" / "models" / "checkpoints" / "own.safetensors")
    return tmp_path / "ComfyUI"


def test_comfyuis_extra_folders_join_the_library(comfyui, tmp_path, monkeypatch):
    monkeypatch.setenv("STORE", str(tmp_path / "store"))
    for name in ("forge/Stable-diffusion/a", "store/one/b", "store/two/c", "store/tiny/vae"):
        touched(tmp_path / f"{name}.safetensors")
    touched(tmp_path / "forge" / "styles" / "lora.safetensors")
    (comfyui / "extra_model_paths.yaml").write_text(
        "a111:\n  base_path: ../forge\n  checkpoints: Stable-diffusion\n  loras: styles\n"
        "unused:\n"
        "mine:\n  base_path: $STORE\n  is_default: true\n  vae: tiny\n"
        "  diffusion_models: |\n    one\n    two\n    unplugged\n",
        encoding="utf-8-sig",
    )
    near = library.files_near(comfyui / "models" / "checkpoints")
    assert [file.stem for file in near] == ["vae", "own"]
    for folder in (comfyui, comfyui / "models", tmp_path / "ComfyUI" / ".." / "ComfyUI"):
        assert [file.stem for file in library.files_in([folder])] == ["own", "a", "b", "c", "vae"]
    library.add_folder(comfyui)
    assert library.problems() == []


@pytest.mark.parametrize(
    "text", ['a:\n  vae: "D:\\models"', "- a list", "a:\n  vae: [1]", "a:\n  vae: gone"]
)
def test_extra_folders_that_cannot_be_used_hide_no_model(comfyui, text):
    (comfyui / "extra_model_paths.yaml").write_text(text)
    library.add_folder(comfyui)
    assert [file.stem for file in library.files_called("own")] == ["own"]
    (problem,) = library.problems()
    assert "extra_model_paths.yaml" in problem


@pytest.mark.parametrize("below", ["", "models", "models/checkpoints"])
def test_a_folder_of_models_is_pointed_to_the_library(comfyui, below):
    with pytest.raises(Refused, match="impasto models add"):
        describe_model(str(comfyui / below), ModelSettings())


def test_another_formats_name_does_not_become_a_folder(tmp_path):
    for name in ("m.ckpt", "m.PT", "m.safetensor", touched(tmp_path / "notes").name):
        with pytest.raises(Refused, match=r"only \.safetensors"):
            file_to_write(tmp_path / name, "usual.safetensors")
    assert file_to_write(tmp_path / "wan2.2", "a.safetensors") == tmp_path / "wan2.2/a.safetensors"


@pytest.mark.parametrize(
    ("model", "assignment", "is_refused"),
    [
        ("sdxl", "adapter.include=to_qq", True),
        ("sdxl", "adapter.include=down_blocks.0", True),
        ("sd15", "adapter.include=down_blocks.0", False),
        ("flux1-dev", "adapter.exclude=blocks", True),
        ("wan2.1-t2v-1.3b", r"adapter.include=blocks\.39", True),
        ("wan2.1-t2v-14b", r"adapter.include=blocks\.39", False),
    ],
)
def test_a_plan_checks_the_layer_filters(model, assignment, is_refused):
    layer = parse_assignments([f"model.source={model}", assignment])
    if is_refused:
        with pytest.raises(BadSetting, match="The layers have names like"):
            resolve_recipe(layer)
    else:
        assert resolve_recipe(layer)[1].adapter.include


def test_help_is_a_command(impasto):
    assert impasto("help", "resume").stdout == impasto("resume", "--help").stdout
    assert "Remember a folder" in impasto("help", "models", "add").stdout
    assert "Did you mean train?" in impasto("help", "trian", status=2).stderr


def test_the_commands_read_and_write_a_caption_extension(impasto, tmp_path):
    paint_sunsets(tmp_path, 2, ((64, 64),))
    first, second = sorted(tmp_path.glob("*.txt"))
    first.with_suffix(".tags").write_text("sun")
    second.unlink()
    before, option = first.read_bytes(), ("--caption-extension", "TAGS")
    impasto("captions", tmp_path, "add", "sea", *option)
    items = json.loads(impasto("scan", tmp_path, "--json", *option).stdout)["items"]
    assert [item["caption"] for item in items] == ["sun, sea", "sea"]
    assert (first.read_bytes(), second.exists()) == (before, False)
    said = impasto("scan", tmp_path, "--caption-extension", ".png", status=2).stderr
    assert "cannot hold captions" in said


@pytest.mark.parametrize("command", ["inspect", "convert"])
def test_a_folder_given_for_a_file_is_named_as_one(impasto, tmp_path, command):
    assert f"{tmp_path} is a folder." in impasto(command, tmp_path, status=2).stderr
