"""Coming back to a run after its folders have moved, in the real window."""

import pytest

from impasto.gui.state.preferences import load_preferences
from impasto.runs import history
from impasto.runs.checkpoints import kept_steps
from impasto.runs.folder import RunFolder
from impasto.runs.state import read_state
from impasto.settings.form import FolderForm, SettingsForm
from tests.support.window_steps import PATIENCE

pytestmark = pytest.mark.slow


def test_a_moved_run_is_found_relinked_and_trained_longer(
    open_window, remember, impasto, pictures, model, tmp_path
):
    quick = ["device.backend=cpu", "sample.every=0", "save.every=2", "train.schedule=cosine"]
    settings = [word for each in quick for word in ("--set", each)]
    places = "--model", model, "--data", pictures, "--out", tmp_path / "runs" / "cat"
    impasto("train", *places, "--steps", 6, "--trigger", "ohwx", *settings)
    (tmp_path / "runs").rename(tmp_path / "archive")
    moved = pictures.rename(tmp_path / "photos")
    for file in sorted(moved.glob("*.png"))[:4]:
        file.unlink()
    remember()
    window = open_window()
    window.click("Runs")
    window.click("Open runs…")
    window.give_path(tmp_path / "archive")
    window.see("Train longer")
    (run,) = history.known_runs()
    assert run == RunFolder(tmp_path / "archive" / "cat")

    window.choose("More", "Keep checkpoints…")
    window.choose("Step 6", "Step 2")
    window.click("Keep")
    window.see("Kept for good: step 2, .*")
    window.click("Close")
    window.click("Train longer")
    window.click("Go on")
    window.see(r"Where is sunsets\?")
    window.click("Locate…")
    window.give_path(moved)
    window.see(r"The run had 12 pictures and now has 8: 4 missing \(sunset-00000.png, .*")
    window.click("Go on without them")
    window.see("No comparing across the dashes. Changed at step 6: the data.*", PATIENCE)
    window.until(lambda: read_state(run).status == "finished", "the end", PATIENCE)
    assert {2, 6, 9} <= kept_steps(run)
    assert (run.settings().data.trigger, run.settings().data.folders[0].path) == ("ohwx", moved)
    window.choose("More", "Pictures trained on…")
    window.see("Trained on 8 pictures")


def test_the_runs_in_the_chosen_folder_are_listed_at_the_start(open_window, remember, tmp_path):
    run = RunFolder(tmp_path / "runs" / "from elsewhere")
    run.path.mkdir(parents=True)
    run.config.write_text("format = 1\n")
    run.events.touch()
    remember(runs_folder=tmp_path / "runs")
    window = open_window()
    window.click("Runs")
    window.see("from elsewhere")


def test_a_moved_folder_is_located_with_its_options(open_window, remember, pictures, tmp_path):
    old = tmp_path / "gone"
    options = {"repeats": "3", "trigger": "ohwx", "masks": str(old / "masks")}
    remember(draft=SettingsForm(folders=[FolderForm(path=str(old), options=options)]))
    window = open_window()
    window.see("The folder .*gone does not exist.*")
    window.click("Train")
    window.choose("Options", "Locate gone…")
    window.give_path(pictures)
    moved = FolderForm(path=str(pictures), options=options | {"masks": str(pictures / "masks")})
    window.until(lambda: load_preferences()[0].draft.folders == [moved], "the new place")
