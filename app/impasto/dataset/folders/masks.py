"""Reads and writes loss masks: white areas are trained at full weight, black at the lowest."""

import hashlib
import io
import math
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageChops

from impasto.dataset.editing.journal import Change
from impasto.dataset.folders.walk import MASK_SUFFIX, side_file
from impasto.dataset.media.colour import Channel, to_channel
from impasto.dataset.media.parts import Crop, Part, cropped
from impasto.dataset.media.pictures import Size, decode, turned_like

# The aspect ratio tolerance, which allows for sides that were rounded, say to a multiple of 8.
_SAME_SHAPE = math.log(1.05)


@dataclass(frozen=True, slots=True)
class Mask:
    file: Path  # For an alpha mask, the picture itself.
    channel: Channel = "grey"
    inverted: bool = False

    def digest(self, file_digest: str) -> str:
        """Hash the file's digest together with the way in which the file is read."""
        reading = f"inverted {self.channel}" if self.inverted else self.channel
        return hashlib.sha256(f"{reading} {file_digest}".encode()).hexdigest()

    def upright(self, picture: Path, size: Size) -> Image.Image:
        """Decode in mode L, oriented like the picture of `size`. Raises UnusablePicture."""
        whole, _ = decode(self.file, convert=lambda image, _: to_channel(image, self.channel))
        if self.inverted:
            whole = ImageChops.invert(whole)
        # Some tools ignore EXIF orientation, and draw the mask over a phone's photo sideways.
        if not same_shape(whole.size, size) and same_shape(whole.size, (size[1], size[0])):
            return turned_like(picture, whole)
        return whole


def read_mask(mask: Mask, picture: Path, size: Size, part: Part | None = None) -> Image.Image:
    """Read the mask in mode L, laid over the upright picture or its `part`, scaled to `size`."""
    whole = mask.upright(picture, part.source_size if isinstance(part, Crop) else size)
    return cropped(whole, part).resize(size, Image.Resampling.BILINEAR)


def mask_path(picture: Path) -> Path:
    """Return the path for a picture's mask: cat-masklabel.png, as other trainers expect.

    Where cat.jpg lies beside cat.png, each has its own: cat.jpg-masklabel.png.
    """
    return side_file(picture, MASK_SUFFIX)


def write_mask(change: Change, picture: Path, image: Image.Image) -> Path:
    """Save `image` as the picture's mask. It may be any size, but must be upright."""
    content = io.BytesIO()
    grey = to_channel(image, "grey")
    grey.info = {}
    grey.save(content, "PNG")
    path = mask_path(picture)
    change.write(path, content.getvalue())
    return path


def same_shape(one: Size, other: Size) -> bool:
    return abs(math.log(one[0] * other[1] / (one[1] * other[0]))) <= _SAME_SHAPE
