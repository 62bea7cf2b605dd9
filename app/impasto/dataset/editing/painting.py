"""Paints a picture's mask: brush, eraser and fill. Points are fractions of its width and height."""

from collections import deque
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from impasto.dataset.editing.journal import Change, require_folder, require_writable, writing
from impasto.dataset.folders.masks import Mask, mask_path, read_mask, write_mask
from impasto.dataset.media.pictures import Size, within
from impasto_system.errors import Refused

Place = tuple[float, float]

# Training downsamples masks 8x to latent size, so a larger mask would add nothing.
_LONGEST_SIDE = 2048
_STEPS_KEPT = 12
_HALF = 128


class Painting:
    """A mask that is being painted, with its last few steps to undo."""

    def __init__(self, mask: Image.Image) -> None:
        self.mask = mask
        self.is_changed = False
        self._earlier: deque[tuple[Image.Image, bool]] = deque(maxlen=_STEPS_KEPT)

    @classmethod
    def of(cls, picture: Path, size: Size, mask: Mask | None) -> Self:
        """Start from the picture's mask, or from a blank one."""
        size = within(size, _LONGEST_SIDE)
        return cls(read_mask(mask, picture, size) if mask else Image.new("L", size))

    def begin_stroke(self) -> None:
        """Start a stroke, whose lines are undone together."""
        self._become(self.mask.copy())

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
        if not all(0 <= share < 1 for share in place):
            return
        x, y = int(place[0] * self.mask.width), int(place[1] * self.mask.height)
        levels = np.array(self.mask)
        is_painted = levels >= _HALF
        area = _connected(is_painted == is_painted[y, x], x, y)
        levels[area] = 0 if is_painted[y, x] else 255
        self._become(Image.fromarray(levels))

    def invert(self) -> None:
        self._become(ImageOps.invert(self.mask))

    def undo(self) -> None:
        if self._earlier:
            self.mask, self.is_changed = self._earlier.pop()

    def require_paint(self) -> None:
        if self.mask.getbbox() is None:
            raise Refused("Nothing is painted.", "Paint what is to be learned.")

    def save(self, root: Path, picture: Path) -> Path:
        self.require_paint()
        require_place_for_mask(picture)
        with Change(root, f"Paint the mask of {picture.name}") as change:
            return write_mask(change, picture, self.mask)

    def _become(self, mask: Image.Image) -> None:
        self._earlier.append((self.mask, self.is_changed))
        self.mask, self.is_changed = mask, True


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


def _connected(alike: np.ndarray, x: int, y: int) -> np.ndarray:
    """Flood-fill by whole runs of a row. Pillow's fill goes pixel by pixel, and takes seconds."""
    height, width = alike.shape
    # A column of padding ends the last run of each row.
    stride = width + 1
    flat = np.pad(alike, ((0, 0), (0, 1))).ravel()
    edges = np.flatnonzero(np.diff(flat, prepend=False))
    starts, ends = edges[::2], edges[1::2]
    touching = [
        (np.searchsorted(ends, starts + shift, "right"), np.searchsorted(starts, ends + shift))
        for shift in (-stride, stride)
    ]
    area = np.zeros_like(flat)
    waiting = [int(np.searchsorted(ends, y * stride + x, "right"))]
    while waiting:
        run = waiting.pop()
        if not area[starts[run]]:
            area[starts[run] : ends[run]] = True
            for first, beyond in touching:
                waiting += range(first[run], beyond[run])
    return area.reshape(height, stride)[:, :width]
