"""Raw footage made of real photos, with pans, shakes and noise, whose scenes are known."""

import functools
from pathlib import Path

import numpy as np
import skimage.data
from numpy.typing import ArrayLike
from PIL import Image

from impasto.dataset.media.pictures import Size, read_picture
from impasto.dataset.media.scenes import Array

SIZE = 160, 96
_read = functools.cache(read_picture)


def shot(
    name: str,
    count: int,
    start: ArrayLike = (0.1, 0.3),
    end: ArrayLike = (0.2, 0.3),
    zoom: float = 0.6,
    shake: float = 0,
    hold: int = 1,
    size: Size = SIZE,
) -> Array:
    """Pan from `start` to `end`, given as fractions of the room there is. Frames are floats."""
    picture, dice = _read(Path(skimage.data.data_dir, name)), np.random.default_rng(count)
    width = zoom * picture.width
    height = width * size[1] / size[0]
    room = np.array([picture.width - width, picture.height - height])
    places = np.linspace(np.asarray(start), np.asarray(end), count) + dice.normal(
        0, shake, (count, 2)
    )
    frames = []
    for left, top in places[np.arange(count) // hold * hold].clip(0, 1) * room:
        box = left, top, min(left + width, picture.width), min(top + height, picture.height)
        frames.append(np.asarray(picture.resize(size, Image.Resampling.BILINEAR, box), np.float32))
    return np.stack(frames)


def faded(frames: Array, levels: ArrayLike) -> Array:
    return frames * np.asarray(levels, np.float32)[:, None, None, None]


def as_filmed(frames: Array) -> Array:
    noise = np.random.default_rng(0).normal(0, 2, frames.shape)
    return (frames + noise).clip(0, 255).astype(np.uint8)
