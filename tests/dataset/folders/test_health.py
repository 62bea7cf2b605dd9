import itertools
import json
import shutil
from pathlib import Path

import pytest
import skimage.data
from PIL import Image, ImageFilter, ImageOps

from impasto.dataset.editing.journal import undo
from impasto.dataset.editing.part_lists import PARTS_FILE, part_list_content
from impasto.dataset.editing.picture_lists import bring_back, leave_out
from impasto.dataset.folders import duplicates
from impasto.dataset.media.appearance import examine
from impasto.dataset.media.parts import Crop
from impasto.dataset.media.pictures import read_picture
from impasto.dataset.synthetic import paint_sunsets
from impasto_system.errors import Refused
from tests.support.pictures import build, contents, encoded, put
from tests.support.scans import health, photo

# The two motorcycles are one scene, taken from a hand's width apart.
PHOTOS = [
    *("astronaut.png", "brick.png", "camera.png", "cell.png", "chelsea.png", "clock_motion.png"),
    *("coffee.png", "coins.png", "grass.png", "gravel.png", "hubble_deep_field.jpg", "ihc.png"),
    *("moon.png", "motorcycle_left.png", "motorcycle_right.png", "page.png", "retina.jpg"),
    *("rocket.jpg", "text.png"),
]


def jpeg(picture, quality=92):
    return encoded(picture, "JPEG", quality=quality)


def test_all_copies_of_real_photos_are_found_and_no_others_paired(tmp_path):
    expected = []
    for name in PHOTOS:
        picture = photo(name)
        files = {
            name: Path(skimage.data.data_dir, name).read_bytes(),
            f"half {name}": jpeg(ImageOps.scale(picture, 0.5), 60),
            f"rough {name}": jpeg(picture, 15),
            f"mirrored {name}": jpeg(ImageOps.mirror(picture)),
            f"squashed {name}": jpeg(picture.resize((160, 160))),
            f"all {name}": encoded(ImageOps.mirror(ImageOps.scale(picture, 0.37)), "WEBP"),
        }
        for file, content in files.items():
            put(tmp_path / file, content)
        expected.append((name, set(files)))
    groups = health(tmp_path)["near_duplicates"]
    assert sorted((group[0], set(group)) for group in groups) == expected


def test_parts_of_one_photo_are_not_copies(tmp_path):
    signatures = []
    for name in ("astronaut.png", "brick.png", "coffee.png", "grass.png", "hubble_deep_field.jpg"):
        picture = photo(name)
        for left, top in itertools.product(range(0, 200, 40), repeat=2):
            part = jpeg(picture.crop((left, top, left + 200, top + 200)))
            signatures.append(examine(put(tmp_path / "part.jpg", part))[1].thumbnail_signature)
    assert duplicates.find_duplicates(signatures) == []


def test_the_trees_find_what_comparing_every_pair_does(tmp_path, monkeypatch):
    paths = paint_sunsets(tmp_path, 300, ((96, 64),))
    for path in paths[:100]:
        paths.append(put(path.with_suffix(".jpg"), jpeg(ImageOps.mirror(read_picture(path)), 75)))
    signatures = [examine(path)[1].thumbnail_signature for path in paths]
    groups = duplicates.find_duplicates(signatures)
    assert groups == [[number, 300 + number] for number in range(100)]
    monkeypatch.setattr(duplicates, "_LEAF_SIZE", len(paths))
    assert duplicates.find_duplicates(signatures) == groups


def test_copies_do_not_straddle_the_split(tmp_path):
    for path in paint_sunsets(tmp_path / "one", 24, ((96, 64),)):
        copy = ImageOps.mirror(read_picture(path)).resize((120, 80))
        put(tmp_path / "two" / path.name, jpeg(copy))
    built = build([tmp_path / "one", tmp_path / "two"], pictures=4)
    held_out = {example.file.name for example in built.validation}
    assert (len(held_out), len(built.train)) == (4, 40)
    assert not held_out & {example.file.name for example in built.train}
    assert "with them 4 duplicates" in built.notices[-1]


def test_a_long_burst_is_not_what_is_held_out(tmp_path):
    (burst, *_) = paint_sunsets(tmp_path, 3, ((96, 64),))
    for quality in range(60, 100):
        put(tmp_path / f"{quality}.jpg", jpeg(read_picture(burst), quality))
    assert len(build(tmp_path, pictures=2).train) == 41


def test_blur_is_told_from_a_soft_background_and_from_darkness(tmp_path):
    blurry = ["shaken.jpg"]
    put(tmp_path / "shaken.jpg", jpeg(photo("clock_motion.png")))
    put(tmp_path / "flat.jpg", jpeg(Image.new("RGB", (300, 300), "grey")))
    for name in ("astronaut.png", "chelsea.png", "coffee.png", "moon.png", "rocket.jpg"):
        sharp = photo(name)
        portrait = sharp.filter(ImageFilter.GaussianBlur(3))
        put(tmp_path / f"soft {name}", jpeg(portrait))
        blurry.append(f"soft {name}")
        portrait.paste(sharp.crop((100, 60, 340, 300)), (100, 60))
        put(tmp_path / f"portrait {name}", jpeg(portrait))
        put(tmp_path / f"sharp {name}", jpeg(sharp))
        put(tmp_path / f"dark {name}", jpeg(sharp.point(lambda level: level // 3)))
    put(tmp_path / "large.jpg", jpeg(ImageOps.scale(photo("coffee.png"), 4)))
    assert health(tmp_path)["blurry"] == [blurry]


@pytest.fixture
def flawed(tmp_path):
    sizes = [(256, 256)] * 5 + [(180, 180), (2000, 256)]
    captions = ["ohwx, a", "[trigger] b", "Ohwx, same", "ohwx,  same", "ohwxy", "ohwx c", ""]
    for path, caption in zip(paint_sunsets(tmp_path, 7, sizes), captions, strict=True):
        path.with_suffix(".txt").unlink()
        put(tmp_path / path.name[-5:], path.read_bytes(), caption)
        path.unlink()
    put(tmp_path / "sub/0 (1).png", (tmp_path / "0.png").read_bytes(), "ohwx, d")
    return tmp_path


def test_each_flaw_is_named(flawed):
    assert health(flawed, trigger="ohwx") == {
        "exact_duplicates": [["0.png", "0 (1).png"]],
        "too_small": [["5.png"]],
        "heavy_crop": [["6.png"]],
        "no_caption": [["6.png"]],
        "same_caption": [["2.png", "3.png"]],
        "no_trigger": [["4.png"]],
    }
    assert "no_trigger" not in health({"path": flawed, "trigger": ""}, trigger="x")


def test_the_command_reports_health_and_leaves_pictures_out(flawed, impasto):
    arguments = ("scan", flawed, "--resolution", 256, "--trigger", "ohwx")
    first = json.loads(impasto(*arguments, "--json").stdout)["health"]
    assert first[0]["paths"] == ["0.png", "sub/0 (1).png"]
    text = impasto(*arguments, "--leave-out", "sub", "--leave-out", flawed / "5.png").stdout
    assert "6 pictures to train on, 0 skipped, 2 left out" in text
    assert [each["remedy"] in text for each in first] == [False, False, True, True, True, True]
    items = json.loads(impasto(*arguments, "--bring-back", "5.*", "--json").stdout)["items"]
    assert [(i["path"], i["usable"]) for i in items if i["left_out"]] == [("sub/0 (1).png", False)]
    assert "matches 'typo.png'" in impasto(*arguments, "--leave-out", "typo.png", status=2).stderr


def test_leaving_out_moves_with_the_folder_and_touches_no_picture(tmp_path):
    root = tmp_path / "set"
    for name in ("a.png", "sub/a.png", "sub/é.png"):
        put(root / name)
    start = contents(root)
    leave_out(root, ["sub/é.png"])
    assert contents(root).items() > start.items()
    shutil.copytree(root / "sub", tmp_path / "copy")
    built = build(tmp_path / "copy")
    assert [example.file.name for example in built.train] == ["a.png"]
    assert "Left out by choice: é.png." in built.notices
    bring_back(root, ["sub/é.png"])
    assert contents(root) == start
    undo(root)
    assert len(build(root).train) == 2
    put(root / "sub/impasto-left-out.json", b"{")
    with pytest.raises(Refused, match="left out, cannot be read"):
        build(root)


def test_a_crop_that_its_mask_covers_is_found(tmp_path):
    put(tmp_path / "a.png", encoded(photo("astronaut.png")))
    mask = Image.new("L", (512, 512))
    mask.paste(255, (0, 0, 200, 512))
    mask.save(tmp_path / "a-masklabel.png")
    crops = [Crop((256 * n, 0, 256 * n + 256, 256), (512, 512), 0, n + 1) for n in (0, 1)]
    (tmp_path / PARTS_FILE).write_bytes(part_list_content({"a.png": crops}))
    assert health(tmp_path)["black_mask"] == [["a.png#2"]]
