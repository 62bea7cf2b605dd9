"""Seeing and choosing the held-out pictures in the real window."""

import pytest

from impasto.dataset.editing.picture_lists import SPLIT_LISTS
from tests.support.pictures import build

pytestmark = pytest.mark.heavy


def test_held_out_pictures_are_marked_chosen_and_undone(open_window, remember, pictures):
    (automatic,) = (example.file.name for example in build(pictures).withheld)
    remember(pictures, {"data.resolution": 64})
    window = open_window()
    window.click("Held out +1")
    window.see("Held out of training, to measure progress.")
    window.see(automatic)
    window.choose("Validation", "Always train on")
    window.until(lambda: not window.shown(automatic), "another held-out picture")
    assert SPLIT_LISTS.read(pictures) == {automatic: "always_train"}

    window.click("All +12")
    window.click("Always trained")
    window.see("Always trained on, by your choice.")
    window.press("ctrl+a")
    window.choose("Validation", "Hold out 12 pictures")
    window.see(".*leaves nothing to train on.*")
    assert SPLIT_LISTS.read(pictures) == {automatic: "always_train"}

    window.click("Always trained")
    window.press("Home", "shift+Right", "shift+Right")
    window.choose("Validation", "Hold out 3 pictures")
    window.see("Held out +3")
    window.see("Held out of training, by your choice.")
    assert len(window.shown("Held out")) == 3
    window.click("Undo")
    window.see("Undo: Hold pictures out")
    window.click("Undo it")
    window.see("Held out +1")
    assert SPLIT_LISTS.read(pictures) == {automatic: "always_train"}
