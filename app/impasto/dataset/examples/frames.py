"""Reads an example's pixels as the trainer sees them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from impasto.dataset.examples.buckets import centred, cut_out, read_framed
from impasto.dataset.examples.training_set import Example
from impasto.dataset.media.animations import read_animation
from impasto.dataset.media.colour import to_srgb
from impasto.dataset.media.digests import unchanged
from impasto.dataset.media.formats import is_clip
from impasto.dataset.media.pictures import Size, decode, reading_clip


def read_frames(example: Example) -> NDArray[np.uint8]:
    """Return `T, H, W, 3`. Raises PictureChanged if the file is no longer the example's."""
    with unchanged(example.file, example.digest):
        if example.fps is None:
            return np.array(read_framed(example.file, example.framing))[None]
        return _clip_frames(example.file, example.framing.bucket, example.fps, example.frames)


def read_before(example: Example) -> NDArray[np.uint8]:
    """The picture before the edit, framed like the one after it, as `H, W, 3`."""
    if example.before is None:
        raise ValueError(f"{example.file} is not half of a pair.")
    with unchanged(example.before, example.before_digest):
        return read_fitted(example.before, example.framing.bucket)


def read_fitted(path: Path, size: Size) -> NDArray[np.uint8]:
    """A picture, or a clip's first frame, cropped to fill `size`, as `H, W, 3`."""
    if is_clip(path.name):
        return np.array(_clip_frames(path, size, 1, 1)[0])
    picture, whole = decode(path, at_least=(2 * size[0], 2 * size[1]))
    return np.array(cut_out(picture, centred(whole, size), Image.Resampling.LANCZOS))


def _clip_frames(path: Path, size: Size, fps: float, count: int) -> NDArray[np.uint8]:
    frames = np.empty((count, size[1], size[0], 3), np.uint8)
    for index, frame in enumerate(_played(path, fps, count)):
        fitted = cut_out(frame, centred(frame.size, size), Image.Resampling.LANCZOS)
        frames[index] = np.asarray(fitted)
    return frames


def _played(path: Path, fps: float, count: int) -> Iterator[Image.Image]:
    if not is_clip(path.name):
        yield from read_animation(path, fps, count)
        return
    from impasto.dataset.media.video import read_retimed

    with reading_clip(path):
        yield from map(to_srgb, read_retimed(path, fps, count))
