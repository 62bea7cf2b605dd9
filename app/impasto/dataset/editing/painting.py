"""Paints a picture's mask: brush, eraser, fill and pick. Points are fractions of its sides."""

from collections import deque
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from impasto.dataset.editing.journal import Change, require_folder, require_writable, writing
from impasto.dataset.editing.subjects import HALF, Subjects, label_areas
from impasto.dataset.folders.masks import Mask, mask_path, read_mask, write_mask
from impasto.dataset.media.parts import Crop, Part, cropped
from impasto.dataset.media.pictures import Size, within
from impasto_system.errors import Refused

Place = tuple[float, float]

# Training downsamples masks 8x to latent size, so a larger mask would add nothing.
_LONGEST_SIDE = 2048
_STEPS_KEPT = 12


class Painting:
    """A mask that is being painted, with its last few steps to undo."""

    def __init__(self, mask: Image.Image, inset: tuple[Image.Image, Crop] | None = None) -> None:
        """`inset` is the whole file's mask, and the crop of it that `mask` stands for."""
        self.mask, self._inset = mask, inset
        self.is_changed = False
        self._earlier: deque[tuple[Image.Image, bool]] = deque(maxlen=_STEPS_KEPT)

    @classmethod
    def of(cls, picture: Path, size: Size, mask: Mask | None, part: Part | None = None) -> Self:
        """Start from the mask of a picture of `size` or of its crop, or from a blank one."""
        size = within(size, _LONGEST_SIDE)
        if not isinstance(part, Crop):
            return cls(read_mask(mask, picture, size) if mask else Image.new("L", size))
        # A file's crops share its mask, so those that were not painted must stay white.
        whole = read_mask(mask, picture, size) if mask else Image.new("L", size, 255)
        own = cropped(whole, part).resize(within(part.size, _LONGEST_SIDE))
        is_unmasked = ImageOps.invert(own).getbbox() is None
        return cls(Image.new("L", own.size) if is_unmasked else own, (whole, part))

    @property
    def is_blank(self) -> bool:
        return self.mask.getbbox() is None

    def begin_stroke(self) -> None:
        """Start a stroke, whose lines are undone together."""
        self.replace(self.mask.copy())

    def line(self, start: Place, end: Place, width: float, *, erase: bool = False) -> None:
        """Draw with a round brush, whose `width` is a fraction of the picture's width."""
        pen, level = ImageDraw.Draw(self.mask), 0 if erase else 255
        ends = [(x * self.mask.width, y * self.mask.height) for x, y in (start, end)]
        radius = max(0.5, width * self.mask.width / 2)
        pen.line(ends, level, round(2 * radius))
        for x, y in ends:
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), level)

    def fill(self, place: Place) -> None:
        """Paint the unpainted area around `place`, or erase the painted one."""
        if (pixel := self._pixel_at(place)) is None:
            return
        levels = np.array(self.mask)
        is_painted = levels >= HALF
        areas = label_areas(is_painted == is_painted[pixel])
        levels[areas == areas[pixel]] = 0 if is_painted[pixel] else 255
        self.replace(Image.fromarray(levels))

    def pick(self, place: Place, *, drop: bool = False) -> None:
        """Keep only the subject at `place`, or else drop it."""
        subjects, pixel = Subjects(self.mask), self._pixel_at(place)
        if pixel and (number := int(subjects.labels[pixel])):
            self.replace(subjects.without([number]) if drop else subjects.only([number]))

    def invert(self) -> None:
        self.replace(ImageOps.invert(self.mask))

    def undo(self) -> None:
        if self._earlier:
            self.mask, self.is_changed = self._earlier.pop()

    def require_paint(self) -> None:
        if self.is_blank:
            raise Refused("Nothing is painted.", "Paint what is to be learned.")

    def save(self, root: Path, picture: Path) -> Path:
        self.require_paint()
        require_place_for_mask(picture)
        with Change(root, f"Paint the mask of {picture.name}") as change:
            file = write_mask(change, picture, self._whole_mask())
        self.is_changed = False
        self._earlier.clear()
        return file

    def replace(self, mask: Image.Image) -> None:
        self._earlier.append((self.mask, self.is_changed))
        self.mask, self.is_changed = mask, True

    def _whole_mask(self) -> Image.Image:
        if self._inset is None:
            return self.mask
        whole, crop = self._inset
        left, top, right, bottom = box = crop.box_at(whole.size)
        turned_back = self.mask.rotate(crop.rotate, expand=True)
        whole.paste(turned_back.resize((right - left, bottom - top), Image.Resampling.BOX), box)
        return whole

    def _pixel_at(self, place: Place) -> tuple[int, int] | None:
        """Return a row and a column, or None outside the picture."""
        if not all(0 <= share < 1 for share in place):
            return None
        return int(place[1] * self.mask.height), int(place[0] * self.mask.width)


def require_place_for_mask(picture: Path) -> None:
    file = mask_path(picture)
    with writing(file):
        require_folder(file.parent)
        require_writable(file)


def veiled(picture: Image.Image, mask: Image.Image) -> Image.Image:
    """Hatch the picture where the mask is black. Hatching shows on any colour."""
    return Image.composite(picture, veil(picture), mask)


def veil(picture: Image.Image) -> Image.Image:
    diagonals = np.add.outer(np.arange(picture.height), np.arange(picture.width))
    stripes = np.where(diagonals % 12 < 3, 120, 30).astype(np.uint8)
    return Image.blend(picture, Image.fromarray(stripes).convert("RGB"), 0.62)
