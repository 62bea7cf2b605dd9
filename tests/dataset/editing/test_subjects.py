import numpy as np
import pytest
from PIL import Image, ImageFilter
from skimage.measure import label

from impasto.dataset.editing.subjects import Subjects, label_areas

BOXES = {
    "speck": (2, 2, 10, 10),
    "left": (30, 40, 90, 160),
    "centre": (170, 50, 220, 160),
    "largest": (240, 20, 320, 200),
    "right": (340, 60, 400, 160),
}


def mask_of(*names):
    mask = Image.new("L", (400, 200))
    for name in names:
        mask.paste(255, BOXES[name])
    return mask.filter(ImageFilter.BoxBlur(2))


def test_areas_are_those_of_scikit_image():
    noise = np.random.default_rng(0).random((60, 70)) < 0.55
    assert (label_areas(noise) == label(noise, connectivity=1)).all()


@pytest.mark.parametrize("which", ["left", "centre", "largest", "right"])
def test_one_subject_is_kept_with_its_soft_edge(which):
    assert Subjects(mask_of(*BOXES)).choose(which).tobytes() == mask_of(which).tobytes()


def test_what_reaches_into_a_box_is_dropped():
    kept = Subjects(mask_of("centre", "largest", "right")).without_intruders()
    assert kept.tobytes() == mask_of("centre", "largest").tobytes()
