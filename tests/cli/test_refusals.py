"""Bad input: status 2, one message with a remedy, and nothing written."""

import json
import shutil
import sys

import pytest

from impasto.cli.main import main

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize(
    ("assignment", "words"),
    [
        ("train.step=5", "Did you mean train.steps?"),
        ("train.steps=0", "train.steps cannot be"),
        ("train.learning_rate=fast", "train.learning_rate cannot be"),
        ("noise.shift=3", "does not apply to DDPM"),
        ("train.cycles=5", "does nothing unless train.schedule is cosine_restarts"),
        ("sample.width=50", "multiple of"),
        ("model.zero_terminal_snr=true", "predicts v"),
        ("model.source=no such model", "was not found"),
        ("model.source=flux", "Did you mean flux1-dev?"),
        ("device.backend=voodoo", "voodoo"),
        ("validation.pictures=99", "nothing to train on"),
    ],
)
def test_a_bad_setting(impasto, job, tmp_path, assignment, words):
    assert words in impasto("train", *job("run", assignment), status=2).stderr
    assert not (tmp_path / "run").exists()


def test_another_trainers_config_is_pointed_to_the_importer(impasto, tmp_path):
    config = tmp_path / "kohya.json"
    config.write_text(json.dumps({"network_dim": 8, "multi_gpu": True, "sdxl": True}))
    assert "impasto import" in impasto("train", config, status=2).stderr
    assert "device.gpus" in impasto("import", config, "--out", tmp_path / "ours.toml").stdout


def test_no_usable_picture(impasto, job, tmp_path):
    for picture in (tmp_path / "my pictures").glob("*.png"):
        picture.write_bytes(b"")
    said = impasto("train", *job("run"), "--json", status=2)
    assert "No picture" in json.loads(said.stdout)["error"]["cause"]
    assert not (tmp_path / "run").exists()


def test_an_output_folder_that_cannot_be_used(impasto, job, tmp_path):
    (tmp_path / "file").write_text("mine")
    assert "Cannot write" in impasto("train", *job("file/run"), status=2).stderr
    assert "folder of pictures" in impasto("train", *job("my pictures"), status=2).stderr
    for name in ("config.toml", "old.safetensors"):
        shutil.rmtree(tmp_path / "old", ignore_errors=True)
        (tmp_path / "old").mkdir()
        (tmp_path / "old" / name).write_text("mine")
        assert "will not overwrite" in impasto("train", *job("old"), status=2).stderr
        assert [file.read_text() for file in (tmp_path / "old").iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("unet/diffusion_pytorch_model.safetensors", "version https://git-lfs", "Git LFS"),
        ("unet/config.json", "{", "is damaged"),
        ("unet/config.json", '{"in_channels": 9}', "inpainting"),
        ("model_index.json", '{"_class_name": "OtherPipeline"}', "cannot train"),
        ("scheduler/scheduler_config.json", '{"_class_name": "EDMEulerScheduler"}', "other noise"),
        ("tokenizer/vocab.json", None, "no vocabulary"),
    ],
)
def test_a_broken_model(impasto, job, tiny_model, tmp_path, file, content, words):
    model = shutil.copytree(tiny_model("sd15"), tmp_path / "model")
    (model / file).unlink() if content is None else (model / file).write_text(content)
    assert words in impasto("train", *job("run", f"model.source={model}"), status=2).stderr


@pytest.mark.parametrize("command", ["pause", "stop", "resume", "status", "sample", "export"])
def test_a_folder_that_is_no_run(impasto, tmp_path, command):
    assert "is not a run folder" in impasto(command, tmp_path, status=2).stderr


@pytest.mark.skipif(sys.platform == "win32", reason="Windows takes these for paths that are gone")
@pytest.mark.parametrize("path", ["x" * 300, "~no-such-user/run", "loop/run"])
def test_a_path_on_which_the_system_fails(monkeypatch, capsys, tmp_path, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    monkeypatch.setattr(sys, "argv", ["impasto", "export", path])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert capsys.readouterr().err.startswith("Error: ")
