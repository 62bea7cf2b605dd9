"""The small files that Impasto keeps, and pip's and uv's, with any content."""

import os

import pytest

from impasto.dataset.editing.picture_lists import LEFT_OUT_LIST, SPLIT_LISTS
from impasto.dataset.folders.walk import PARTS_FILE
from impasto.dataset.media.parts import Crop
from impasto.dataset.synthetic import paint_sunsets
from impasto.gui.state import window_state
from impasto.gui.state.preferences import load_preferences, preferences_file, save_preferences
from impasto.machine.moving import whereabouts
from impasto.models import library
from impasto.models.hub import token
from impasto.projects.project import Project, recent_projects
from impasto.runs import history
from impasto.runs.change_log import read_changes
from impasto.runs.description import change_sentence
from impasto.runs.folder import RunFolder
from impasto.runs.notes import read_notes
from impasto.runs.processes import queue
from impasto_backends import tables
from impasto_backends.registry import recommend
from impasto_installers import mirrors
from impasto_system.errors import Refused
from impasto_system.home import cache_folder, data_folder, places
from tests.support.machines import FakeHost
from tests.support.malformed import DEEP, put
from tests.support.mutations import json_like, reworded, saved, survives, toml_like
from tests.support.parts import save
from tests.support.scans import scanned

PIP = """[global]
index-url = https://mirror.example/simple
extra-index-url = https://other.example/simple
find-links =
    wheels
    file:///absent/wheels
timeout = 60.5
proxy = http://proxy.example
"""


def survives_in(path, make, read, share=1.0):
    def write_and_read(content):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        read()

    survives(make, write_and_read, share)


def test_any_preferences():
    draft = {
        "purpose": "style",
        "folders": [{"path": "pictures", "options": {"repeats": "2"}}],
        "values": {"train.steps": "5", "sample.prompts": "a fox", "train.method": "lora"},
    }
    stored = {"format": 1, "theme": "dark", "scale_percent": 100, "runs_folder": "runs"}

    def read():
        preferences, _ = load_preferences()
        preferences.draft.problems()
        preferences.draft.get("train.beta2")
        assert not preferences.folder_for_runs().expanduser().is_file()
        save_preferences(preferences)
        assert load_preferences()[1] is None

    survives_in(preferences_file(), json_like(stored | {"draft": draft}, ["later"]), read)


def test_any_project(tmp_path):
    project = Project(tmp_path)
    folders = [{"path": "{project}/pictures", "options": {"masks": "{project}/masks"}}]
    train = {"folders": folders, "values": {"model.text_encoders": "/a\n{project}/b"}}
    bench = {"entries": [{"path": "{project}/runs/cat"}], "model": "sdxl"}

    def read():
        work = project.read()
        work.train.problems()
        project.save(work)
        project.read()

    survives_in(project.file, json_like({"format": 1, "train": train, "bench": bench}), read)


def test_any_list_of_projects(tmp_path):
    def read():
        assert not any(each.exists() for each in recent_projects())

    stored = {"format": 1, "entries": [str(tmp_path / "cat")]}
    survives_in(data_folder() / "projects.json", json_like(stored), read, share=0.3)


def test_any_record_of_a_move(tmp_path):
    def read():
        assert cache_folder().is_absolute()
        assert places().followed("/old/gone") == "/old/gone"
        assert whereabouts("cache").folder.is_absolute()

    stored = {"format": 1, "folder": str(tmp_path), "earlier": ["/old"], "is_unfinished": True}
    survives_in(data_folder() / "cache-folder.json", json_like(stored), read, share=0.3)


def test_deeply_nested_preferences_are_damaged():
    put(preferences_file(), DEEP)
    assert "was damaged" in load_preferences()[1]


def test_any_window_state():
    stored = {"format": 1, "frame": [10, 20, 900, 600], "scale": 1.5, "is_maximised": True}
    stored |= {"page": "runs", "places": {"Open": "art"}, "thumbnail_size": 88, "sample_size": 90}

    def read():
        state = window_state.load_window_state()
        assert all(len(str(place)) < 5000 for place in state.recent_places("Open"))
        window_state.save_window_state(state)
        assert window_state.load_window_state() == state

    survives_in(window_state.window_state_file(), json_like(stored), read, share=0.3)


def test_any_queue(tmp_path):
    run = RunFolder(tmp_path)
    run.config.touch()
    run.events.touch()
    entries = [{"run": str(tmp_path), "device": "cpu"}, {"run": "gone", "device": "cpu"}]

    def read():
        assert all(p.run == run and isinstance(p.device, str) for p in queue.places())

    with run.engine_lock():
        make = json_like({"format": 1, "entries": entries})
        survives_in(data_folder() / "queue.json", make, read, share=0.5)


def test_any_notes_and_changes(tmp_path):
    run = RunFolder(tmp_path)
    change = {"step": 4, "key": "train.learning_rate", "before": "0.001", "after": "0.01"}
    survives_in(
        run.notes, json_like({"format": 1, "text": "a"}), lambda: read_notes(run).strip(), 0.3
    )
    make = json_like({"format": 1, "changes": [change]})
    survives_in(run.changes, make, lambda: list(map(change_sentence, read_changes(run))), 0.3)


def test_any_list_of_runs(tmp_path):
    run = RunFolder(tmp_path)
    run.config.touch()
    run.events.touch()

    def read():
        history.remember(run)
        assert history.known_runs() == [run]

    survives_in(data_folder() / "runs.json", json_like({"format": 1, "entries": ["a", "b"]}), read)


def test_any_library(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read():
        folders = library.library_folders()
        assert all(folder.is_absolute() for folder in folders)
        assert library.files_in(each for each in folders if tmp_path in each.parents) == []

    stored = {"format": 1, "folders": [str(tmp_path / "a"), str(tmp_path / "b")]}
    survives_in(data_folder() / "library.json", json_like(stored), read)


def test_a_library_of_one_text_is_damaged():
    # Each letter would be taken for a folder, and "/" is the whole disk.
    put(data_folder() / "library.json", '{"format": 1, "folders": "/models"}')
    with pytest.raises(Refused, match="damaged"):
        library.library_folders()


def test_any_list_of_pictures_left_out(tmp_path):
    def read():
        assert all(isinstance(name, str) for name in LEFT_OUT_LIST.read(tmp_path))

    survives_in(
        tmp_path / LEFT_OUT_LIST.file_name, json_like({"format": 1, "pictures": ["a.png"]}), read
    )


def test_any_list_of_crops_and_cuts(tmp_path):
    (picture,) = paint_sunsets(tmp_path, 1, ((64, 64),))
    crop = {"box": [0, 0, 40, 40], "source_size": [64, 64], "rotate": 90, "number": 1}
    cut = {"start": 0.5, "end": 2, "source_seconds": 3, "number": 2, "source_digest": "ab"}

    def read():
        for item in scanned(tmp_path).usable:
            assert item.read().size == item.size
        save(picture, Crop((8, 8, 48, 48), (64, 64)))

    stored = {"format": 1, "files": {picture.name: [crop, cut], "gone.mp4": [cut]}}
    survives_in(tmp_path / PARTS_FILE, json_like(stored), read, share=0.5)


def test_any_list_of_held_out_pictures(tmp_path):
    def read():
        for name, choice in SPLIT_LISTS.read(tmp_path).items():
            assert isinstance(name, str)
            assert choice in ("hold_out", "always_train")

    stored = {"format": 1, "hold_out": ["a.png", "b.png"], "always_train": ["c.png"]}
    survives_in(tmp_path / SPLIT_LISTS.file_name, json_like(stored), read)


def test_any_token_file():
    def read():
        # It goes into an HTTP header.
        assert (token.stored_token() or "hf_").isascii()
        assert (token.stored_token() or "hf_").isprintable()

    survives_in(token.token_file(), json_like({"format": 1, "token": "hf_made_up_1"}), read)


def test_a_token_of_two_lines_is_not_used():
    put(token.token_file(), '{"format": 1, "token": "a\\nb"}')
    assert token.stored_token() is None


def test_any_hardware_table():
    host = FakeHost().with_amdgpu(0x1234, None, 16)
    row = {"ids": ["1234"], "wheels": ["rocm"], "runs_as": "gfx1100", "integrated": False}
    own = {"format": 1, "preferences": {"arch": "gfx1100"}, "amd": {"gfx1199": row}}

    def read():
        assert recommend(host)[-1].backend == "cpu"

    survives_in(tables.user_file(host), toml_like(own, ["zluda", "wheels", "python"]), read)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("pip.conf", lambda dice: saved(dice, reworded(dice, PIP))),
        ("uv.toml", toml_like({"find-links": ["a"], "no-index": True, "pip": {"index-url": "b"}})),
    ],
)
def test_any_settings_of_pip_and_uv(tmp_path, monkeypatch, name, make):
    monkeypatch.setattr(mirrors, "_pip_files", lambda _: [tmp_path / "pip.conf"])

    def read():
        variables = mirrors.read_mirrors({"UV_CONFIG_FILE": str(tmp_path / "uv.toml")}).variables
        # They become a child's environment.
        assert all(b"\0" not in os.fsencode(value) for value in variables.values())

    survives_in(tmp_path / name, make, read)
