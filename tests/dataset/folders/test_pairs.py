import json

import numpy as np
import pytest

from impasto.dataset.examples.frames import read_before, read_fitted, read_frames
from impasto.dataset.synthetic import paint_pairs
from impasto.planning.resolve import resolve
from impasto.projects.work import Work
from impasto.settings.form import SettingsForm
from impasto.settings.overrides import build_settings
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


def put_all(root, *names):
    for shade, name in enumerate(names):
        put(root / name, encoded(np.full((64, 64, 3), shade, np.uint8)))


def sources(built):
    return {
        each.file.name: [file.name for file in (each.before, *(r.file for r in each.references))]
        for each in built.train
    }


def test_references_come_in_order_from_folders_and_numbers(impasto, tmp_path):
    put_all(tmp_path, "a.png", "a_1.png", "b.png", "in/a_0000.png", "in/a_1.png", "in/B_1.png")
    put_all(tmp_path / "hats", "a.png", "a_1.png", *(f"b_{n}.png" for n in range(11)))
    put(tmp_path / "in/b_2.png", encoded(quarters(size=(64, 256))))
    folders = [{"path": tmp_path, "before": "in", "references": "hats"}]
    built = build(folders)
    assert sources(built) == {
        "a.png": ["a_0000.png", "a.png"],
        "a_1.png": ["a_1.png", "a_1.png"],
        "b.png": ["B_1.png", "b_2.png", *(f"b_{n}.png" for n in range(11))],
    }
    scan = impasto("scan", tmp_path, "--before", "in", "--references", "hats", "--json")
    assert json.loads(scan.stdout)["items"][0]["references"] == [str(tmp_path / "hats/a.png")]
    put(tmp_path / "hats/a.png", encoded(quarters()))
    assert build(folders).fingerprint != built.fingerprint


def test_a_leftover_a_gap_and_a_missing_reference_are_named_and_not_trained_on(tmp_path):
    put_all(tmp_path / "out", "a.png", "b.png", "c.png")
    put_all(tmp_path / "in", "a.png", "a_1.png", "b_0.png", "b_2.png", "c.png")
    put_all(tmp_path / "hats", "a.png", "b.png")
    built = build([{"path": tmp_path / "out", "before": "../in", "references": ["../hats"]}])
    assert sources(built) == {"a.png": ["a.png", "a.png"]}
    gap, missing, leftover, _ = built.notices
    assert "b.png: Its pictures in" in gap
    assert "lack number 1" in gap
    assert "c.png: Its reference picture is missing" in missing
    assert "a_1.png" in leftover


def test_numbered_pictures_are_refused_by_a_model_of_one_and_unseen_by_an_old_run(
    tiny_model, tmp_path
):
    put_all(tmp_path / "out", "a.png", "b.png")
    put_all(tmp_path / "in", "a.png", "b_0.png", "b_1.png")
    data = {"folders": [{"path": tmp_path / "out", "before": "../in"}], "resolution": 64}
    given = {"model": {"source": str(tiny_model("qwen-image/edit"))}, "data": data}
    with pytest.raises(Refused, match=r"further references \(b_1.png\), but Qwen-Image-Edit"):
        resolve(given)
    assert sources(resolve(given | {"train": {"revision": 1}}).data) == {"a.png": ["a.png"]}


def test_several_folders_of_references_survive_the_form_and_a_move(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    folder = {"path": old / "out", "before": "../in", "references": [old / "a b", old / "c"]}
    work = Work(train=SettingsForm.of({"data": {"folders": [folder]}})).rebased(old, new)
    (moved,) = build_settings(work.train.overrides()).data.folders
    assert moved.references == (new / "a b", new / "c")
    assert "Further references: a b and c" in work.train.folders[0].summary()
