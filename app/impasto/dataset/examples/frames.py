"""Reads an example's pixels as the trainer sees them."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from impasto.dataset.examples.buckets import Framing, centred
from impasto.dataset.examples.training_set import Example
from impasto.dataset.folders.scan import Reference
from impasto.dataset.media.animations import read_animation
from impasto.dataset.media.colour import to_srgb
from impasto.dataset.media.digests import PictureChanged, file_digest, unchanged
from impasto.dataset.media.formats import is_clip
from impasto.dataset.media.parts import Crop, Part, cropped, read_part, span_of
from impasto.dataset.media.pictures import Decoded, Size, decode, reading_clip, reduction_to


def read_frames(example: Example) -> NDArray[np.uint8]:
    """Read frames as `T, H, W, 3`. Raises PictureChanged if the file changed since the scan."""
    with unchanged(example.file, example.digest):
        if example.fps is None:
            return np.array(read_framed(example.file, example.framing, example.part))[None]
        played = _played(example.file, example.fps, example.frames, example.part, example.window)
        return _stacked(played, example.framing.bucket, example.frames)


def read_framed(path: Path, framing: Framing, part: Part | None = None) -> Image.Image:
    """Read a picture as it is trained on, at exactly the bucket's size."""
    width, height = framing.scaled
    # Decoders downscale by plain averaging, so decode at twice the size and finish with Lanczos.
    picture, _ = _read_exactly(path, part, (2 * width, 2 * height))
    return framing.cut_out(picture, Image.Resampling.LANCZOS)


def read_framed_mask(example: Example) -> Image.Image:
    """Read the mask in mode L, cropped like the frames. An example with none gets a white one."""
    mask, framing, part = example.mask, example.framing, example.part
    if mask is None:
        return Image.new("L", framing.bucket, 255)
    try:
        digest = file_digest(mask.file)
    except OSError as error:
        raise PictureChanged(mask.file) from error
    # The mask is cached under `example.mask_digest`, so the file must still match that digest.
    if mask.digest(digest) != example.mask_digest:
        raise PictureChanged(mask.file)
    with unchanged(mask.file, digest):
        size = part.source_size if isinstance(part, Crop) else framing.source
        whole = cropped(mask.upright(example.file, size), part)
    # A sharper filter would ring, and put weight where the mask is black.
    return framing.cut_out(whole, Image.Resampling.BILINEAR)


def read_before(example: Example) -> NDArray[np.uint8]:
    """Read the picture before the edit, framed like the one after it, as `H, W, 3`."""
    assert example.before, f"{example.file} is not half of a pair."
    with unchanged(example.before, example.before_digest):
        return read_fitted(example.before, example.framing.bucket, example.part)


def read_reference(reference: Reference, size: Size) -> NDArray[np.uint8]:
    """Read a further reference of an edit as `H, W, 3`. It follows no crop."""
    with unchanged(reference.file, reference.digest):
        return read_fitted(reference.file, size)


def read_fitted(path: Path, size: Size, part: Part | None = None) -> NDArray[np.uint8]:
    """Read a picture, or a clip's first frame, cropped to fill `size`, as `H, W, 3`."""
    if is_clip(path.name):
        return np.array(_stacked(_played(path, 1, 1, part), size, 1)[0])
    picture, whole = _read_exactly(path, part, (2 * size[0], 2 * size[1]))
    return np.array(centred(whole, size).cut_out(picture, Image.Resampling.LANCZOS))


def _read_exactly(path: Path, part: Part | None, at_least: Size) -> Decoded:
    """Read a picture. A crop is cut out at full size, so it reads as a file of its pixels would."""
    if part is None:
        return decode(path, at_least)
    picture = read_part(path, part)
    return Decoded(picture.reduce(reduction_to(picture.size, at_least)), picture.size)


def _stacked(played: Iterable[Image.Image], size: Size, count: int) -> NDArray[np.uint8]:
    frames = np.empty((count, size[1], size[0], 3), np.uint8)
    for index, frame in enumerate(played):
        fitted = centred(frame.size, size).cut_out(frame, Image.Resampling.LANCZOS)
        frames[index] = np.asarray(fitted)
    return frames


def _played(
    path: Path, fps: float, count: int, part: Part | None, window: int = 0
) -> Iterator[Image.Image]:
    start, end = span_of(part)
    start += window / fps
    if not is_clip(path.name):
        yield from (cropped(frame, part) for frame in read_animation(path, fps, count, start))
        return
    from impasto.dataset.media.video import read_retimed

    with reading_clip(path):
        yield from map(to_srgb, read_retimed(path, fps, count, start, end))
