"""Closing or restyling the real window while it is asking or at work."""

import signal
from functools import partial

import pytest

from impasto.dataset.editing import bulk
from impasto.dataset.editing.tags import add_tag
from impasto.gui.state.preferences import load_preferences
from impasto.settings.data import DataFolder
from impasto.settings.form import FolderForm, SettingsForm
from tests.support.pictures import contents
from tests.support.random_captioners import save_pictures
from tests.support.window.driver import WINDOW_SCRIPTS

pytestmark = pytest.mark.heavy


@pytest.fixture
def open_stalling(open_window, home):
    yield partial(open_window, script=WINDOW_SCRIPTS / "observed_undo.py")
    # A worker that still waits would keep the window's pipes open.
    (home / "go-on").touch()


def test_an_undo_is_finished_in_every_folder_first(open_stalling, remember, home, tmp_path):
    roots = [save_pictures(tmp_path / "data" / name, a="red") for name in ("one", "two")]
    before = contents(tmp_path / "data")
    bulk.edit_all(partial(add_tag, "x"), {DataFolder(path=root): ["a.png"] for root in roots})
    remember(draft=SettingsForm(folders=[FolderForm(path=str(r)) for r in roots]), theme="dark")
    window = open_stalling()
    window.click("Undo")
    window.see("It changed 2 files in one, two .*")
    window.click("Undo it")
    window.until((home / "stalled").exists, "undo")
    window.click("System")
    window.click("Light")
    window.see("Impasto is at work.*")
    window.press("ctrl+q")
    window.see("Impasto closes as soon as .*")
    (home / "go-on").touch()
    assert window.process.wait(30) == 0
    assert contents(tmp_path / "data") == before
    assert load_preferences()[0].theme == "dark"


def test_a_declined_theme_or_scale_is_not_saved(open_stalling, remember, home, pictures):
    remember(pictures, theme="dark")
    window = open_stalling()
    window.see("12 pictures in .*")
    window.choose("Captions", "Add a tag…")
    window.see("Put it first")
    window.type("x")
    window.press("Return")
    window.until((home / "stalled").exists, "edit")
    window.click("System")
    for change in (partial(window.click, "Light"), partial(window.choose, "Scale: .*", "125 %")):
        change()
        window.see("Stop the work on your pictures.")
        window.click("Cancel")
    (home / "go-on").touch()
    window.click("Data")
    window.see(".*changed 12 captions.")
    window.close()
    preferences, _ = load_preferences()
    assert (preferences.theme, preferences.scale_percent) == ("dark", None)


def test_ctrl_c_cancels_dialogs_but_asks_about_a_painted_mask(open_window, remember, pictures):
    remember(pictures)
    window = open_window()
    window.see("12 pictures in .*")
    window.click("Paint mask")
    window.click("Invert")
    window.process.send_signal(signal.SIGINT)
    window.see("Discard what you painted.")
    window.click("Cancel")
    window.see("Save mask")
    window.process.send_signal(signal.SIGINT)
    window.click("Discard")
    assert window.process.wait(30) == 0


def test_ctrl_c_closes_a_dialog_within_a_dialog(open_window, remember, pictures):
    remember(pictures)
    window = open_window()
    window.choose("Folders", "Options for sunsets…")
    window.click("Choose…")
    window.see("Show hidden files")
    window.process.send_signal(signal.SIGINT)
    assert window.process.wait(30) == 0


def test_it_closes_cleanly_while_the_runs_are_being_read(open_window, remember):
    remember()
    window = open_window(script=WINDOW_SCRIPTS / "observed_busy.py")
    window.see("Choose a folder")
    window.close()
