import json

import numpy as np
import pytest
from PIL import Image

from impasto.dataset.editing.journal import Change, undo
from impasto.dataset.examples.frames import read_framed, read_framed_mask
from impasto.dataset.folders.masks import mask_path, write_mask
from impasto_system.errors import Refused
from tests.support.pictures import build, encoded, put

WIDE = (300, 130)


def patch(size=WIDE):
    """White on black, and off centre, so that any wrong turn or crop moves it."""
    image = Image.new("L", size)
    image.paste(255, (size[0] // 5, size[1] // 5, size[0] // 2, size[1] * 3 // 5))
    return image


def flat(level, size=(96, 64)):
    return encoded(Image.new("L", size, level))


def levels(built):
    return {each.file.name: read_framed_mask(each).getpixel((9, 9)) for each in built.train}


def assert_aligned(example):
    mask = read_framed_mask(example)
    assert (mask.mode, mask.size) == ("L", example.framing.bucket)
    picture = np.asarray(read_framed(example.file, example.framing).convert("L"), dtype=float)
    assert 20 < picture.mean() < 100
    assert np.abs(picture - np.asarray(mask)).mean() < 3


def turned(image, orientation, kind="PNG"):
    undone = {1: None, 2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}[orientation]
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = image if undone is None else image.transpose(undone)
    return stored, encoded(stored, kind, exif=exif)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("size", [WIDE, (150, 65), (512, 512)])
def test_a_mask_lies_over_its_framed_picture(tmp_path, orientation, size):
    put(tmp_path / "a.jpg", turned(patch(), orientation, "JPEG")[1])
    put(tmp_path / "a-masklabel.png", encoded(patch(size)))
    built = build(tmp_path)
    assert built.train[0].framing.crop != (0, 0)
    assert_aligned(built.train[0])
    assert ("stretched" in " ".join(built.notices)) == (size == (512, 512))


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("tagged", [False, True])
def test_a_mask_drawn_over_the_stored_picture_is_turned_with_it(tmp_path, orientation, tagged):
    put(tmp_path / "a.jpg", turned(patch(), orientation, "JPEG")[1])
    stored, with_tag = turned(patch(), orientation)
    put(tmp_path / "a-masklabel.png", with_tag if tagged else encoded(stored))
    assert_aligned(build(tmp_path).train[0])


@pytest.mark.parametrize(
    "mask",
    [
        *(patch().convert(mode) for mode in ("1", "P", "RGB", "RGBA")),
        Image.fromarray(np.asarray(patch()).astype(np.uint16) * 257),
        Image.merge("LA", (Image.new("L", WIDE, 255), patch())),
    ],
    ids=lambda mask: mask.mode,
)
def test_masks_of_every_kind_of_png(tmp_path, mask):
    put(tmp_path / "a.png", encoded(patch()))
    put(tmp_path / "A-MaskLabel.PNG", encoded(mask))
    assert_aligned(build(tmp_path).train[0])


def test_alpha_is_used_only_when_asked(tmp_path):
    put(tmp_path / "cut.png", encoded(Image.new("RGBA", (96, 64), (9, 9, 9, 100))))
    put(tmp_path / "cut-masklabel.png", flat(50))
    put(tmp_path / "opaque.png", encoded(Image.new("RGBA", (96, 64), "red")))
    built = {source: build(tmp_path, masks=source) for source in ("auto", "alpha", "off")}
    assert [levels(each)["cut.png"] for each in built.values()] == [50, 100, 255]
    assert {(each.train[1].mask, each.train[1].mask_digest) for each in built.values()} == {
        (None, None)
    }
    put(tmp_path / "cut-masklabel.png", flat(51))
    assert len({each.fingerprint for each in (*built.values(), build(tmp_path))}) == 4


def test_two_pictures_with_one_stem_get_a_mask_each(tmp_path):
    first, second, alone = (put(tmp_path / name) for name in ("a.JPG", "a.png", "b.v1.png"))
    assert mask_path(alone).name == "b.v1-masklabel.png"
    put(tmp_path / "a-masklabel.png", flat(70))
    with Change(tmp_path, "masks") as change:
        write_mask(change, first, Image.new("L", (96, 64), 20))
        assert levels(build(tmp_path)) == {"a.JPG": 20, "a.png": 70, "b.v1.png": 255}
        write_mask(change, second, Image.new("RGB", (48, 32), (40, 40, 40)))
    assert levels(build(tmp_path)) == {"a.JPG": 20, "a.png": 40, "b.v1.png": 255}
    undo(tmp_path)
    assert levels(build(tmp_path)) == {"a.JPG": 70, "a.png": 70, "b.v1.png": 255}


def test_a_mask_folder_is_matched_by_name_and_is_not_trained_on(tmp_path):
    for name in ("x/a.jpg", "x/b.jpg", "x/same.jpg", "y/same.png", "c.jpg", "d.jpg"):
        put(tmp_path / name)
    put(tmp_path / "masks/x/a.png", encoded(Image.new("RGB", (96, 64), (10, 200, 200))))
    for name, level in {"b": 20, "same": 30, "c-masklabel": 40, "d": 50}.items():
        put(tmp_path / f"masks/{name}.png", flat(level))
    put(tmp_path / "d-masklabel.png", flat(60))
    assert levels(build({"path": tmp_path, "masks": "masks"})) == {
        "a.jpg": 10,
        "b.jpg": 20,
        "c.jpg": 40,
        "d.jpg": 60,
        "same.jpg": 255,
        "same.png": 255,
    }
    for folder, message in (("missing", "does not exist"), (tmp_path, "pictures themselves")):
        with pytest.raises(Refused, match=message):
            build({"path": tmp_path, "masks": folder})


def test_bad_masks_are_named_before_training(tmp_path):
    for name, mask in {"a": flat(255)[:-30], "b": flat(1)}.items():
        put(tmp_path / f"{name}.png")
        put(tmp_path / f"{name}-masklabel.png", mask)
    built = build(tmp_path)
    assert list(levels(built)) == ["b.png"]
    assert "Its mask a-masklabel.png cannot be used: it is cut off" in built.notices[0]
    assert "black all over: b.png" in " ".join(built.notices)
    assert len(build(tmp_path, masks="off").train) == 2


def test_scan_is_told_where_the_masks_are(impasto, tmp_path):
    put(tmp_path / "a.png", encoded(Image.new("RGBA", (96, 64), (200, 0, 0, 100))))
    put(tmp_path / "cut/a.png", flat(255))
    for options, count in ((["--masks", "cut"], "1 of 1"), (["--alpha"], "1 of 2")):
        notices = json.loads(impasto("scan", tmp_path, *options, "--json").stdout)["notices"]
        assert any(f"Masks are used for {count} picture" in notice for notice in notices)
