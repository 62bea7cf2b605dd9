"""Summarises a picture in a few hundred bytes, for finding duplicates and blur."""

import math
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from PIL import Image, ImageChops
from pydantic import Field

from impasto.dataset.media.animations import is_animated
from impasto.dataset.media.colour import is_transparent, to_srgb
from impasto.dataset.media.damage import check_inside
from impasto.dataset.media.formats import is_clip
from impasto.dataset.media.pictures import Size, decode

# A signature is a square grey thumbnail and two smaller chroma ones, whatever the aspect ratio.
GREY_SIDE = 16
COLOUR_SIDE = 4
_LENGTH = GREY_SIDE**2 + 2 * COLOUR_SIDE**2

# Focus is judged at about the size that models train at, and not at the camera's.
_JUDGED_SIDE = 512
JUDGED_SIZE = _JUDGED_SIDE, _JUDGED_SIDE
_WIDEST_EDGE = 8
_EDGE_SHARE = 0.0005  # Of all pixels. Small, so that a sharp subject on a soft background passes.
_FAINTEST_EDGE = 16


class Appearance(NamedTuple):
    thumbnail_signature: Annotated[bytes, Field(min_length=_LENGTH, max_length=_LENGTH)]
    edge_width: float  # Of its sharpest edges, in pixels. 0 if it has no edges.
    transparent: bool
    animated: bool
    suspect: bool  # It decodes, but may be damaged.


def examine(path: Path) -> tuple[Size, Appearance]:
    """Decode a file for its upright size and its appearance. Raises UnusablePicture."""
    transparent = False

    def convert(image: Image.Image, reduction: int) -> Image.Image:
        nonlocal transparent
        transparent = is_transparent(image)
        return to_srgb(image, reduction)

    picture, size = decode(path, JUDGED_SIZE, convert)
    grey = picture.convert("L")
    return size, Appearance(
        thumbnail_signature=_signature(picture, grey),
        edge_width=_edge_width(grey),
        transparent=transparent,
        animated=not is_clip(path.name) and is_animated(path),
        suspect=check_inside(path),
    )


def appearance_of_part(picture: Image.Image, whole: Appearance) -> Appearance:
    """Describe a crop or a cut's poster, read at JUDGED_SIZE, of a file that looks like `whole`."""
    grey = picture.convert("L")
    signature = _signature(picture, grey)
    return whole._replace(thumbnail_signature=signature, edge_width=_edge_width(grey))


def _signature(picture: Image.Image, grey: Image.Image) -> bytes:
    _, blue, red = _shrunk(picture, COLOUR_SIDE).convert("YCbCr").split()
    return _shrunk(grey, GREY_SIDE).tobytes() + blue.tobytes() + red.tobytes()


def _shrunk(picture: Image.Image, side: int) -> Image.Image:
    return picture.resize((side, side), Image.Resampling.BILINEAR, reducing_gap=6)


def _edge_width(grey: Image.Image) -> float:
    """Estimate the sharpest edges' width in pixels, on the worse axis: shake blurs only one."""
    scale = _JUDGED_SIDE / math.sqrt(grey.width * grey.height)
    if scale < 0.9:
        size = (math.ceil(grey.width * scale), math.ceil(grey.height * scale))
        grey = grey.resize(size, Image.Resampling.HAMMING)
    if min(grey.size) <= _WIDEST_EDGE:
        return 0
    widths = [0.0]
    for across, down in ((1, 0), (0, 1)):
        height = _largest_steps(grey, across * _WIDEST_EDGE, down * _WIDEST_EDGE)
        if height >= _FAINTEST_EDGE:
            widths.append(height / max(1, _largest_steps(grey, across, down)))
    return round(max(widths), 2)


def _largest_steps(grey: Image.Image, across: int, down: int) -> float:
    """Average the largest differences between pixels this far apart."""
    # ImageChops compares only the overlap of two images of different sizes.
    steps = ImageChops.difference(grey, grey.crop((across, down, *grey.size)))
    # The longer the stride, the more pixels see the same edge.
    wanted = max(4, _EDGE_SHARE * steps.width * steps.height) * (across + down)
    from_the_top = np.cumsum(steps.histogram()[:0:-1])
    return float(np.minimum(from_the_top, wanted).sum() / wanted)
