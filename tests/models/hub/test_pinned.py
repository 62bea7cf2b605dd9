"""The models that caption and judge, from a stand-in for Hugging Face on this machine."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from impasto.captioning.models import NOUNS, known_models
from impasto.models.hub.storage import pinned_revisions
from impasto.settings.schema import JudgeSettings
from tests.support.hub import (
    COMMIT,
    FILES,
    hub,  # noqa: F401
)

TAGGER = known_models("tags")["wd-vit"].hub_id
CALLS = {
    TAGGER: "find_model('tags', 'wd-vit', reporter).folder",
    JudgeSettings().model: f"fetch_judge_model({JudgeSettings().model!r}, reporter)",
}
FIND = """
import json
from impasto.captioning.fetch import find_model
from impasto.models.hub import pinned as revisions
from impasto.models.hub.pinned import fetch_judge_model
from impasto_system.progress import Cancelled, Noted

class Impatient(Noted):
    def progress(self, stage, done=0, total=None):
        if stage.startswith("Waiting"):
            raise Cancelled(stage)

reporter = Impatient()
{first}
try:
    print(json.dumps([str({call}), *reporter.notices]))
except Cancelled as cancelled:
    print(json.dumps([str(cancelled)]))
"""
each_model = pytest.mark.parametrize("hub_id", CALLS)


@pytest.fixture
def server(hub, monkeypatch):
    for name in ("model.onnx", "selected_tags.csv", "model.safetensors", "config.json"):
        monkeypatch.setitem(FILES, name, name.encode())
    return hub


def find(call, first=""):
    command = [sys.executable, "-c", FIND.format(call=call, first=first)]
    return json.loads(subprocess.check_output(command, timeout=120))


def test_every_model_that_is_known_by_name_is_pinned():
    known = {model.hub_id for kind in NOUNS for model in known_models(kind).values()}
    assert set(pinned_revisions()) == known | {JudgeSettings().model}
    assert all(re.fullmatch("[0-9a-f]{40}", commit) for commit in pinned_revisions().values())


@each_model
def test_the_pinned_revision_is_downloaded_once(server, hub_id):
    [folder] = find(CALLS[hub_id])
    assert Path(folder).name == pinned_revisions()[hub_id]
    assert not [path for path, _ in server.asked if "/main" in path]
    server.asked.clear()
    assert find(CALLS[hub_id]) == [folder]
    assert hub_id != TAGGER or find(f"find_model('tags', {TAGGER!r}, reporter).folder") == [folder]
    assert server.asked == []


@each_model
def test_a_copy_from_before_the_pin_is_used_with_no_network(server, hub_id):
    [folder] = find(CALLS[hub_id], first="revisions.pinned_revisions = dict")
    assert (Path(folder).parents[1] / "refs/main").read_text() == Path(folder).name == COMMIT
    server.asked.clear()
    assert find(CALLS[hub_id]) == [folder]
    assert server.asked == []


@each_model
def test_a_server_that_lacks_the_revision_gives_its_newest_with_a_notice(server, hub_id):
    server.has_history = False
    folder, notice = find(CALLS[hub_id])
    assert Path(folder).name == COMMIT
    assert pinned_revisions()[hub_id][:7] in notice


@each_model
def test_the_wait_for_a_busy_server_is_shown_and_can_be_cancelled(server, hub_id):
    server.busy = ("GET .*/resolve/", 600, 429, {"Retry-After": "600"})
    assert find(CALLS[hub_id]) == ["Waiting 600 s for 127.0.0.1, which is busy"]
    assert len(server.tries) == 1
