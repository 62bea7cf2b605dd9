"""What a later release stored is refused with the remedy, and stays as it is."""

import re
import shutil

import pytest

from impasto.dataset.editing import journal
from impasto.dataset.editing.picture_lists import leave_out
from impasto.gui.state.preferences import load_preferences, preferences_file, save_preferences
from impasto.models import library
from impasto.models.hub import token
from impasto.runs import history
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.processes import launch, queue
from impasto.runs.starting.start import start_sampling, start_training
from impasto.settings.config_file import read_config
from impasto_backends import tables
from impasto_installers.environments import current_environment
from impasto_system.errors import Refused
from tests.support.machines import FakeHost

CHECKPOINT = "run/checkpoints/step-000004.weights"
NOT_RECORDED = {
    "home/queue.json": '{"format": 1, "entries": []}',
    "home/huggingface-token.json": '{"format": 1, "token": "hf_made_up_1"}',
    "home/hardware.toml": "format = 1\n",
    "home/environments/cpu.json": '{"format": 1}',
}


def train(folder):
    start_training(RunFolder(folder / "new"), read_config(folder / "config.toml"))


def resume(folder):
    start_training(RunFolder(folder / "run"), {"train": {"steps": 20}}, resume=True)


def start_over(folder):
    start_training(RunFolder(folder / "run"), read_config(folder / "config.toml"))


def sample(folder):
    start_sampling(RunFolder(folder / "run"))


def name_a_card(_):
    tables.save_preferences(FakeHost(preferences={"arch": "gfx1100"}))


USES = {
    "a config": ("config.toml", train),
    "a run's config, resuming": ("run/config.toml", resume),
    "a run's config, sampling": ("run/config.toml", sample),
    "a run's choices": ("run/choices.toml", resume),
    "events, resuming": ("run/events.jsonl", resume),
    "events, sampling": ("run/events.jsonl", sample),
    "a checkpoint, resuming": (CHECKPOINT, resume),
    "a checkpoint, exporting": (CHECKPOINT, lambda at: find_checkpoint(RunFolder(at / "run"))),
    "the left out, training": ("pictures/impasto-left-out.json", train),
    "the left out, adding": (
        "pictures/impasto-left-out.json",
        lambda at: leave_out(at / "pictures", ["sunset-00000.png"]),
    ),
    "the runs, resuming": ("home/runs.json", resume),
    "the runs, removing": ("home/runs.json", lambda at: history.forget(RunFolder(at / "run"))),
    "the queue": ("home/queue.json", lambda _: queue.places()),
    "the library": ("home/library.json", lambda at: library.add_folder(at / "pictures")),
    "the token": ("home/huggingface-token.json", lambda _: token.store_token("hf_made_up_2")),
    "the hardware table": ("home/hardware.toml", name_a_card),
    "an environment": ("home/environments/cpu.json", lambda _: current_environment("cpu")),
}


@pytest.fixture(autouse=True)
def no_engine(monkeypatch):
    monkeypatch.setattr(launch, "_spawn", lambda *_: pytest.fail("An engine was started."))


def make_later(file):
    """In as many bytes, as a checkpoint's header has a length."""
    content, count = re.subn(rb'(format"?(?: = |: |:"))\d', rb"\g<1>9", file.read_bytes())
    assert count == 1
    file.write_bytes(content)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {file: file.read_bytes() for file in files if folder / "home/cache" not in file.parents}


def assert_refused(use, folder):
    before = contents(folder)
    with pytest.raises(Refused, match=r"has format 9, .* Update Impasto"):
        use(folder)
    assert contents(folder) == before


@pytest.mark.parametrize("case", USES)
def test_a_stored_file(stored, case):
    name, use = USES[case]
    if name in NOT_RECORDED:
        (stored / name).parent.mkdir(exist_ok=True)
        (stored / name).write_text(NOT_RECORDED[name])
    make_later(stored / name)
    assert_refused(use, stored)


@pytest.mark.parametrize("name", ["config.toml", "events.jsonl"])
def test_a_run_with_no_save_that_we_know_is_not_started_over(stored, name):
    shutil.move(stored / "run/checkpoints", stored / "run/saves")
    make_later(stored / "run" / name)
    assert_refused(start_over, stored)


def test_the_undo_history(stored):
    leave_out(stored / "pictures", ["sunset-00000.png"])
    make_later(*(stored / "home").rglob("*.jsonl"))
    assert_refused(lambda at: journal.undo(at / "pictures"), stored)


def test_the_window_opens_all_the_same_and_keeps_its_settings_aside(stored):
    make_later(preferences_file())
    theirs = preferences_file().read_bytes()
    preferences, problem = load_preferences()
    save_preferences(preferences)
    (aside,) = (file for file, content in contents(stored).items() if content == theirs)
    assert "a newer Impasto" in problem
    assert f"It is kept as {aside}." in problem
