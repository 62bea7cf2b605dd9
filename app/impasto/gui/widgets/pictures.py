"""Thumbnails for a canvas, loaded off the Tk thread and kept in an LRU cache."""

import math
import time
from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageOps, ImageTk

from impasto.dataset.media.parts import Part, read_part
from impasto.dataset.media.pictures import Size, UnusablePicture
from impasto.gui.jobs import SingleJob
from impasto.gui.style import look, rounded
from impasto.gui.widgets.drawing import Drawing

_SECONDS_PER_BATCH = 0.06
_MOST_PER_BATCH = 32
_DIMMING = 0.7
_KEPT_PIXELS, _KEPT_SCREENS = 2_500_000, 4


class Tile(NamedTuple):
    file: Path
    # Anything that changes when the file does.
    version: Hashable
    size: Size
    # If given, the picture is cut to this shape and shown whole on a card. Else it fills the tile.
    shape: Size | None = None
    is_dimmed: bool = False
    part: Part | None = None


def resized(picture: Image.Image, box: Size, cover: bool) -> Image.Image:
    """Scale a picture to cover or to fit a box. A tiny one shows its pixels, not a blur."""
    is_tiny = 2 * max(picture.size) <= max(box)
    method = Image.Resampling.NEAREST if is_tiny else Image.Resampling.LANCZOS
    if cover:
        return ImageOps.fit(picture, box, method)
    return picture.resize(_fitted(picture.size, box), method)


def thumbnail(tile: Tile, card: str) -> Image.Image:
    size = _fitted(tile.shape, tile.size) if tile.shape else tile.size
    picture, whole = (
        resized(read_part(tile.file, tile.part, size), size, True),
        Image.new("RGB", tile.size, card),
    )
    shown = whole.copy()
    shown.paste(picture, ((whole.width - size[0]) // 2, (whole.height - size[1]) // 2))
    return Image.blend(shown, whole, _DIMMING) if tile.is_dimmed else shown


def _fitted(shape: Size, box: Size) -> Size:
    scale = min(box[0] / shape[0], box[1] / shape[1])
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


class Tiles:
    """A cache of thumbnails. Call `get` for each while drawing, and then `load_missing`."""

    def __init__(self, owner: Drawing) -> None:
        self._owner, self._behind, self._job = owner, owner.paper, SingleJob(owner)
        self._kept: dict[Tile, ImageTk.PhotoImage | None] = {}
        self._shown: list[Tile] = []

    def get(self, tile: Tile) -> ImageTk.PhotoImage:
        self._shown.append(tile)
        if tile in self._kept:
            self._kept[tile] = self._kept.pop(tile)
        return self._kept.get(tile) or look.plate(tile.size, look.colours.raised, self._behind)

    def load_missing(self) -> None:
        shown, self._shown = self._shown, []
        if shown:
            fitting = _KEPT_PIXELS // math.prod(shown[0].size)
            room = max(len(shown), min(fitting, _KEPT_SCREENS * len(shown)))
            for oldest in list(self._kept)[:-room]:
                del self._kept[oldest]
        missing = [tile for tile in shown if tile not in self._kept][:_MOST_PER_BATCH]
        if missing and not self._job.is_running:
            self._job.run(lambda _: self._read(missing), self._keep)

    def _read(self, tiles: list[Tile]) -> dict[Tile, Image.Image | None]:
        deadline = time.monotonic() + _SECONDS_PER_BATCH
        pictures: dict[Tile, Image.Image | None] = {}
        for tile in tiles:
            try:
                picture = thumbnail(tile, look.colours.card)
                pictures[tile] = rounded(picture, look.radius, self._behind)
            except UnusablePicture:
                pictures[tile] = None
            if time.monotonic() > deadline:
                break
        return pictures

    def _keep(self, pictures: dict[Tile, Image.Image | None]) -> None:
        for tile, picture in pictures.items():
            self._kept[tile] = ImageTk.PhotoImage(picture) if picture else None
        self._owner.redraw()
