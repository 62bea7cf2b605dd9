import json

import numpy as np
from PIL import Image

from tests.support.films import film
from tests.support.footage import as_filmed, shot
from tests.support.pictures import assert_shows, contents, encoded, put, quarters


def scan(impasto, folder, *options):
    return json.loads(impasto("scan", folder, "--json", *options).stdout)["items"]


def test_crops_are_scanned_refused_and_undone(impasto, tmp_path):
    colours = [[255, 0, 0], [0, 255, 0], [0, 0, 255], [255, 255, 0]]
    picture = put(tmp_path / "set/a.png", encoded(quarters(colours, (200, 100))))
    impasto("crop", picture, "--box", "0,0,100,50", "0,0,200,100", "--rotate", 90)
    first, second = scan(impasto, picture.parent, "--previews", tmp_path / "previews")
    assert [(each["name"], each["width"], each["height"]) for each in (first, second)] == [
        ("a.png#1", 50, 100),
        ("a.png#2", 100, 200),
    ]
    assert_shows(Image.open(first["preview"]), [colours[0]] * 4)
    assert_shows(Image.open(second["preview"]), [colours[n] for n in (2, 0, 3, 1)])

    before = contents(picture.parent)
    assert "outside the picture" in impasto("crop", picture, "--box", "0,0,201,50", status=2).stderr
    assert "Left 1 file with crops" in impasto("crop", picture.parent, "--rotate", 180).stdout
    assert "Removed 2 earlier crops" in impasto("crop", picture.parent, "--clear").stdout
    impasto("captions", picture.parent, "undo")
    assert contents(picture.parent) == before


def test_cuts_by_scene_and_by_hand(impasto, tmp_path):
    frames = np.concatenate([shot("coffee.png", 20), shot("chelsea.png", 28)])
    clip = film(tmp_path / "raw.mp4", as_filmed(frames), 16)
    impasto("cut", clip, "--scenes")
    impasto("cut", clip, "--add", "--range", "0:00.5-1", "--range", "2.0-2.5")
    spans = [(each["start"], each["end"], each["frames"]) for each in scan(impasto, tmp_path)]
    assert spans == [(0, 1.25, 20), (1.25, 3, 28), (0.5, 1, 8), (2, 2.5, 8)]
    assert "too short" in impasto("cut", clip, "--range", "1-1.1", status=2).stderr
