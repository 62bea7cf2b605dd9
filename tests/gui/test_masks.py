"""Choosing subjects, zooming and going on to the next picture in the real mask editor."""

import pytest
from PIL import Image

from impasto.dataset.editing.save_parts import Draft, save_parts
from impasto.dataset.folders.masks import Mask, mask_path, read_mask
from impasto.dataset.media.parts import Crop
from tests.support.random_captioners import IMAGENET_SUBJECT, SUBJECT, save_masker
from tests.support.scans import scanned
from tests.support.window.driver import PICTURE

pytestmark = pytest.mark.heavy


def test_one_subject_of_a_group_is_masked_in_each_picture(open_window, remember, tmp_path, home):
    (folder := tmp_path / "data").mkdir()
    # The last two of the three touch.
    for name, height in (("a", 190), ("b", 180), ("c", 170)):
        group = Image.new("RGB", (400, 200), (10, 20, 90))
        for left, right in ((20, 100), (160, 260), (260, 360)):
            group.paste(SUBJECT, (left, 40, right, height))
        group.save(folder / f"{name}.png")
    remember(folder)
    window = open_window()
    window.see("3 pictures in data")
    window.choose("Masks", "Make masks automatically…")
    window.choose("BiRefNet Lite", "From a file…")
    window.give_path(save_masker(tmp_path / "model" / "cut.onnx", IMAGENET_SUBJECT))
    window.click("Make masks")
    window.until(lambda: len(window.shown("Mask")) == 3, "the masks", 90)
    window.click("Paint mask")
    window.see(r"a.png +\(1 of 3\)")
    _, middle, level, _ = window.see(PICTURE)

    def at(x, y, zoom=1):
        # The picture is 446 px high here.
        return middle + round(2.23 * zoom * (x - 200)), level + round(2.23 * zoom * (y - 100))

    def masked(name, columns=(60, 210, 310)):
        with Image.open(folder / f"{name}-masklabel.png") as mask:
            return [x for x in columns if mask.getpixel((x, 100)) > 128]

    def go(key, name):
        window.press(key)
        window.see(rf"{name}.png +\(. of 3\)")

    window.click("Subject")
    window.click_at(*at(60, 100))
    go("Right", "b")
    window.drag([at(260, 190), at(200, 100), at(150, 20)])
    window.see("Finding the subject.*")
    window.see("Click a subject .*", 90)
    go("Right", "c")
    window.click_at(*at(60, 100), holding="shift")
    go("Left", "b")
    assert [masked(name) for name in "abc"] == [[60], [210], [210, 310]]
    assert not list((home / "captioning" / "boxes").iterdir())

    window.press("e")
    window.scroll(window.see(PICTURE), -6)
    window.click_at(*at(210, 100, zoom=1.25**6))
    window.click("Save mask")
    window.see("b.png")
    # The brush of 48 px erases 22 px of the whole picture, and 6 of the zoomed one.
    assert masked("b", (204, 208, 212, 216)) == [204, 216]


def test_each_crop_is_painted_upright_and_leaves_the_others_whole(open_window, remember, tmp_path):
    (folder := tmp_path / "data").mkdir()
    Image.new("RGB", (200, 600), SUBJECT).save(file := folder / "a.png")
    crops = [Crop((0, top, 200, top + 200), (200, 600), 90) for top in (0, 200, 400)]
    save_parts([(scanned(folder).items[0], [Draft(crop) for crop in crops])], "Crop")
    remember(folder)
    window = open_window()
    window.see("3 pictures in data")
    window.click("Paint mask")
    window.see(r"a.png#1 +\(1 of 3\)")
    _, x, y, _ = window.see(PICTURE)
    window.click_at(x - 112, y - 112)
    window.press("Right")
    window.see(r"a.png#2 +\(2 of 3\)")
    window.click_at(x + 112, y - 112)
    window.click("Save mask")
    window.see("3 pictures in data")

    def painted_corners(item):
        mask = read_mask(Mask(mask_path(file)), file, item.size, item.part)
        return [(x, y) for x in (50, 150) for y in (50, 150) if mask.getpixel((x, y))]

    first, second, third = map(painted_corners, scanned(folder).items)
    assert (first, second, len(third)) == ([(50, 50)], [(150, 50)], 4)
