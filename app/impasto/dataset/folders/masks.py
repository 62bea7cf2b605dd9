"""Masks say which part of a picture is trained on: white is all of it, black the least."""

import functools
import hashlib
import io
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from PIL import Image, ImageChops

from impasto.dataset.editing.journal import Change
from impasto.dataset.examples.buckets import Framing, cut_out
from impasto.dataset.folders.walk import MASK_SUFFIX, side_file
from impasto.dataset.media.colour import Channel, to_channel
from impasto.dataset.media.digests import PictureChanged, file_digest, unchanged
from impasto.dataset.media.pictures import Size, UnusablePicture, decode, turned_like, unreadable
from impasto_system.errors import ImpastoError

# Sides that were rounded, as to a multiple of 8, still make the same shape.
_SAME_SHAPE = math.log(1.05)
_NEARLY_BLACK = 8


class UnusableMask(ImpastoError):
    """A mask that cannot be read. `problem` says why, without the folder."""

    def __init__(self, path: Path, error: UnusablePicture) -> None:
        super().__init__(
            f"The mask {path} cannot be used: {error.problem}.", "Make it again, or delete it."
        )
        self.problem = f"its mask {path.name} cannot be used: {error.problem}"


@dataclass(frozen=True, slots=True)
class Mask:
    file: Path  # The picture itself, for its alpha.
    channel: Channel = "grey"
    inverted: bool = False


@dataclass(frozen=True, slots=True)
class CheckedMask:
    mask: Mask
    digest: str
    is_black: bool = False
    is_stretched: bool = False  # It has another shape than its picture.


class Masked(Protocol):
    """What is needed of a training example."""

    @property
    def file(self) -> Path: ...
    @property
    def framing(self) -> Framing: ...
    @property
    def mask(self) -> Mask | None: ...
    @property
    def mask_digest(self) -> str | None: ...


def mask_path(picture: Path) -> Path:
    """Where its mask is written: cat-masklabel.png, as other trainers expect.

    Where cat.jpg lies beside cat.png, each has its own: cat.jpg-masklabel.png.
    """
    return side_file(picture, MASK_SUFFIX)


def write_mask(change: Change, picture: Path, image: Image.Image) -> Path:
    """`image` lies over the upright picture, and may be of another size."""
    content = io.BytesIO()
    grey = to_channel(image, "grey")
    grey.info = {}
    grey.save(content, "PNG")
    path = mask_path(picture)
    change.write(path, content.getvalue())
    return path


def read_mask(mask: Mask, picture: Path, size: Size) -> Image.Image:
    """The whole mask in mode L, laid over the upright picture and scaled to `size`."""
    return _upright(mask, picture, size).resize(size, Image.Resampling.BILINEAR)


def read_framed_mask(example: Masked) -> Image.Image:
    """In mode L and of the bucket's size, pixel for pixel over `read_framed`. White if none."""
    framing = example.framing
    if example.mask is None:
        return Image.new("L", framing.bucket, 255)
    file = example.mask.file
    try:
        digest = file_digest(file)
    except OSError as error:
        raise PictureChanged(file) from error
    # What is read here is cached under the example's digest.
    if mask_digest(example.mask, digest) != example.mask_digest:
        raise PictureChanged(file)
    with unchanged(file, digest):
        whole = _upright(example.mask, example.file, framing.source)
    # A sharper filter would ring, and put weight where the mask is black.
    return cut_out(whole, framing, Image.Resampling.BILINEAR)


def check_mask(mask: Mask, picture: Path, size: Size) -> CheckedMask:
    """Read all of a mask file, for a picture of `size`. Raises UnusableMask."""
    whole = _upright(mask, picture, size)
    try:
        content = mask.file.read_bytes()
    except OSError as error:
        raise UnusableMask(mask.file, unreadable(mask.file, error)) from error
    return CheckedMask(
        mask,
        digest=mask_digest(mask, hashlib.sha256(content).hexdigest()),
        is_black=not any(whole.histogram()[_NEARLY_BLACK:]),
        is_stretched=not same_shape(whole.size, size),
    )


def mask_digest(mask: Mask, content_digest: str) -> str:
    reading = f"inverted {mask.channel}" if mask.inverted else mask.channel
    return hashlib.sha256(f"{reading} {content_digest}".encode()).hexdigest()


def _upright(mask: Mask, picture: Path, size: Size) -> Image.Image:
    try:
        whole = decode(mask.file, convert=functools.partial(_convert, mask.channel)).picture
    except UnusablePicture as error:
        raise UnusableMask(mask.file, error) from error
    if mask.inverted:
        whole = ImageChops.invert(whole)
    # Some tools draw the mask over a phone's picture as it is stored, lying on its side.
    if not same_shape(whole.size, size) and same_shape(whole.size, (size[1], size[0])):
        return turned_like(picture, whole)
    return whole


def _convert(channel: Channel, image: Image.Image, reduction: int) -> Image.Image:
    return to_channel(image, channel).reduce(reduction)


def same_shape(one: Size, other: Size) -> bool:
    return abs(math.log(one[0] * other[1] / (one[1] * other[0]))) <= _SAME_SHAPE
