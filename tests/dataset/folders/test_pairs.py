import json

import numpy as np
import pytest

from impasto.dataset.examples.frames import read_before, read_fitted, read_frames
from impasto.dataset.synthetic import paint_pairs
from impasto_system.errors import Refused
from tests.support.pictures import build, encoded, put, quarters


def test_halves_match_by_name_and_are_framed_alike(tmp_path):
    put(tmp_path / "a.v2.png", encoded(quarters(size=(100, 64))), "make it so")
    put(tmp_path / "before/A.v2.JPG", encoded(quarters(size=(300, 192)), "JPEG", quality=98))
    folders = [{"path": tmp_path, "before": "before"}]
    built = build(folders)
    (pair,) = built.train
    assert (pair.before.name, pair.captions, built.notices) == ("A.v2.JPG", ("make it so",), ())
    assert np.abs(read_before(pair).astype(int) - read_frames(pair)[0]).mean() < 3
    put(pair.before, encoded(quarters(size=(100, 64))))
    assert build(folders).fingerprint != built.fingerprint


def test_a_fitted_picture_is_cropped_and_not_squeezed(tmp_path):
    wide = np.zeros((64, 256, 3), np.uint8)
    wide[:, 64:192] = 255
    fitted = read_fitted(put(tmp_path / "a.png", encoded(wide)), (32, 48))
    assert (fitted.shape, fitted.min()) == ((48, 32, 3), 255)


def test_broken_pairs_are_named_in_training_and_in_the_scan(impasto, tmp_path):
    after = tmp_path / "edits"
    before = paint_pairs(after, 5, [(64, 64)])
    (before / "edit-00001.png").unlink()
    (after / "edit-00002.png").unlink()
    (after / "edit-00002.txt").unlink()
    put(before / "edit-00003.png", encoded(quarters()))
    put(before / "edit-00004.png", b"")
    built = build([{"path": after, "before": before}])
    assert [example.file.name for example in built.train] == ["edit-00000.png"]
    missing, shape, empty, alone = built.notices
    assert "edit-00001.png: Its before picture is missing" in missing
    assert "another shape, 96 x 64" in shape
    assert "edit-00004.png cannot be used. The file is empty" in empty
    assert "No picture after the edit" in alone
    assert "edit-00002.png" in alone

    report = json.loads(impasto("scan", after, "--before", before, "--json").stdout)
    assert [item["usable"] for item in report["items"]] == [True, False, False, False]
    assert report["items"][0]["before"] == str(before / "edit-00000.png")
    assert report["unmatched_before"] == [str(before / "edit-00002.png")]


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        ("gone", "does not exist"),
        (".", "edited pictures too"),
        ("../other", r"missing[^/]*/[^.]*other"),
    ],
)
def test_a_before_folder_that_cannot_work_is_refused(tmp_path, before, cause):
    put(tmp_path / "after/a.png")
    put(tmp_path / "other/b.png")
    with pytest.raises(Refused, match=cause):
        build([{"path": tmp_path / "after", "before": before}])
