"""Scenes are found within a frame, in footage that is made to mislead."""

import numpy as np
import pytest

from impasto.dataset.media.clips import find_scenes, measure_clip
from impasto_system.progress import SILENT
from tests.support.films import film
from tests.support.footage import as_filmed, faded, shot

FPS = 24


def scenes_in(tmp_path, *shots):
    clip = film(tmp_path / "raw.mp4", as_filmed(np.concatenate(shots)), FPS)
    return np.array(find_scenes(clip, measure_clip(clip), SILENT)) * FPS


def test_hard_cuts_are_found_to_the_frame_and_nothing_else_is(tmp_path):
    flashed = shot("astronaut.png", 40)
    flashed[12], flashed[13] = 255, flashed[13] + 70
    flashed[28] += 90
    shots = [
        flashed,
        shot("coffee.png", 20, (0, 0), (1, 1), zoom=0.4),  # A whip pan.
        shot("chelsea.png", 30, shake=0.04),
        shot("motorcycle_left.png", 12, (0, 0.2), (0.05, 0.2)),
        shot("motorcycle_left.png", 24, (0.6, 0.7), (0.7, 0.7)),  # Another view of the same.
        shot("rocket.jpg", 36, (0, 0), (1, 0.8), zoom=0.5, hold=3),  # Animation on threes.
        faded(shot("camera.png", 30), [1] * 8 + [*np.linspace(1, 0.55, 10)] + [0.55] * 12),
        faded(shot("coffee.png", 20), [0.25] * 20),  # Two shots at night.
        faded(shot("astronaut.png", 20), [0.25] * 20),
    ]
    edges = np.cumsum([0, *map(len, shots)])
    assert scenes_in(tmp_path, *shots) == pytest.approx(np.c_[edges[:-1], edges[1:]], abs=0.01)


def test_a_fade_belongs_to_no_scene(tmp_path):
    down = np.linspace(1, 0, 13)[1:]
    first = faded(shot("chelsea.png", 42), [1] * 30 + [*down])
    second = faded(shot("astronaut.png", 44, end=(0.5, 0.4)), [0, 0, *down[::-1]] + [1] * 30)
    assert scenes_in(tmp_path, first, second) == pytest.approx(np.array([[0, 30], [56, 86]]), abs=1)


def test_nor_does_a_dissolve(tmp_path):
    first, second = shot("coffee.png", 46), shot("rocket.jpg", 46)
    shares = np.linspace(0, 1, 18)[1:-1]
    mixed = faded(first[30:], 1 - shares) + faded(second[:16], shares)
    (start, end), (next_start, next_end) = scenes_in(tmp_path, first[:30], mixed, second[16:])
    assert (start, next_end) == pytest.approx((0, 76), abs=0.01)
    assert 23 <= round(end) <= 30
    assert 46 <= round(next_start) <= 53
