"""Projects and the movable folders, in the real window."""

import shutil

import pytest

from benchmarks.toyland.trial import MODEL, write_photos
from impasto.gui.state.preferences import load_preferences
from impasto.gui.state.workspace import Workspace
from impasto.projects.creating import create_project
from impasto.projects.project import Project, runs_of
from impasto.projects.work import Work
from impasto.runs.state import read_state
from impasto_system.home import cache_folder
from tests.support.malformed import put
from tests.support.recorded_runs import record_run
from tests.support.window.driver import PICTURE
from tests.support.window_steps import PATIENCE

pytestmark = pytest.mark.slow


def type_beside(window, label, text):
    place = window.see(label)
    window.click_at(place.x + 200, place.y)
    window.press("ctrl+a", "BackSpace")
    window.type(str(text))


def test_a_new_project_shares_nothing_with_the_default_one(
    open_window, remember, pictures, overrides, tmp_path
):
    old = record_run(tmp_path / "old-run", overrides, 2)
    remember(pictures, {"data.trigger": "zorb"})
    window = open_window()
    window.click("Test")
    window.see(".*old-run.*")
    window.click("Train")
    window.see("zorb")

    window.choose("Default project", "New project…")
    type_beside(window, "Place", tmp_path)
    window.click("Zip…")
    window.give_path(shutil.make_archive(tmp_path / "downloads" / "sunsets", "zip", pictures))
    window.click("Create")
    window.see("The project has no name.*")
    type_beside(window, "Name", "Dog")
    window.click("Create")
    window.see("12 pictures.*")
    project = Project(tmp_path / "Dog")
    assert project.read().train.folders[0].path == str(project.folder / "pictures" / "sunsets")
    for page in ("Train", "Test", "Runs"):
        window.click(page)
        window.see("Dog")
        assert not window.shown(".*(old-run|zorb).*")
    window.see("No runs yet")
    window.choose("This project", "All projects")
    window.see("old-run")

    # The folder is renamed under the open window, which has a change to save.
    moved = Project(project.folder.rename(tmp_path / "Hound"))
    window.click("Test")
    window.click("Base model and a photo.*")
    window.click("Locate…")
    window.give_path(moved.folder)
    window.see("Hound")
    window.until(lambda: not moved.read().bench.shows_base, "the change")
    assert (moved.read().train.values, project.folder.exists()) == ({}, False)

    window.choose("Hound", "Default project")
    window.click("Train")
    window.see("zorb")
    window.choose("Default project", "Save as a project…")
    type_beside(window, "Name", "Cat")
    window.click("Save")
    window.see("12 pictures.*")
    window.close()
    saved = Project(tmp_path / "Cat")
    assert [run.path for run in runs_of(saved)] == [saved.runs_folder / "old-run"]
    assert (
        saved.read().train.values == load_preferences()[0].draft.values == {"data.trigger": "zorb"}
    )
    assert (runs_of(None), load_preferences()[0].project) == ([old], saved.folder)


def test_a_moved_project_trains_on_in_its_new_place(open_window, remember, impasto, tmp_path):
    work, project = Work(), Project(tmp_path / "Toy")
    work.train.add_folder(write_photos(tmp_path / "photos", subject=1, count=4))
    work.train.values = {"model.source": str(MODEL), "data.resolution": "64", "train.steps": "2"}
    work.train.values |= {"device.backend": "cpu", "train.batch_size": "1", "validation.every": "0"}
    work.train.values |= {"sample.count": "1", "sample.steps": "2", "judge.model": "none"}
    create_project(project, work, copies_pictures=True)
    impasto("train", "--project", project.folder, "--trigger", "zorb")
    shutil.rmtree(tmp_path / "photos")
    moved = Project(project.folder.rename(tmp_path / "Moved"))

    remember(project=project.folder)
    window = open_window()
    window.see("The project Toy is no longer in .*")
    window.click("Locate…")
    window.give_path(moved.folder)
    window.see("4 pictures.*")
    window.until(lambda: len(window.shown(PICTURE)) >= 4, "thumbnails")
    window.click("Runs")
    window.click("Train longer")
    window.click("Go on")
    (run,) = runs_of(moved)
    window.until(lambda: read_state(run).is_active, "the start", PATIENCE)
    window.choose("Moved", "Default project")
    window.until(lambda: len(window.shown(r"Toy \(Moved\)")) == 2, "it in the sidebar and the list")
    window.see(r"Toy \(Moved\) has finished.", PATIENCE)
    state = read_state(run)
    assert (state.step, project.folder.exists()) == (3, False)
    assert not [notice for notice in state.notices if "changed" in notice.lower()]
    assert 3 in {sample.step for sample in state.samples.values()}


def test_lost_pictures_are_located_and_the_cache_is_moved(
    open_window, remember, pictures, overrides, tmp_path
):
    work, project = Work(), Project(tmp_path / "Cat")
    work.train.add_folder(pictures)
    create_project(project, work)
    run = record_run(project.runs_folder / "first", overrides, 2)
    moved = pictures.rename(tmp_path / "photos")
    put(cache_folder() / "encoded" / "latent", b"latent")
    remember(project=project.folder)
    window = open_window(HF_HOME=str(tmp_path / "hf"))
    window.click("Locate folder…")
    window.give_path(moved)
    window.see("12 pictures.*")
    window.until(lambda: run.settings().data.folders[0].path == moved, "the run to follow")

    window.click("System")
    window.see("Cached latents.*")
    move = window.shown("Move")[1]
    window.click_at(move.x, move.y)
    window.click("To another folder or drive…")
    window.give_path(tmp_path)
    window.click("Move the cache")
    window.see("The cache folder is now .*impasto-cache.")
    assert (tmp_path / "impasto-cache" / "encoded" / "latent").read_bytes() == b"latent"
    assert project.read().train.folders[0].path == str(moved)


def test_a_second_window_says_so_and_closes_over_a_dialog(open_window, remember, pictures):
    remember(pictures)
    first = Workspace()
    window = open_window()
    window.see("Impasto is open in another window.")
    first.work.train.set("data.trigger", "first")
    first.saver()()
    window.press("ctrl+n")
    window.see("New project")
    window.close()
    first.release()
    assert load_preferences()[0].draft.values == {"data.trigger": "first"}
