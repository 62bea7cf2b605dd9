"""Crop to faces, with a graph that has YuNet's inputs and outputs and takes red for a face."""

import pytest
from PIL import Image

from impasto.captioning.faces import crop_to_faces
from impasto.dataset.editing.save_parts import Draft, parts_of, save_parts
from impasto.dataset.media.parts import Crop, read_part
from impasto_system.errors import Refused
from impasto_system.progress import SILENT
from tests.support.random_captioners import save_detector, save_tagger
from tests.support.scans import scanned


def test_every_face_gets_a_crop_inside_the_picture(tmp_path):
    (folder := tmp_path / "set").mkdir()
    picture = Image.new("RGB", (1280, 640), "blue")
    picture.save(folder / "nobody.png")
    for left, top in ((640, 256), (0, 0)):
        picture.paste("red", (left, top, left + 64, top + 64))
    picture.save(folder / "two.png")
    sources = scanned(folder).items
    outcome = crop_to_faces(sources, save_detector(tmp_path / "yunet.onnx"), "replace", SILENT)
    boxes = [crop.box for crop in outcome.saved[folder / "two.png"]]
    assert boxes == [(0, 0, 307, 307), (518, 150, 825, 457)]
    assert "sees no face" in outcome.skipped[folder / "nobody.png"]
    with pytest.raises(Refused, match="not a YuNet face detector"):
        crop_to_faces(sources, str(save_tagger(tmp_path / "tagger")), "replace", SILENT)


def test_a_picture_that_was_only_rotated_is_searched_upright(tmp_path):
    picture = Image.new("RGB", (1280, 640), "blue")
    picture.paste("red", (640, 256, 704, 320))
    picture.rotate(90, expand=True).save(file := tmp_path / "sideways.png")
    turned = Draft(Crop((0, 0, 640, 1280), (640, 1280), 90))
    save_parts([(scanned(tmp_path).items[0], [turned])], "Rotate")
    detector = save_detector(tmp_path / "yunet.onnx")
    crop_to_faces(scanned(tmp_path).items, detector, "missing", SILENT)
    (crop,) = parts_of(file)
    assert read_part(file, crop).tobytes() == picture.crop((518, 150, 825, 457)).tobytes()
