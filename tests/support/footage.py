"""Raw footage made of real photos, with pans, shakes and noise, whose scenes are known."""

import functools

import numpy as np
from PIL import Image

from tests.support.scans import photo

SIZE = 160, 96
_photo = functools.cache(photo)


def shot(name, count, start=(0.1, 0.3), end=(0.2, 0.3), zoom=0.6, shake=0.0, hold=1, size=SIZE):
    """Pan from `start` to `end`, given as fractions of the room there is. Frames are floats."""
    picture, dice = _photo(name), np.random.default_rng(count)
    width = zoom * picture.width
    height = width * size[1] / size[0]
    room = np.array([picture.width - width, picture.height - height])
    places = np.linspace(start, end, count) + dice.normal(0, shake, (count, 2))
    frames = []
    for left, top in places[np.arange(count) // hold * hold].clip(0, 1) * room:
        box = left, top, min(left + width, picture.width), min(top + height, picture.height)
        frames.append(np.asarray(picture.resize(size, Image.Resampling.BILINEAR, box), np.float32))
    return np.stack(frames)


def faded(frames, levels):
    return frames * np.asarray(levels, np.float32)[:, None, None, None]


def as_filmed(frames):
    noise = np.random.default_rng(0).normal(0, 2, frames.shape)
    return (frames + noise).clip(0, 255).astype(np.uint8)
