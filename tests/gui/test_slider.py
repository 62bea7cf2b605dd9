"""A slider from two prompts, in the real window, on Toyland."""

import pytest

from impasto.runs import history
from tests.support.train_page import type_below
from tests.support.variant_runs import TOYLAND
from tests.support.window.driver import PICTURE
from tests.support.window_steps import PATIENCE, QUICK

pytestmark = pytest.mark.slow


def test_a_user_with_no_pictures_trains_a_slider_and_sees_its_strengths(open_window, remember):
    short = {"data.resolution": 64, "train.steps": 2, "save.every": 0, "sample.count": 1}
    remember(values=QUICK | short | {"model.source": TOYLAND})
    window = open_window()
    window.click("Train")
    window.click("Style")
    assert not window.shown("Less")
    window.click("Slider")
    window.see("None needed")
    assert not window.shown("Trigger word|Train until it is good|Keep others unchanged")
    type_below(window, "Less", "a small toy")
    window.click("Start training")
    window.see("A slider needs a prompt for each end, and More is empty.*", PATIENCE)
    type_below(window, "More", "a large toy")
    window.see(".*24 pictures that the model draws first.*", PATIENCE)
    window.click("Start training")
    window.see(r"Step 2", PATIENCE)
    for title in ("-1: a toy", "0: a toy", r"\+1: a toy"):
        window.see(title)

    (run,) = history.known_runs()
    slider = run.settings().slider
    assert (run.path.name, slider.less, slider.more) == ("slider", "a small toy", "a large toy")
    window.click("Test")
    window.see("-1, -0.5, 0, 0.5, 1", PATIENCE)
    window.click("Generate")
    window.see("Unload the model", PATIENCE)
    for strength, can_be_saved in (("-1", True), ("0", False)):
        column = window.see(f"Step 2 · strength {strength}")
        below = (each for each in window.shown(PICTURE) if each.y > column.y)
        window.right_click(min(below, key=lambda each: abs(each.x - column.x)))
        window.see("Shrink or combine…")
        assert bool(window.shown("Save at these strengths…")) == can_be_saved
        window.press("Escape")
        window.until(lambda: not window.shown("Shrink or combine…"))
