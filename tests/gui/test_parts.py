"""The crop editor and the clip player, in the real window."""

import numpy as np
import pytest
from PIL import Image

from impasto.dataset.editing.save_parts import parts_of
from tests.support.films import film
from tests.support.footage import as_filmed, shot
from tests.support.pictures import contents
from tests.support.random_captioners import save_detector
from tests.support.scans import photo, scanned
from tests.support.window.driver import PICTURE

pytestmark = pytest.mark.heavy


def captions(folder):
    return {item.name: item.caption.text for item in scanned(folder).items}


def test_crops_are_dragged_captioned_turned_and_undone(open_window, remember, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    photo("coffee.png").resize((1800, 1200)).save(first := folder / "a.jpg")
    photo("astronaut.png").rotate(90).save(second := folder / "b.png")
    (folder / "a.txt").write_text("a table")
    remember(folder)
    window = open_window()
    window.see("2 pictures in photos")
    window.click("Crop")
    window.see("Drag a frame over the picture.")
    _, x, y, _ = window.see(PICTURE)
    window.drag([(x - 250, y - 150), (x - 150, y - 50), (x - 45, y + 50)])
    window.press("Return")
    window.type("a cup")
    window.click("Free")
    window.drag([(x + 300, y + 200), (x + 200, y + 100), (x + 50, y + 90)])
    window.drag([(x + 200, y + 150), (x + 250, y + 150), (x + 900, y + 150)])
    window.see("Caption of crop 2")
    window.click("Save and next")

    window.see("Crop b.png")
    cup, strip = parts_of(first)
    assert cup.size[0] == pytest.approx(cup.size[1], abs=1)
    assert (strip.box[2], strip.size[0] / strip.size[1]) == (1800, pytest.approx(250 / 110, 0.02))
    window.click("Rotate")
    window.see("1. 512 x 512 at 0,0, turned by 90.*")
    # A frame on a picture that was only turned is its one crop.
    window.drag([(x - 100, y - 100), (x, y), (x + 100, y + 100)])
    window.see(r"1. (?!512)\d+ x .*, turned by 90.*")
    assert not window.shown("2. .*")
    window.press("ctrl+z")
    window.see("1. 512 x 512 at 0,0, turned by 90.*")
    window.click("Save")
    window.see("3 pictures in photos")
    window.see("b.png#1")
    assert captions(folder) == {"a.jpg#1": "a cup", "a.jpg#2": "a table", "b.png#1": ""}
    assert (np.asarray(scanned(folder).items[2].read()) == np.asarray(photo("astronaut.png"))).all()

    window.click("a table")
    window.press("Return", "ctrl+a")
    window.type("a spoon")
    window.press("Return")
    window.until(lambda: captions(folder)["a.jpg#2"] == "a spoon")
    before = contents(folder)
    window.click("a spoon")
    window.press("c")
    window.see("Caption of crop 2")
    window.press("Delete", "Escape")
    window.click("Discard")
    window.see("3 pictures in photos")
    assert contents(folder) == before
    window.click("Undo")
    window.click("Undo it")
    window.see("Put back 1 file.")
    assert (parts_of(second), (folder / "a.txt").read_text()) == ((), "a table")


def test_a_long_clip_is_played_split_and_cut(open_window, remember, tmp_path):
    names = "coffee.png", "chelsea.png", "rocket.jpg"
    frames = np.concatenate([shot(name, 32) for name in names])
    clip = film(tmp_path / "films/raw.mp4", as_filmed(frames), 16)
    remember(clip.parent, {"model.source": "wan2.2-ti2v-5b"})
    window = open_window(HF_HOME=str(tmp_path / "hf"))
    window.click("Train")
    window.see("1 clip is longer than 2.0 s: 100% of it is trained on, in 3 windows.")
    window.click("Motion")
    window.see("1 clip is longer than 3.0 s: .* in 2 windows.")
    window.click("Cut them")
    window.see("1 clip longer than 3.0 s.*")
    window.click("Cut…")
    window.see("0:00.00 of 0:06.00")
    window.click("Split by scene")
    window.click("3. 0:04.00 to 0:06.00")
    window.see("0:04.00 of 0:06.00")
    _, x, y, _ = min(window.shown(PICTURE), key=lambda picture: picture.x)

    def is_blue():
        red, _, blue = window.screenshot().getpixel((x - 100, y - 60))
        return blue > red

    window.until(is_blue, "sky behind the rocket")
    window.click("Remove")

    window.click("1. 0:00.00 to 0:02.00")
    window.click("Play")
    window.see("0:01.94 of 0:06.00")
    assert not is_blue()
    ruler = window.see("0:01.0")
    window.click_at(ruler.x, ruler.y)
    window.press("shift+Left", "shift+Left", "Right", "Right", "o")
    window.click("Save")
    window.see("The cut from 0 to 0.1875 s is too short.*")
    window.press("shift+Right", "o", "Return")
    window.type("steam rises")
    lane, start, end = window.see("2").y, window.see("0:04.5").x, window.see("0:05.5").x
    window.drag([(start, lane), (start + 30, lane), (end, lane)])
    window.see("Caption of cut 3")
    window.click("Save")
    window.see("3 clips in films")
    one, two, three = parts_of(clip)
    assert [(one.start, one.end), (two.start, two.end)] == [(0, 1.0625), (2, 4)]
    assert (three.start, three.end) == pytest.approx((4.6, 5.6), abs=0.15)
    assert list(captions(clip.parent).values()) == ["steam rises", "", ""]

    window.click("Picture")
    window.choose("Crop and cut", "Split by scene…")
    window.click("Add to them")
    window.click("Split")
    window.see("Made 2 cuts.")
    window.see("5 clips in films")


def test_faces_are_found_offline_and_no_message_hides_the_outcome(open_window, remember, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    (picture := Image.new("RGB", (640, 640), "blue")).paste("red", (320, 320, 352, 352))
    picture.save(folder / "a.png")
    remember(folder)
    window = open_window(HF_HOME=str(tmp_path / "hf"))
    window.see("1 picture in photos")
    window.choose("Crop and cut", "Crop to faces…")
    window.see("Model")
    window.click("Crop")
    window.see(".*download it yourself from huggingface.co/opencv/.*")
    window.click("Undo")
    window.see("There is nothing to undo.")
    window.until(lambda: len(window.shown("There is nothing.*|Close")) == 2, "both at once", 5)

    window.choose("Crop and cut", "Crop to faces…")
    window.choose("YuNet", "From a file…")
    window.give_path(save_detector(tmp_path / "detector.onnx"))
    window.click("Crop")
    window.see("Made 1 crop.")

    # A click on the margin of a text box, beside its first letter, goes to the text.
    box = window.see("Say what is in the picture.")
    window.click_at(box.x - 16, box.y - 50)
    window.type("a face")
    window.press("Return")
    window.until(lambda: "a face" in captions(folder).values(), "the caption", 5)
