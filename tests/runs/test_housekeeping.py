"""Renaming and deleting runs never costs a file that is not the run's own."""

import pytest

from impasto.dataset.synthetic import paint_sunsets
from impasto.runs import history
from impasto.runs.batches import is_batch, mark_batch
from impasto.runs.folder import RunFolder
from impasto.runs.housekeeping import delete_run, plan_deletion, rename_run
from impasto.runs.notes import read_notes, write_notes
from impasto.settings.config_file import write_config
from impasto.settings.overrides import changed
from impasto_system.errors import Refused
from impasto_system.files import partial_beside
from tests.support.variant_runs import record_variant


@pytest.fixture
def runs(home, tmp_path):
    paint_sunsets(tmp_path / "photos", 3, ((64, 64),))
    return [record_variant(tmp_path / name, tmp_path / "photos", 4) for name in ("cat", "dog")]


def files_in(folder):
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}


def continue_from(run, other):
    start = {"adapter": {"start": other.adapter(other.path.name)}}
    write_config(run.config, changed(run.settings(), start))


def test_a_deleted_run_leaves_nothing(runs):
    cat, dog = runs
    write_notes(cat, "too dark")
    delete_run(plan_deletion(cat), with_results=True)
    assert not cat.path.exists()
    assert history.RUN_PATHS.read() == [str(dog.path)]


def test_a_batch_goes_with_its_last_run(runs, tmp_path):
    mark_batch(batch := tmp_path / "batch")
    for run in [record_variant(batch / name, tmp_path / "photos", 4) for name in "ab"]:
        assert is_batch(batch)
        delete_run(plan_deletion(run), with_results=True)
    assert not batch.exists()


def test_only_the_runs_own_files_go(runs):
    cat, dog = runs
    others = {"notes.txt", "cat-best.safetensors", "samples/mine.png", "photos/config.toml"}
    for name in others:
        (cat.path / name).parent.mkdir(exist_ok=True)
        (cat.path / name).write_text("the user's")
    cat.judging.symlink_to(dog.samples)
    continue_from(dog, cat)
    before = files_in(dog.path)
    delete_run(plan_deletion(cat), with_results=True)
    assert files_in(cat.path) == others | {"cat.safetensors"}
    assert files_in(dog.path) == before


def test_folders_that_are_not_the_runs_own_stay(runs, tmp_path):
    cat = runs[0]
    (unfinished := partial_beside(cat.config)).mkdir()
    elsewhere = cat.samples.rename(tmp_path / "elsewhere")
    (elsewhere / "bench").mkdir()
    cat.samples.symlink_to(elsewhere, target_is_directory=True)
    delete_run(plan_deletion(cat), with_results=True)
    assert set(cat.path.iterdir()) == {unfinished, cat.samples}
    assert (elsewhere / "bench").is_dir()


def test_nothing_goes_that_was_not_named(runs):
    deletion = plan_deletion(cat := runs[0])
    (cat.checkpoints / "step-000040.weights").touch()
    with pytest.raises(Refused, match="changed meanwhile"):
        delete_run(deletion, with_results=True)
    assert all(file.exists() for files in deletion.files.values() for file in files)


def test_a_live_run_is_neither_renamed_nor_deleted(runs):
    cat = runs[0]
    with cat.engine_lock():
        with pytest.raises(Refused, match="is at work"):
            plan_deletion(cat)
        with pytest.raises(Refused, match="is at work"):
            rename_run(cat, "kitten")


@pytest.mark.parametrize("name", ["", "dog", "../cat", "a/b", "..", "photos"])
def test_a_bad_or_taken_name_is_refused(runs, name):
    with pytest.raises(Refused):
        rename_run(runs[0], name)
    assert history.known_runs() == runs[::-1]


def test_a_run_that_continues_a_renamed_one_follows(runs):
    cat, dog = runs
    continue_from(dog, cat)
    kitten = rename_run(cat, "kitten")
    assert history.known_runs() == [dog, kitten]
    assert dog.settings().adapter.start == kitten.adapter("cat")


def test_a_run_inside_a_renamed_one_follows_unless_it_is_at_work(runs, tmp_path):
    cat, dog = runs
    inner = record_variant(cat.path / "longer", tmp_path / "photos", 4)
    with inner.engine_lock(), pytest.raises(Refused, match="longer is at work"):
        rename_run(cat, "kitten")
    continue_from(inner, cat)
    kitten = rename_run(cat, "kitten")
    moved = RunFolder(kitten.path / "longer")
    assert set(history.known_runs()) == {kitten, moved, dog}
    assert moved.settings().adapter.start == kitten.adapter("cat")
    assert not cat.path.exists()


def test_damaged_notes_are_not_replaced(runs):
    (cat := runs[0]).notes.write_text('{"format": 1, "text": "half')
    for use in (read_notes, lambda run: write_notes(run, "new")):
        with pytest.raises(Refused, match="damaged"):
            use(cat)
    assert cat.notes.read_text().endswith("half")
