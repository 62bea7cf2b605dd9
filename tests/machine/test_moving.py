"""Moving the folders of models and of the cache."""

import contextlib
import shutil
from pathlib import Path

import pytest

from impasto.dataset.synthetic import paint_sunsets
from impasto.machine import moving
from impasto.machine.folder_users import using_folders
from impasto.machine.moving import move_folder, whereabouts
from impasto.models.hub import download, storage
from impasto.runs.starting.relinking import missing_paths
from impasto_system import copying
from impasto_system.errors import Refused
from impasto_system.home import cache_folder, usual_cache_folder
from impasto_system.progress import SILENT, Cancelled, Silent
from tests.support.malformed import put
from tests.support.model_files import go_offline
from tests.support.recorded_runs import record_run

HUB_ID, COMMIT = "owner/tiny", "a" * 40


class Impatient(Silent):
    def progress(self, stage, done=0, total=None):
        if total and done > total / 2:
            raise Cancelled


@pytest.fixture
def drive(tmp_path, monkeypatch):
    """A folder to which nothing can be linked, as on another drive."""
    monkeypatch.setattr(copying, "_link", lambda *_: False)
    (tmp_path / "drive").mkdir()
    return tmp_path / "drive"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A run that names a downloaded model by its path. Another program has a model there too."""
    go_offline(monkeypatch, hub := tmp_path / "hub")
    repository = hub / storage.repository_name(HUB_ID)
    snapshot = repository / "snapshots" / COMMIT
    shutil.copytree(Path(__file__).parents[1] / "released" / "0.1.0" / "model", snapshot)
    put(repository / "refs" / "main", COMMIT.encode())
    (repository / "blobs").mkdir()
    for number, file in enumerate(list(copying.files_at(snapshot))):
        file.symlink_to(file.rename(repository / "blobs" / str(number)))
    put(hub / "models--other--chat" / "snapshots" / COMMIT / "weights", b"theirs")
    paint_sunsets(tmp_path / "pictures", 4, ((32, 32),))
    layer = {"model": {"source": str(snapshot)}, "data": {"folders": [str(tmp_path / "pictures")]}}
    return record_run(tmp_path / "run", layer, 2)


def digests():
    return download.fetch_description(HUB_ID).weight_digests()


def test_the_models_move_there_and_back_and_a_run_follows(run, drive, tmp_path):
    before = digests()
    for chosen, folder in [(drive, drive / "impasto-models"), (None, tmp_path / "hub")]:
        assert move_folder("models", chosen, SILENT) == storage.models_folder() == folder
        assert Path(run.settings().model.source).is_relative_to(folder)
        assert (digests(), missing_paths(run)) == (before, [])
        assert len(list(tmp_path.rglob("*.safetensors"))) == 1
        assert not list(tmp_path.rglob("blobs/*"))
        assert (tmp_path / "hub/models--other--chat/snapshots" / COMMIT / "weights").exists()
    assert not list(drive.iterdir())


def test_a_move_that_is_interrupted_at_either_stage_is_finished(run, drive, tmp_path, monkeypatch):
    def killed(folder, repositories):
        shutil.rmtree(repositories[0] / "blobs")
        raise Cancelled

    before = digests()
    with pytest.raises(Cancelled):
        move_folder("models", drive, Impatient())
    assert (storage.models_folder(), digests()) == (tmp_path / "hub", before)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "delete_repositories", killed)
        with pytest.raises(Cancelled):
            move_folder("models", drive, SILENT)
    assert (digests(), missing_paths(run)) == (before, [])
    assert whereabouts("models").left_behind == tmp_path / "hub"
    move_folder("models", drive, SILENT)
    assert (whereabouts("models").warning, digests()) == ("", before)
    assert [each.name for each in (tmp_path / "hub").iterdir()] == ["models--other--chat"]


def test_an_unplugged_drive_is_named_and_may_come_back_elsewhere(run, drive, tmp_path):
    put(cache_folder() / "encoded" / "latent", b"latent")
    for what in ("models", "cache"):
        move_folder(what, drive, SILENT)
    other_letter = drive.rename(tmp_path / "other")
    assert cache_folder() == usual_cache_folder()
    with pytest.raises(Refused, match=r"The folder of models, .*, is not there"):
        digests()
    assert not drive.exists()
    for what in ("models", "cache"):
        move_folder(what, other_letter, SILENT)
    assert (bool(digests()), missing_paths(run)) == (True, [])
    assert (cache_folder() / "encoded" / "latent").read_bytes() == b"latent"


def test_the_cache_moves_without_what_records_its_own_path(drive):
    for name in ("encoded/a/b", "workarounds.json", "compiled/kernel"):
        put(cache_folder() / name, b"1")
    move_folder("cache", drive, SILENT)
    files = [file.relative_to(drive).as_posix() for file in copying.files_at(drive)]
    assert files == ["impasto-cache/encoded/a/b", "impasto-cache/workarounds.json"]
    assert (cache_folder(), list(usual_cache_folder().iterdir())) == (drive / "impasto-cache", [])


def test_refusals_leave_all_in_place(run, drive, tmp_path, monkeypatch):
    def refused(why, chosen, meanwhile=None):
        with meanwhile or contextlib.nullcontext(), pytest.raises(Refused, match=why):
            move_folder("models", chosen, SILENT)
        assert (storage.models_folder(), missing_paths(run)) == (tmp_path / "hub", [])

    refused("The run run is using the models folder", drive, run.engine_lock())
    refused("captions or masks is using the models folder", drive, using_folders("captioning"))
    refused("already", None)
    refused("is inside", tmp_path / "hub")
    refused("There is no folder", tmp_path / "typo")
    monkeypatch.setattr(moving, "_is_on_one_drive", lambda *_: False)
    monkeypatch.setattr(copying, "free_bytes", lambda _: 10)
    refused("That needs", drive)
