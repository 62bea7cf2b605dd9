"""What earlier releases stored still opens, and means the same. `record.py` wrote it."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from impasto import __version__
from impasto.dataset.editing.picture_lists import LEFT_OUT_LIST
from impasto.gui.state.preferences import load_preferences
from impasto.models.library import library_folders
from impasto.planning.resolve import resolve
from impasto.runs import events
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.outputs.export import export_checkpoint
from impasto.runs.state import read_state
from impasto.runs.summary import summarise_runs
from impasto.settings.config_file import read_config
from impasto.settings.overrides import as_overrides, build_settings, merge
from impasto.settings.presets import saved_presets


def assert_same_adapter(ours, theirs, within=0):
    ours, theirs = load_file(ours), load_file(theirs)
    assert ours.keys() == theirs.keys()
    apart, size = (
        np.linalg.norm(np.concatenate([value.ravel() for value in values]))
        for values in ([ours[name] - theirs[name] for name in ours], theirs.values())
    )
    assert apart <= within * size


def test_this_release_is_recorded():
    assert Path(__file__).with_name(__version__).is_dir(), "Run tests/released/record.py."


def test_every_event_is_read_and_keeps_its_type(stored):
    lines = (stored / "run/events.jsonl").read_bytes().splitlines()
    rewritten = [events.encode(events.decode(line)) for line in lines]
    for then, now in zip(lines, rewritten, strict=True):
        assert json.loads(then).items() <= json.loads(now).items()


def test_the_config_gives_the_run_that_it_gave(stored):
    then = tomllib.loads((stored / "run/config.toml").read_text("utf-8"))
    job = resolve(read_config(stored / "config.toml"))
    now = as_overrides(job.settings)
    assert (job.model.path, job.settings.data.folders[0].path) == (
        stored / "model",
        stored / "pictures",
    )
    # The one default that has changed: a run waits for room, where it gave up after a minute.
    assert (then["save"].pop("retry_seconds"), job.settings.save.retry_seconds) == (60, None)
    assert RunFolder(stored / "run").settings().save.retry_seconds is None
    for table in ("adapter", "train", "noise", "validation", "sample", "save"):
        assert merge(now, then)[table] == now[table]
    assert LEFT_OUT_LIST.read(stored / "pictures").keys() == {"sunset-00005.png"}


def test_the_settings_and_lists_are_read(stored):
    preferences, problem = load_preferences()
    assert (preferences.theme, preferences.scale_percent, problem) == ("light", 150, None)
    assert preferences.folder_for_runs() == stored
    draft = build_settings(preferences.draft.overrides())
    assert (draft.train.learning_rate, draft.data.folders[0].path) == (2e-4, stored / "pictures")
    assert [build_settings(read_config(path)).adapter.rank for path in saved_presets()] == [2]
    assert library_folders() == [stored / "model"]
    (seen,) = summarise_runs()
    assert (seen.run.path, seen.state.status, seen.state.step, seen.total) == (
        stored / "run",
        "paused",
        4,
        8,
    )


def test_the_paused_run_is_exported_as_it_was(stored):
    run = RunFolder(stored / "run")
    export_checkpoint(find_checkpoint(run), run.settings(), stored / "now.safetensors")
    assert_same_adapter(stored / "now.safetensors", stored / "expected/paused.safetensors")


@pytest.mark.slow
def test_the_paused_run_ends_where_its_own_release_took_it(stored, impasto):
    import torch

    run = RunFolder(stored / "run")
    before = read_state(run)
    impasto("resume", run.path)
    after = read_state(run)
    assert (after.status, list(after.losses)) == ("finished", list(range(1, 9)))
    assert before.losses.items() < after.losses.items()
    assert run.events.read_text("utf-8").count('"type": "step"') == 8
    assert not [notice for notice in after.notices if "afresh" in notice or "changed" in notice]

    noise = json.loads((stored / "expected/noise.json").read_bytes())
    if not np.allclose(torch.randn(32, generator=torch.manual_seed(0)), noise, atol=1e-4):
        pytest.skip("It resumed, but this torch draws other noise, so its weights must differ.")
    assert_same_adapter(run.adapter("sunsets"), stored / "expected/finished.safetensors", 1e-3)
