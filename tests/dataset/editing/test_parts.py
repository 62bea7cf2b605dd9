"""Crops and cuts: what they train on, what they refuse, and what they survive."""

import json
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from impasto.dataset.editing import bulk, journal, tags
from impasto.dataset.editing.auto_parts import crop_to_masks, set_parts
from impasto.dataset.editing.picture_lists import leave_out, set_split_choice
from impasto.dataset.editing.save_caption import save_caption
from impasto.dataset.editing.save_parts import Draft, parts_of
from impasto.dataset.examples.frames import read_before, read_framed_mask, read_frames
from impasto.dataset.examples.training_set import build_training_set
from impasto.dataset.folders import measuring
from impasto.dataset.folders.masks import Mask
from impasto.dataset.folders.reading import DatasetPreview
from impasto.dataset.folders.selection import select
from impasto.dataset.media.clips import ClipPlayer, measure_clip
from impasto.dataset.media.parts import Crop, Cut
from impasto.planning.resolve import resolve_recipe
from impasto.runs.starting.provenance import pictures_of
from impasto.settings.data import DataFolder, DataSettings
from impasto.settings.schema import Settings
from impasto_system.errors import Refused
from impasto_system.progress import SILENT
from tests.support.films import counter, film, numbers_in, plain_film
from tests.support.parts import FACE, FLAG, SIZE, save, source
from tests.support.pictures import build, contents, encoded, put
from tests.support.scans import health, photo, scanned, settled


def named(root):
    return {item.name: item for item in scanned(root).items}


@pytest.fixture
def picture(tmp_path):
    return put(tmp_path / "set/group.png", encoded(np.asarray(photo("astronaut.png"))), "everyone")


def test_each_crop_is_an_item_with_its_own_pixels_and_caption(picture):
    original = picture.read_bytes()
    save(picture, Draft(Crop(FACE, SIZE), "a face"), Crop(FLAG, SIZE, 90))
    face, flag = (scan := scanned(picture.parent)).items
    assert [(i.name, i.size, i.caption.text, i.inherits_caption) for i in scan.items] == [
        ("group.png#1", (192, 192), "a face", False),
        ("group.png#2", (192, 96), "everyone", True),
    ]
    whole = np.asarray(photo("astronaut.png"))
    assert (np.asarray(face.read()) == whole[20:212, 130:322]).all()
    assert (np.asarray(flag.read()) == np.rot90(whole[:192, :96], -1)).all()
    assert (picture.read_bytes(), scan.unused, scan.notices) == (original, {}, ())
    assert set(health([picture.parent])) == {"too_small"}
    assert select(scan, ["*.png"]) == select(scan, ["group.png"]) == [face.name, flag.name]
    assert select(scan, ["group.png#2"]) == [flag.name]

    save_caption(flag.caption_file, "a flag", was=flag.caption.text)
    bulk.edit_captions(scan.folder, tags.add_tag("ohwx"), [face.name])
    built = build([picture.parent])
    assert [example.captions for example in built.train] == [("a face, ohwx",), ("a flag",)]
    assert picture.with_suffix(".txt").read_text() == "everyone"
    listed = pictures_of(Settings(data={"folders": [picture.parent]}), built)
    assert [(each.name, each.part) for each in listed] == [(i.name, i.part) for i in scan.items]


def test_a_mask_and_a_before_picture_at_other_scales_follow_the_crop(picture, tmp_path):
    top = np.zeros((128, 128), np.uint8)
    top[:24] = 255
    put(picture.with_name("group-masklabel.png"), encoded(top))
    put(tmp_path / "before/group.png", encoded(np.dstack([top] * 3).repeat(2, 0).repeat(2, 1)))
    save(picture, Crop((0, 0, 192, 192), SIZE, 90))
    (example,) = build([{"path": picture.parent, "before": tmp_path / "before"}]).train
    for pixels in (np.asarray(read_framed_mask(example)), read_before(example)[..., 0]):
        assert (pixels[:, :28].max(), pixels[:, 36:].min()) == (0, 255)


def test_all_crops_of_a_photo_stay_on_one_side(picture):
    for name in ("coffee.png", "chelsea.png"):
        put(picture.with_name(name), encoded(np.asarray(photo(name))))
    save(picture, Crop(FACE, SIZE), Crop(FLAG, SIZE))
    set_split_choice(picture.parent, ["group.png#2"], "hold_out")
    built = build([picture.parent])
    assert [each.location.name for each in built.withheld] == ["group.png#1", "group.png#2"]
    assert [each.location.name for each in built.train] == ["chelsea.png", "coffee.png"]


@pytest.mark.parametrize(
    ("box", "message"),
    [
        ((400, 0, 513, 100), "reaches outside the picture, which is 512 x 512"),
        ((-1, 0, 100, 100), "reaches outside"),
        ((300, 300, 100, 100), "not its width and height"),
        ((0, 0, 31, 100), "too small: 31 x 100"),
    ],
)
def test_a_crop_that_does_not_fit_changes_nothing(picture, box, message):
    save(picture, Draft(Crop(FACE, SIZE), "a face"))
    before = contents(picture.parent)
    with pytest.raises(Refused, match=message):
        save(picture, Crop(FLAG, SIZE), Crop(box, SIZE))
    assert contents(picture.parent) == before


def test_a_replaced_picture_says_so_and_loses_nothing(picture):
    save(picture, Draft(Crop(FACE, SIZE), "a face"))
    original = picture.read_bytes()
    photo("astronaut.png").resize((256, 256)).save(picture)
    (item,) = scanned(picture.parent).items
    assert "was 512 x 512 when it was cropped, and is now 256 x 256" in item.problem
    picture.write_bytes(original)
    assert [(i.usable, i.caption.text) for i in named(picture.parent).values()] == [
        (True, "a face")
    ]

    photo("astronaut.png").resize((256, 256)).save(picture)
    save(picture, Crop((60, 10, 160, 110), (256, 256)))
    assert [(i.usable, i.caption.text) for i in named(picture.parent).values()] == [
        (True, "a face")
    ]


def test_parts_move_with_their_folder_and_are_undone_there(picture, tmp_path):
    untouched = {file.name: content for file, content in contents(picture.parent).items()}
    save(picture, Draft(Crop(FACE, SIZE), "a face"), Draft(Crop(FLAG, SIZE), "a flag"))
    leave_out(picture.parent, ["group.png#2"])
    fingerprint = build([picture.parent]).fingerprint
    save(picture, Crop(FACE, SIZE), Crop((300, 300, 500, 500), SIZE))
    assert [(i.name, i.caption.text, i.left_out) for i in scanned(picture.parent).items] == [
        ("group.png#1", "a face", False),
        ("group.png#3", "everyone", False),
    ]
    moved = shutil.move(picture.parent, tmp_path / "elsewhere")
    journal.undo(moved)
    assert build([moved]).fingerprint == fingerprint
    assert named(moved)["group.png#2"].caption.text == "a flag"
    journal.undo(moved)
    journal.undo(moved)
    assert {file.name: content for file, content in contents(moved).items()} == untouched


def test_a_left_out_picture_stays_so_when_it_is_cropped_or_made_whole(picture):
    leave_out(picture.parent, ["group.png"])
    for parts in ([Crop(FACE, SIZE)], []):
        save(picture, *parts)
        assert [item.left_out for item in scanned(picture.parent).items] == [True]


def test_a_list_from_macos_or_notepad_is_read_and_a_damaged_one_is_refused(picture):
    file = picture.rename(picture.with_name("café.png"))
    save(file, Crop(FACE, SIZE))
    file.rename(file.with_name(unicodedata.normalize("NFD", file.name)))
    listed = file.with_name("impasto-parts.json")
    stored = json.loads(listed.read_text())
    listed.write_text(json.dumps(stored), encoding="utf-16")
    assert [item.size for item in scanned(file.parent).items] == [(192, 192)]
    stored["files"]["café.png"] *= 2
    listed.write_text(json.dumps(stored))
    with pytest.raises(Refused, match="the list of crops and cuts, cannot be read"):
        scanned(file.parent)


def test_a_second_scan_decodes_no_crop(picture, monkeypatch):
    save(settled(picture), Crop(FACE, SIZE))
    first = scanned(picture.parent)
    monkeypatch.delattr(measuring, "read_part")
    assert scanned(picture.parent) == first


def test_a_crop_to_the_mask_keeps_all_of_it_through_bucketing(picture):
    mask = Image.new("L", (256, 256))
    mask.paste(255, (100, 10, 130, 140))
    mask.save(file := picture.with_name("group-masklabel.png"))
    bare = put(picture.with_name("bare.png"))
    sources = [source(picture), source(bare)]
    outcome = crop_to_masks(sources, {picture: Mask(file)}, "missing", SILENT)
    assert (list(outcome.saved), list(outcome.skipped)) == ([picture], [bare])
    assert parts_of(picture)[0].box == (179, 0, 281, 306)
    example = build([picture.parent], resolution=256).train[1]
    weights = np.asarray(read_framed_mask(example))
    assert weights.mean() > 100
    assert not any(edge.any() for edge in (weights[0], weights[-1], weights[:, 0], weights[:, -1]))
    assert set_parts(sources[:1], lambda _: (), "Crop", "missing").kept == 1


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.mkv", "libx264"),
        ("a.ts", "libx264"),
        ("a.mpg", "mpeg2video"),
        ("a.avi", "mpeg4"),
    ],
)
def test_a_cut_has_exactly_its_frames_wherever_the_keyframes_are(tmp_path, name, codec):
    options = {"g": "12", "bf": "2", "qmax": "2" if codec != "libx264" else "10", "qmin": "1"}
    plain_film(clip := tmp_path / name, counter(60), codec, "yuv420p", options)
    firsts = (0, 1, 11, 12, 13, 37, 51)
    save(clip, *(Cut(first / 25, (first + 9) / 25, 2.4) for first in firsts))
    built = build([tmp_path], frames=9, fps=25)
    expected = [list(range(first, first + 9)) for first in firsts]
    assert [numbers_in(read_frames(example)) for example in built.train] == expected
    stills = scanned(tmp_path).items[5].read_stills(3)
    assert numbers_in(map(np.asarray, stills)) == [37, 41, 45]
    player, asked = ClipPlayer(clip, measure_clip(clip), 96), [0, 1, 2, 30, 29, 59, 59, 3]
    assert numbers_in(np.asarray(player.picture_at(number / 25)) for number in asked) == asked
    player.close()


@pytest.mark.parametrize(
    ("span", "message"),
    [((1, 1.2), "too short: it has 3 frames"), ((1, 4), "is 3 s long"), ((2, 1), "is empty")],
)
def test_a_cut_that_does_not_fit_is_refused(tmp_path, span, message):
    clip = film(tmp_path / "a.mp4", counter(48))
    with pytest.raises(Refused, match=message):
        save(clip, Cut(*span, 3))
    assert list(contents(tmp_path)) == [clip]


@pytest.mark.parametrize("cuts", [0, 6])
def test_a_long_video_is_the_last_to_be_held_out(tmp_path, cuts):
    clip = film(tmp_path / "raw.mp4", counter(60))
    save(clip, *(Cut(n / 2, n / 2 + 0.5, 3.75) for n in range(cuts)))
    for name in ("coffee.png", "chelsea.png", "rocket.jpg"):
        photo(name).resize((40, 40)).save(tmp_path / name)
    built = build([tmp_path], pictures=3, frames=9, fps=16)
    assert {example.file for example in built.train} == {clip}


def test_a_replaced_clip_and_a_cut_too_short_for_the_model_say_so(tmp_path):
    clip = film(tmp_path / "a.mp4", counter(60), 60)
    save(clip, Cut(0, 0.2, 1), Cut(0.2, 1, 1))
    built = build([tmp_path], frames=9, fps=16)
    assert [example.location.name for example in built.train] == ["a.mp4#2"]
    assert "a.mp4#1: It is too short: its 12 frames at 60 fps become 3" in built.notices[0]
    film(clip, counter(48))
    assert all("was 1.0 s long when it was cut" in i.problem for i in scanned(tmp_path).items)


@pytest.mark.parametrize(("revision", "firsts"), [(1, [0]), (3, [0]), (4, [0, 14, 29, 43])])
def test_windows_cover_a_long_clip_unless_the_run_is_older(tmp_path, revision, firsts):
    film(tmp_path / "a.mp4", counter(60))
    data = {"folders": [tmp_path], "resolution": 64, "frames": 17, "fps": 16}
    built = build_training_set(Settings(data=data, train={"revision": revision}), 16)
    expected = [list(range(first, first + 17)) for first in firsts]
    assert [numbers_in(read_frames(example)) for example in built.train] == expected
    told = "100% of it is trained on, in 4 windows" if revision > 3 else "28% of it"
    assert any(told in notice for notice in built.notices)


@pytest.mark.parametrize(("revision", "frames"), [(1, {"a.gif": 1}), (2, {"a.gif": 9, "b.ts": 9})])
def test_a_run_of_the_first_release_takes_in_no_new_kind_of_clip(tmp_path, revision, frames):
    first, *others = map(Image.fromarray, counter(20))
    first.save(tmp_path / "a.gif", save_all=True, append_images=others, duration=70)
    plain_film(tmp_path / "b.ts", counter(20), "libx264", "yuv420p", {})
    data = {"folders": [tmp_path], "resolution": 64, "frames": 9, "fps": 16}
    built = build_training_set(Settings(data=data, train={"revision": revision}), 16)
    assert {example.file.name: len(read_frames(example)) for example in built.train} == frames


@pytest.mark.parametrize(
    ("purpose", "frames", "side"), [("character", 33, 640), ("motion", 49, 512)]
)
def test_health_foretells_the_windows_of_a_run_with_that_purpose(tmp_path, purpose, frames, side):
    film(tmp_path / "a.mp4", counter(60), 0.25)
    given = {"model": {"source": "wan2.1-t2v-1.3b"}, "train": {"purpose": purpose}}
    spec, recipe = resolve_recipe(given | {"data": {"folders": [tmp_path]}})
    assert (recipe.data.frames, recipe.data.resolution) == (frames, side)
    assert len(build_training_set(recipe, spec.bucket_step).train) == 32
    survey = DatasetPreview.for_model("wan2.1-t2v-1.3b", DataSettings(), purpose)
    _, findings = survey.assess([survey.read(DataFolder(path=tmp_path), SILENT)])
    (long,) = (finding for finding in findings if finding.kind == "long_clips")
    used = (
        f"{frames / 16:.1f} s: {32 * frames / (240 * 16):.0%} of it is trained on, in 32 windows."
    )
    assert long.problem == f"1 clip longer than {used}"
    assert "`impasto cut" in long.remedy
