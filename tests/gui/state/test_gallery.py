"""The pictures as the Data page lists them."""

import shutil

import pytest
from PIL import Image

from impasto.dataset.editing import bulk
from impasto.dataset.editing.save_caption import save_caption
from impasto.dataset.synthetic import paint_sunsets
from impasto.gui.state.gallery import Request, Selection, own_masks, paths_by_folder, read_gallery
from impasto.planning.resolve import resolve
from impasto.settings.form import FolderForm, SettingsForm
from impasto.settings.overrides import (
    build_settings,
)
from tests.support.random_captioners import save_pictures


def gallery_of(*folders):
    return read_gallery(Request.of(SettingsForm.of({"data": {"folders": list(folders)}})))


def test_the_gallery_filters_and_frames_as_training_does(overrides, pictures, tmp_path):
    (pictures / "a-broken.png").write_bytes(b"")
    (pictures / "sunset-00002.txt").unlink()
    (pictures / "sunset-00002.jpg").write_bytes((pictures / "sunset-00002.png").read_bytes())
    form = SettingsForm.of(overrides)
    form.set("data.resolution", "")
    buckets = {example.framing.bucket for example in resolve(form.overrides()).data.train}
    form.add_folder(tmp_path / "gone")
    gallery = read_gallery(Request.of(form))
    assert gallery.buckets == {buckets.pop(): 13}
    assert "does not exist" in gallery.notices[0].cause
    assert gallery.matching("skipped") == [13]
    assert gallery.matching("uncaptioned") == [2, 3]
    gallery.update_caption(gallery.entries[2], "A Heron")
    assert gallery.entries[2].caption_name == "sunset-00002.jpg.txt"
    assert gallery.matching("uncaptioned") == [3]
    assert gallery.matching("all", "heron JPG") == [2]
    (pictures / "sunset-00002.txt").write_text("shared")
    gallery = read_gallery(Request.of(form))
    gallery.update_caption(gallery.entries[2], "A Heron")
    assert gallery.matching("all", "heron") == [2, 3]


def test_selection():
    selection = Selection()
    selection.move_to(4)
    selection.move_to(2, extend=True)
    selection.move_to(7, toggle=True)
    selection.move_to(3, toggle=True)
    assert (selection.chosen, selection.current) == ({2, 4, 7}, 2)


def test_regularisation_pictures_may_lie_among_the_others(pictures):
    paint_sunsets(pictures / "old", 2, seed=1)
    form = SettingsForm(values={"data.trigger": "ohwx"})
    form.add_folder(pictures)
    form.add_folder(pictures / "old", regularisation=True)
    gallery = read_gallery(Request.of(form))
    assert [entry.is_prior for entry in gallery.entries] == [False] * 12 + [True] * 2
    assert list(gallery.triggers.values()) == ["ohwx", ""]


def test_a_mask_folder_passes_through_the_form_to_the_gallery(tmp_path):
    folder = save_pictures(tmp_path / "data", a="red", b="blue")
    save_pictures(folder / "cut", a="white")
    overrides = {"data": {"folders": [{"path": str(folder), "masks": "cut"}]}}
    assert (
        build_settings(SettingsForm.of(overrides).overrides()).data
        == build_settings(overrides).data
    )
    masks = [
        entry.mask and entry.mask.file
        for entry in gallery_of(*overrides["data"]["folders"]).entries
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
    bulk.set_left_out(paths_by_folder(gallery.entries[i] for i in concern.copies), True)
    gallery = gallery_of(str(pictures))
    assert "exact_duplicates" not in gallery.concerns
    assert (gallery.matching("left_out"), gallery.matching("skipped")) == ([12, 13], [])


def test_a_damaged_mask_can_be_removed(tmp_path):
    folder = save_pictures(tmp_path / "data", a="red")
    (folder / "a-masklabel.png").write_bytes(b"damaged")
    assert bulk.remove_masks(own_masks(gallery_of(str(folder)).entries)).changed == 1
    assert gallery_of(str(folder)).entries[0].problem is None


def test_a_folder_is_framed_and_checked_at_its_own_resolution(overrides, tmp_path):
    for seed, name in enumerate(("low", "usual")):
        paint_sunsets(tmp_path / name, 2, ((64, 64),), seed)
    folders = [{"path": str(tmp_path / "low"), "resolution": 32}, str(tmp_path / "usual")]
    overrides["data"] = {"folders": folders, "resolution": 128}
    gallery = read_gallery(Request.of(SettingsForm.of(overrides)))
    trained = {example.file: example.framing for example in resolve(overrides).data.train}
    assert {entry.file: gallery.framings.of(entry) for entry in gallery.entries} == trained
    assert (gallery.resolutions, gallery.buckets) == ([32, 128], {(32, 32): 2, (64, 64): 2})
    assert gallery.concerns["too_small"].pictures == [2, 3]

    folders[0]["resolution"] = 96
    small = read_gallery(Request.of(SettingsForm.of(overrides))).concerns["too_small"]
    assert small.problem == "4 pictures too small for a resolution of 96 or 128."


@pytest.mark.parametrize(
    "bad", [{"resolution": "big"}, {"flip": "maybe", "keep_tags": "-1"}, {"masks": "a\0b"}]
)
def test_bad_folder_options_are_left_to_the_train_page(pictures, bad):
    folders = [FolderForm(path=str(pictures), options={"trigger": "ohwx"} | bad)]
    form = SettingsForm(folders=[*folders, FolderForm(path="no\0path")])
    gallery = read_gallery(Request.of(form))
    assert (len(gallery.entries), list(gallery.triggers.values())) == (12, ["ohwx"])
    assert "data.folders" in SettingsForm(folders=folders).problems()
