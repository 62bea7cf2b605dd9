"""Nothing is sent anywhere, and nothing is run through a shell."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from impasto.models.hub.pinned import fetch_judge_model
from impasto.settings.schema import JudgeSettings
from impasto_system.progress import SILENT
from tests.support.random_captioners import save_tagger
from tests.support.watchful import Watch

pytestmark = pytest.mark.heavy


@pytest.fixture
def watch(tmp_path_factory, monkeypatch):
    return Watch(tmp_path_factory.mktemp("watch"), monkeypatch)


@pytest.mark.parametrize(
    ("code", "event"),
    [
        ("import socket; socket.socket().connect(('127.0.0.1', 1))", "socket.connect"),
        ("import subprocess; subprocess.run('exit', shell=True)", "subprocess.Popen"),
        ("import onnxruntime", "import"),
    ],
)
def test_the_watch_sees_what_it_is_for(watch, code, event):
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode
    assert [line.split()[0] for line in watch.lines("refused")] == [event]


@pytest.mark.slow
def test_work_on_local_files_uses_no_network(impasto, job, watch, tmp_path, home):
    pictures, run = tmp_path / "my pictures", tmp_path / "run"
    tagger = save_tagger(tmp_path / "tagger")
    busy = ["train.steps=1", "data.resolution=64", "sample.every=1", "sample.steps=1"]
    # It is downloaded once, by the first run that is judged.
    downloaded = fetch_judge_model(JudgeSettings().model, SILENT).parents[1]
    shutil.copytree(downloaded, Path(os.environ["HF_HOME"], "hub", downloaded.name))
    impasto("scan", pictures)
    impasto("caption", pictures, "--captioner", "tags", "--model", tagger, "--append")
    impasto("train", *job("run", *busy, "log.tensorboard=true", family="sd15"))
    impasto("export", run)
    impasto("plan", "--model", "flux1-dev", "--vram", "24", "--ram", "64")
    impasto("doctor")
    assert watch.lines("started") >= {"impasto", "impasto.captioning", "impasto.engine"}
    assert watch.lines("refused") == set()

    # All that these left in the cache is known there by its name.
    listed = json.loads(impasto("cache", "--json").stdout)["parts"]
    assert {part["name"] for part in listed if part["bytes"]} >= {"encoded", "scans", "undo"}
    impasto("cache", "clear")
    assert [file for file in (home / "cache").rglob("*") if file.is_file()] == []
