"""Captions, names and paths stay text wherever they go."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from impasto.cli.terminal import err, out
from impasto.models.lookup import describe_model
from impasto.runs.folder import RunFolder, file_name
from impasto.settings.config_file import read_config
from impasto.settings.overrides import BadSetting, build_settings
from impasto.settings.schema import ModelSettings
from impasto_system.actions import action
from impasto_system.errors import Refused
from tests.support.pictures import put

pytestmark = pytest.mark.heavy

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs names that Windows refuses")
AWKWARD = "-n [red]x[b] :smile: {0} {name} %s $HOME $(true) `true` (a+ [a-z] it's #; 猫"
ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b31m\x7f\rover"
SHOWN = r"\x1b]0;title\x07\x1b[2J\x9b31m\x7f\x0dover"


@pytest.mark.parametrize("console", [out, err])
def test_the_terminal_is_given_neither_markup_nor_control_characters(console, capsys):
    console.print(f"[/b]{AWKWARD}\r\n{ESCAPES}")
    assert "".join(capsys.readouterr()) == f"[/b]{AWKWARD}\n{SHOWN}\n"


@posix_only
def test_names_and_metadata_from_others_are_only_shown(impasto, tmp_path):
    put(tmp_path / f"{ESCAPES}.png", b"")
    assert f"{SHOWN}.png: " in impasto("scan", tmp_path).stdout
    assert (
        json.loads(impasto("scan", tmp_path, "--json").stdout)["items"][0]["path"][:-4] == ESCAPES
    )
    shapes = {"down": (1, 4), "up": (4, 1)}
    lora = {f"lora_unet_x.lora_{n}.weight": np.ones(shape, "f4") for n, shape in shapes.items()}
    save_file(lora, tmp_path / "a.safetensors", {"modelspec.trigger_phrase": ESCAPES})
    assert SHOWN in impasto("inspect", tmp_path / "a.safetensors").stdout


@posix_only
@pytest.mark.parametrize("name", ["a b", "it's", "a&b", "[1]", "$HOME", "`a`", 'a"b', "a\\b", "a!"])
def test_a_command_that_is_suggested_can_be_pasted(name):
    line = str(action("go on", "resume", Path("/runs", name))).partition("`")[2].removesuffix("`.")
    assert shlex.split(line) == ["impasto", "resume", f"/runs/{name}"]
    # Only single quotes keep a shell from expanding these.
    assert line.endswith("'") or (line.endswith('"') and not re.search("[$`!]", name))


@pytest.mark.parametrize("name", ["..", "../up", "a/b", "..\\up", "C:x", "a\0", "猫" * 80])
def test_a_name_that_is_a_path_or_too_long_is_refused_or_made_plain(name):
    with pytest.raises(BadSetting, match=r"save\.name"):
        build_settings({"save": {"name": name}})
    plain = file_name(name)
    assert build_settings({"save": {"name": plain}}).save.name == Path(plain).name == plain


@pytest.mark.parametrize("name", ["con", "NUL", "aux.v2", "com1"])
def test_a_name_that_windows_takes_for_a_device_is_not_used_there(name, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(BadSetting, match="device"):
        build_settings({"save": {"name": name}})
    assert build_settings({"save": {"name": file_name(name)}}).save.name == f"_{name}"


@pytest.mark.parametrize("name", ["../../up", "/abs/up", "..\\up"])
def test_an_imported_name_never_leads_out_of_the_run(impasto, tmp_path, name):
    config = tmp_path / "kohya.json"
    config.write_text(json.dumps({"network_dim": 8, "sdxl": True, "output_name": name}))
    assert "output_name" in impasto("import", config, "--out", tmp_path / "config.toml").stdout
    assert build_settings(read_config(tmp_path / "config.toml")).save.name is None


@pytest.mark.parametrize("shard", ["../../other.safetensors", "/other", "..\\other", "C:other"])
def test_an_index_of_shards_never_leads_out_of_the_model(tiny_model, tmp_path, shard):
    model = shutil.copytree(tiny_model("sd15"), tmp_path / "model")
    whole = model / "text_encoder/model.safetensors"
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    for name in shards:
        shutil.copy(whole, whole.with_name(name))
    index = whole.rename(whole.with_name("model.safetensors.index.json"))
    index.write_text(json.dumps({"weight_map": {"a": shards[0], "b": shards[1]}}))
    describe_model(str(model), ModelSettings())
    index.write_text(json.dumps({"weight_map": {"a": shards[0], "b": shard}}))
    with pytest.raises(Refused, match="names a file outside its folder"):
        describe_model(str(model), ModelSettings())


@pytest.mark.skipif(sys.platform != "linux", reason="needs names that are not Unicode")
def test_what_a_config_cannot_hold_is_refused_before_anything_is_written(impasto, job, tmp_path):
    latin = os.fsdecode(b"caf\xe9")
    put(tmp_path / latin / "a.png")
    for key, value in (("data.folders", tmp_path / latin), ("data.trigger", latin)):
        said = impasto("train", *job("run", f"{key}={value}"), status=2).stderr
        assert f"{key} holds" in said
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_whole_run_keeps_awkward_text_as_it_is(impasto, job, tmp_path):
    pictures = (tmp_path / "my pictures").rename(tmp_path / f"{AWKWARD} set")
    prompt = f'[trigger] ../.. \\1 """ {ESCAPES}'
    busy = ["train.steps=1", "data.resolution=64", "sample.every=1", "sample.steps=1"]
    busy += [f"data.folders={pictures}", f"sample.prompts={prompt}", "log.tensorboard=true"]
    # "auto" is also the word that leaves a setting to Impasto.
    arguments = job(f"{AWKWARD}/auto", *busy, f"data.trigger={AWKWARD}", family="sd15")
    run = RunFolder(tmp_path / AWKWARD / "auto")
    assert f"Adapter: {run.adapter('auto')}" in impasto("train", *arguments).stdout

    settings = run.settings()
    assert (settings.data.trigger, settings.sample.prompts) == (AWKWARD, (prompt,))
    assert settings.data.folders[0].path == pictures
    events = [json.loads(line) for line in run.events.read_bytes().splitlines()]
    samples = [event for event in events if event["type"] == "sample"]
    assert {sample["prompt"] for sample in samples} == {prompt.replace("[trigger]", AWKWARD)}
    assert {sample["file"] for sample in samples} < {file.name for file in run.samples.iterdir()}
    with safe_open(run.adapter("auto"), "numpy") as file:
        metadata = file.metadata()
    assert metadata["modelspec.trigger_phrase"] == AWKWARD
    assert json.loads(metadata["ss_tag_frequency"]) == {f"1_{AWKWARD}": {AWKWARD: 1}}
    (log,) = (run.path / "tensorboard").iterdir()
    tags = EventAccumulator(str(log.rename(tmp_path / log.name))).Reload().Tags()["images"]
    assert tags
    assert all(re.fullmatch("samples/[a-z0-9-]+", tag) for tag in tags)
