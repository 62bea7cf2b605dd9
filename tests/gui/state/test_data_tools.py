"""What the Data page's tools rest on. None of it needs a screen."""

import shutil
from functools import partial

import numpy as np
import pytest
from PIL import Image, ImageDraw

from impasto.dataset.editing import bulk
from impasto.dataset.editing.painting import Painting
from impasto.dataset.editing.save_caption import save_caption
from impasto.dataset.editing.tags import add_tag
from impasto.gui.state.form import SettingsForm
from impasto.gui.state.gallery import Request, by_folder, own_masks, read_gallery
from impasto.settings.overrides import build_settings
from impasto_system.errors import Refused
from impasto_system.files import WriteFailed
from tests.support.random_captioners import save_pictures


def gallery_of(*folders):
    return read_gallery(Request.of(SettingsForm.of({"data": {"folders": list(folders)}})))


@pytest.mark.parametrize("seed", range(8))
def test_fill_agrees_with_pillows(seed):
    noise = np.random.default_rng(seed).random((30, 41)) < 0.3 + seed / 20
    expected = Image.fromarray(noise.astype(np.uint8) * 255).copy()
    painting, x, y = Painting(expected.copy()), (0, 40, 17)[seed % 3], (0, 29)[seed % 2]
    ImageDraw.floodfill(expected, (x, y), 255 - expected.getpixel((x, y)))
    painting.fill(((x + 0.5) / 41, (y + 0.5) / 30))
    assert painting.mask.tobytes() == expected.tobytes()


def test_a_stroke_is_undone_whole_and_an_empty_mask_is_not_saved(tmp_path):
    painting = Painting.of(tmp_path / "a.png", (8192, 4096), None)
    painting.begin_stroke()
    painting.line((0.25, 0.5), (0.5, 0.5), 1 / 16)
    painting.line((0.5, 0.5), (0.75, 0.5), 1 / 16)
    assert painting.mask.getbbox() == (448, 448, 1601, 577)
    painting.invert()
    assert painting.mask.getpixel((1024, 512)) == 0
    painting.undo()
    painting.undo()
    assert not painting.is_changed
    with pytest.raises(Refused, match="Nothing is painted"):
        painting.save(tmp_path, tmp_path / "a.png")


def test_a_mask_folder_passes_through_the_form_to_the_gallery(tmp_path):
    folder = save_pictures(tmp_path / "data", a="red", b="blue")
    save_pictures(folder / "cut", a="white")
    layer = {"data": {"folders": [{"path": str(folder), "masks": "cut"}]}}
    assert build_settings(SettingsForm.of(layer).layer()).data == build_settings(layer).data
    masks = [
        entry.mask and entry.mask.file for entry in gallery_of(*layer["data"]["folders"]).entries
    ]
    assert masks == [folder / "cut" / "a.png", None]


def test_a_listed_caption_is_edited_into_a_file_of_its_own(tmp_path):
    folder = save_pictures(tmp_path / "data", a="red")
    Image.new("RGB", (64, 64)).save(folder / "a.jpg")
    (folder / "metadata.jsonl").write_text('{"file_name": "a.png", "text": "listed"}\n')
    entry = gallery_of(str(folder)).entries[1]
    assert entry.caption == "listed"
    save_caption(entry.caption_file, "", was=entry.caption)
    assert (folder / "a.png.txt").exists()
    assert [entry.caption for entry in gallery_of(str(folder)).entries] == ["", ""]


def test_findings_of_a_kind_are_told_as_one(pictures):
    for number in (1, 2):
        shutil.copy(pictures / f"sunset-0000{number}.png", pictures / f"the-copy-of-{number}.png")
    gallery = gallery_of(str(pictures))
    concern = gallery.concerns["exact_duplicates"]
    assert concern.problem == "4 pictures with the same content, in 2 groups."
    assert concern.copies == {12: 1, 13: 2}
    bulk.set_left_out(by_folder(gallery.entries[i] for i in concern.copies), True)
    gallery = gallery_of(str(pictures))
    assert "exact_duplicates" not in gallery.concerns
    assert (gallery.matching("left_out"), gallery.matching("skipped")) == ([12, 13], [])


def test_undo_takes_only_the_change_that_was_shown(tmp_path):
    roots = [save_pictures(tmp_path / name, a="red") for name in ("one", "two")]
    both = {str(root): ["a.png"] for root in roots}
    assert bulk.edit_all(partial(add_tag, "x"), both).changed == 2
    shown = bulk.last_change(roots)
    bulk.edit_all(partial(add_tag, "y"), both)
    with pytest.raises(Refused, match="changed again"):
        bulk.take_back(shown)
    for _ in roots:
        bulk.take_back(bulk.last_change(roots))
    assert [(root / "a.txt").read_text() for root in roots] == ["x\n", "x\n"]


def test_nothing_is_saved_into_a_folder_that_was_moved(tmp_path):
    gone = tmp_path / "gone"
    with pytest.raises(Refused, match="is not there"):
        save_caption(gone / "a.txt", "new", was="old")
    with pytest.raises(Refused, match="is not there"):
        Painting(Image.new("L", (8, 8), 255)).save(gone, gone / "a.png")
    assert not gone.exists()


def test_a_caption_that_the_system_refuses_is_a_failed_write(tmp_path):
    with pytest.raises(WriteFailed):
        save_caption(tmp_path / f"{'a' * 300}.txt", "new", was="")


def test_a_damaged_mask_can_be_removed(tmp_path):
    folder = save_pictures(tmp_path / "data", a="red")
    (folder / "a-masklabel.png").write_bytes(b"damaged")
    assert bulk.remove_masks(own_masks(gallery_of(str(folder)).entries)).changed == 1
    assert gallery_of(str(folder)).entries[0].problem is None
