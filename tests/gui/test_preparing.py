"""Captioning, bulk edits, masks and the health check in the real window."""

import shutil

import pytest
from PIL import Image

from impasto.dataset.editing.picture_lists import LEFT_OUT_LIST
from tests.support.random_captioners import (
    IMAGENET_SUBJECT,
    save_masker,
    save_pictures,
    save_tagger,
    subject_on_dark,
)
from tests.support.window.driver import PICTURE

pytestmark = pytest.mark.heavy


def captions(folder):
    return {file.stem: file.read_text().strip() for file in folder.glob("*.txt")}


def test_captioning_then_a_bulk_edit_that_is_undone_after_a_restart(
    open_window, remember, tmp_path
):
    folder = save_pictures(tmp_path / "data", a=(250, 0, 0), b=(200, 0, 0), c=(0, 0, 200))
    (folder / "b.txt").write_text("mine, red theme")
    (folder / "broken.jpg").write_bytes(b"<html></html>")
    remember(folder, {"model.source": "sdxl"})
    window = open_window()
    window.see("3 pictures in data")
    window.choose("Captions", "Write captions automatically…")
    window.see("Automatic captions")
    window.click("Tags")
    window.choose("WD ViT v3", "From a folder…")
    window.give_path(save_tagger(tmp_path / "tagger"))
    window.see("tagger")
    window.click("0.35")
    window.press("ctrl+a", "7", "Return")
    window.see("'7' is not a score.*")
    window.press("ctrl+a", "period", "5")
    window.click("Such as: .*")
    window.type("hatsune*")
    window.click("Optional. It goes in front")
    window.type("ohwx")
    window.click("Write captions")
    window.see("Wrote 2 captions, and kept 1.", seconds=90)
    window.see("Running on the CPU(?!.*Provider).*")
    window.see("Skipped broken.jpg: It is a web page.*")
    written = {"a": "ohwx, red theme", "b": "mine, red theme", "c": "ohwx, blue theme"}
    assert captions(folder) == written
    window.see("4 of 600 tokens")
    assert not {"torch", "onnxruntime"} & set(window.ask("facts")["modules"])

    window.click("Tags")
    window.see("blue theme")
    window.click("red theme")
    window.until(lambda: len(window.shown(PICTURE)) == 4, "two pictures, a ring and a plate")
    window.click("mine, red theme")
    window.click("Rename…")
    window.click("The selected one")
    window.click_at(*[each for each in window.shown() if each.kind == "Entry"][-1][1:3])
    window.type("crimson")
    window.press("Return")
    window.see('Rename "red theme" to "crimson": changed 1 caption.')
    assert captions(folder) == written | {"b": "mine, crimson"}
    window.close()

    window = open_window()
    window.see("mine, crimson")
    window.click("Next: Train")
    window.see("ohwx")
    window.click("Data")
    window.click("Undo")
    window.see('Undo: Rename "red theme" to "crimson"')
    window.click("Undo it")
    window.see("mine, red theme")
    assert captions(folder) == written

    window.see("Put back 1 file.")
    window.choose("Folders", "Add a folder…")
    window.give_path(save_pictures(tmp_path / "more", d=(0, 250, 0)))
    window.see("4 pictures in data, more")
    assert not window.shown("Put back 1 file.")


def test_a_copy_is_left_out_and_a_mask_is_made_and_painted(open_window, remember, tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    subject_on_dark().save(folder / "a.png")
    shutil.copy(folder / "a.png", folder / "a copy.png")
    remember(folder)
    window = open_window()
    window.click(r"Health +\d")
    window.see("Keep the first and leave the others out.*")
    window.click("2 pictures with the same content.")
    window.see("of a.png")
    window.click("Leave out 1 extra")
    window.see("1 picture in data")
    assert LEFT_OUT_LIST.read(folder).keys() == {"a copy.png"}
    window.until(lambda: not window.shown("Show all"), "end of the finding")
    window.click("Picture")
    window.see(".*left out of training.*")
    window.click("No caption")
    window.see("a.png")

    window.choose("Masks", "Make masks automatically…")
    window.choose("BiRefNet Lite", "From a file…")
    window.give_path(save_masker(tmp_path / "model" / "cut.onnx", IMAGENET_SUBJECT))
    window.see("cut.onnx")
    window.click("Make masks")
    window.see("Mask", seconds=90)

    window.click("Paint mask")
    window.see("Brush")
    _, x, y, _ = window.see(PICTURE)
    # The picture is about 900 x 450 here. A ring at the lower left, to be filled:
    corners = [(-400, 40), (-150, 40), (-150, 190), (-400, 190), (-400, 40)]
    window.drag([(x + right, y + down) for right, down in corners])
    window.click("Fill")
    window.click_at(x - 275, y + 115)
    window.press("e")
    window.drag([(x + 220, y - 200), (x + 220, y - 30)])
    window.press("b")
    window.click_at(x + 220, y + 110)
    window.press("ctrl+z", "Escape")
    window.see("Discard what you painted.")
    window.click("Cancel")
    file = folder / "a-masklabel.png"
    automatic = file.read_bytes()
    window.click("Save mask")
    window.until(lambda: file.read_bytes() != automatic, "new mask")
    with Image.open(file) as mask:
        assert mask.size == (256, 128)
        expected = {"subject": (240, 30, 255), "erased": (188, 30, 0), "ring": (54, 75, 255)}
        expected |= {"filled": (54, 95, 255), "undone": (188, 94, 0), "untouched": (54, 30, 0)}
        assert {k: (x, y, mask.getpixel((x, y))) for k, (x, y, _) in expected.items()} == expected

    window.choose("Masks", "Remove the selected.*")
    window.click("Remove")
    window.see("Removed 1 mask.")
    assert not file.exists()

    window.click("Left out +1")
    window.click("Bring back")
    window.see("2 pictures in data")
    assert LEFT_OUT_LIST.read(folder).keys() == set()


def test_typing_goes_on_in_its_caption_while_the_folder_is_read_again(
    open_window, remember, tmp_path
):
    folder = save_pictures(tmp_path / "data", a="red", b="blue", c="green")
    remember(folder)
    window = open_window()
    window.click("No caption +3")
    window.click("No caption")
    window.press("Delete")
    window.see("Left out +1")
    window.press("Right", "Return")
    window.type("half ")
    window.see("2")  # In the histogram, which only the new reading changes.
    window.type("and half")
    window.close()
    assert captions(folder) == {"b": "half and half"}


def test_a_damaged_mask_is_painted_anew_and_outlasts_a_failed_save(open_window, remember, tmp_path):
    folder = save_pictures(tmp_path / "data", a="red")
    file = folder / "a-masklabel.png"
    file.write_bytes(b"damaged")
    file.chmod(0o444)
    remember(folder)
    window = open_window()
    window.see("Skipped. Its mask .*")
    window.choose("Masks", "Paint this picture's mask…")
    window.see(".* is read-only.*")
    file.chmod(0o644)
    window.choose("Masks", "Paint this picture's mask…")
    window.click("Invert")
    folder.rename(tmp_path / "moved")
    window.click("Save mask")
    window.see(".* is not there.*")
    (tmp_path / "moved").rename(folder)
    window.click("Save mask")
    window.see("1 picture in data")
    with Image.open(file) as mask:
        assert mask.getextrema() == (255, 255)


def test_a_caption_for_a_moved_folder_waits_until_it_is_back(open_window, remember, tmp_path):
    folder = save_pictures(tmp_path / "data", a="red")
    remember(folder)
    window = open_window()
    window.see("a.png")
    window.press("Return")
    window.type("mine")
    folder.rename(tmp_path / "moved")
    window.press("Return")
    window.see("Not saved. Your text is kept here.")
    (tmp_path / "moved").rename(folder)
    window.close()
    assert captions(folder) == {"a": "mine"}
