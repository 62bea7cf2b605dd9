"""Painting a mask."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from impasto.dataset.editing.painting import Painting
from impasto_system.errors import Refused


@pytest.mark.parametrize("seed", range(8))
def test_fill_agrees_with_pillows(seed):
    noise = np.random.default_rng(seed).random((30, 41)) < 0.3 + seed / 20
    expected = Image.fromarray(noise.astype(np.uint8) * 255).copy()
    painting, x, y = Painting(expected.copy()), (0, 40, 17)[seed % 3], (0, 29)[seed % 2]
    ImageDraw.floodfill(expected, (x, y), 255 - expected.getpixel((x, y)))
    painting.fill(((x + 0.5) / 41, (y + 0.5) / 30))
    assert painting.mask.tobytes() == expected.tobytes()


def test_a_stroke_is_undone_whole_and_an_empty_mask_is_not_saved(tmp_path):
    painting = Painting.of(tmp_path / "a.png", (8192, 4096), None)
    painting.begin_stroke()
    painting.line((0.25, 0.5), (0.5, 0.5), 1 / 16)
    painting.line((0.5, 0.5), (0.75, 0.5), 1 / 16)
    assert painting.mask.getbbox() == (448, 448, 1601, 577)
    painting.invert()
    assert painting.mask.getpixel((1024, 512)) == 0
    painting.undo()
    painting.undo()
    assert not painting.is_changed
    with pytest.raises(Refused, match="Nothing is painted"):
        painting.save(tmp_path, tmp_path / "a.png")
