"""Crop to faces, with a graph that has YuNet's inputs and outputs and takes red for a face."""

import numpy as np
import pytest
from PIL import Image

from impasto.captioning.convert.builder import FLOAT, building
from impasto.captioning.faces import crop_to_faces
from impasto_system.errors import Refused
from impasto_system.progress import SILENT
from tests.support.random_captioners import save_tagger
from tests.support.scans import scanned


def save_detector(file):
    """A cell of 32 px that is red all over is a face of twice that size."""
    with building(file) as graph:
        pixels = graph.input("input", FLOAT, [1, 3, 640, 640])
        red = graph.op("Gather", pixels, graph.constant([2]), axis=1)
        for stride in (8, 16, 32):
            cells, window = (640 // stride) ** 2, [stride, stride]
            mean = graph.op("AveragePool", red, kernel_shape=window, strides=window)
            share = graph.weight(np.array([(stride == 32) / 255]))
            score = graph.op("Mul", graph.reshape(mean, 1, cells, 1), share)
            nothing = graph.op("Mul", score, graph.weight(np.zeros(4)))
            box = graph.op("Add", nothing, graph.weight(np.array([0.5, 0.5, *np.log([2, 2])])))
            graph.output(f"cls_{stride}", score, [1, cells, 1])
            graph.output(f"obj_{stride}", score, [1, cells, 1])
            graph.output(f"bbox_{stride}", box, [1, cells, 4])
    return str(file)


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
