"""Menus, drops, messages, the views of pictures and samples, and what the window remembers."""

import pytest
from PIL import Image

from impasto.dataset.editing.picture_lists import LEFT_OUT_LIST
from impasto.gui.state.screens import Area
from impasto.gui.state.window_state import WindowState, load_window_state, save_window_state
from tests.support.variant_runs import record_variant
from tests.support.window.driver import PICTURE

pytestmark = pytest.mark.slow


def menu(window):
    return [each.text for each in window.shown() if each.kind == "Menu" and each.text != PICTURE]


def thumbnail_of(window, caption):
    label = next(each for each in window.shown(caption) if each.kind == "Canvas")
    return label._replace(y=label.y - 70)


def test_pictures_are_dropped_sorted_enlarged_and_left_out(open_window, remember, tmp_path):
    folder = tmp_path / "my {art} 100% [é画]"
    folder.mkdir()
    tall = Image.new("RGB", (512, 1024), "blue")
    tall.paste("red", (0, 0, 512, 200))
    for name, picture in {"a tall": tall, "b small": Image.new("RGB", (96, 96), "lime")}.items():
        picture.save(folder / f"{name}.png")
        (folder / f"{name}.txt").write_text(name)
    remember()
    window = open_window()
    window.see("Choose a folder")
    window.drop(folder / "a tall.png", folder / "a tall.txt")
    window.see(r"2 pictures in my \{art\} 100% \[é画\]")
    window.see("Impasto trains on whole folders.*")

    # A centre square would have cut the red top off.
    _, x, y, _ = thumbnail_of(window, "a tall")
    window.until(lambda: window.screenshot().getpixel((x + 20, y - 52)) == (255, 0, 0), "the top")
    small = thumbnail_of(window, "b small")
    window.right_click(small)
    window.click("Copy the caption")
    window.until(lambda: not menu(window))
    assert window.ask("clipboard") == "b small"
    window.right_click(small)
    window.click("Validation")
    window.see("Always train on")
    window.press("Left")
    window.until(lambda: "Always train on" not in menu(window))
    window.press("Up", "Return")
    window.see("Left out +1")
    assert LEFT_OUT_LIST.read(folder).keys() == {"b small.png"}
    window.until(lambda: 0 < window.screenshot().getpixel(small[1:3])[0] < 255, "a dimmed picture")

    # A click outside a menu closes it, and does nothing else.
    runs = window.see("Runs")
    window.click("View")
    window.see("By name")
    window.click_at(runs.x, runs.y)
    window.choose("View", "Lowest resolution first")
    window.until(lambda: thumbnail_of(window, "b small.png").x < thumbnail_of(window, "a tall").x)
    window.double_click_at(thumbnail_of(window, "b small.png"))
    window.until(lambda: not window.shown("View"), "the large view")
    window.press("Right")
    window.see("512 . 1024, trains at .*")
    window.press("Escape")
    window.choose("View", "Large thumbnails")

    window.see("Added my .*")
    window.choose("Folders", "Stop using .*")
    window.until(lambda: not window.shown("Added my .*"), "end of the message")

    window.press("ctrl+2")
    start = window.see("Start training")
    (tmp_path / "own.toml").write_text("[train]\nsteps = 77")
    window.drop(tmp_path / "own.toml")
    window.see("The settings were replaced.")
    assert window.see("Start training") == start
    assert window.see("Undo").x < start.x - 150
    window.click("Undo")

    (tmp_path / "theirs.safetensors").touch()
    window.drop(tmp_path / "theirs.safetensors")
    window.see("theirs.*")
    window.choose("Add", "A LoRA file…")
    window.see("Show hidden files")
    window.close()
    state = load_window_state()
    assert (state.page, state.thumbnail_size, state.picture_order) == ("test", 200, "resolution")


def test_it_opens_as_it_was_and_samples_are_sized_and_enlarged(
    open_window, remember, pictures, tmp_path
):
    remember()
    run = record_variant(tmp_path / "cat", pictures, 4)
    frame = Area(30, 20, 1250, 700)
    save_window_state(WindowState(frame=frame, page="runs", places={"": tmp_path}))
    window = open_window()
    window.click("Samples")
    facts = window.ask("facts")
    assert Area(*facts["place"], *facts["size"]) == frame

    def samples():
        top = window.see("Step 30")
        return [each for each in window.shown(PICTURE) if each.y > top.y and each.x > top.x]

    window.click("All steps")
    window.until(lambda: len(samples()) == 8, "every sample")
    row = window.see("All steps").y
    larger = max((each for each in window.shown("") if abs(each.y - row) < 4), key=lambda s: s.x)
    window.click_at(larger.x, larger.y)
    window.until(lambda: len(samples()) < 8, "larger samples")
    window.double_click_at(samples()[0])
    window.see("Side by side")
    assert not window.shown(r"Step 0 \(before training\)")
    window.click("Side by side")
    window.see(r"Step 0 \(before training\)")
    window.click("Close")

    window.right_click(samples()[0])
    window.click("Save a copy…")
    window.see(str(copy := tmp_path / "step-000030-0.png"))
    window.click("Save")
    window.see("The sample is saved.")
    assert copy.read_bytes() == (run.samples / copy.name).read_bytes()
    window.click("Data")
    window.drop(run.path)
    window.see("Step 30")
    window.right_click(samples()[0])
    window.click("Export step 30…")
    window.see("Export a LoRA")
    window.close()
    assert load_window_state().frame == frame
