"""A malformed checkpoint is refused, and a malformed entry of a list is dropped."""

import json

import pytest

from impasto.runs import history
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.outputs.export import export_checkpoint
from impasto.runs.processes import queue
from impasto.settings.overrides import build_settings
from impasto_system.errors import Refused
from impasto_system.home import data_folder
from tests.support.malformed import cases, put
from tests.support.weight_files import (
    ABOUT,
    joined,
    parts_of,
)


@cases("change", {"rank": 0}, {"export_names": {}}, {"experts": ["a/b"]}, {"method": "embedding"})
def test_a_checkpoint(tmp_path, change):
    run, metadata = (
        RunFolder(tmp_path),
        {"impasto_format": "1", "impasto": json.dumps(ABOUT | change)},
    )
    content = joined(*parts_of({"a.down": [2, 6], "a.up": [12, 2]}, metadata))
    put(run.checkpoints / "step-000001.weights", content)
    with pytest.raises(Refused, match="do not match its description"):
        export_checkpoint(find_checkpoint(run), build_settings(), tmp_path / "a.safetensors")


def test_a_bad_entry_costs_no_other_run_its_place(tmp_path):
    run, bad = RunFolder(tmp_path), [7, None, "x" * 5000, {"run": 1}, {"run": str(tmp_path)}]
    run.config.touch()
    run.events.touch()
    for name, good in (("runs", str(tmp_path)), ("queue", {"run": str(tmp_path), "device": "cpu"})):
        put(data_folder() / f"{name}.json", json.dumps({"format": 1, "entries": [*bad, good]}))
    assert history.known_runs() == [run]
    with run.engine_lock():
        assert queue.places() == [queue.Place(run, "cpu", 0)]
