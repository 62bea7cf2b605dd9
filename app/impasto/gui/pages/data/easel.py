"""The canvas on which a mask is painted, with zoom and pan."""

import math
import tkinter as tk
from collections.abc import Callable
from typing import Literal, NamedTuple

from PIL import Image, ImageTk

from impasto.dataset.editing.painting import Painting, Place, veil
from impasto.dataset.media.headers import Box
from impasto.dataset.media.pictures import Size
from impasto.gui.jobs import SingleJob
from impasto.gui.state.viewport import Viewport
from impasto.gui.style import look
from impasto.gui.widgets.drawing import Drawing
from impasto.gui.widgets.scrolling import SHIFT

Tool = Literal["brush", "eraser", "fill", "subject"]
_BRUSHES = (4, 8, 12, 20, 32, 48, 72, 110, 160)
_AWAY = -1000, -1000
ZOOM_STEP = 1.25
# A drag of fewer pixels is a click.
_LEAST_BOX = 8


class Layers(NamedTuple):
    painting: Painting
    # Of the mask's size.
    picture: Image.Image


class Easel(Drawing):
    """`find` is asked for the subject in a box of the picture. Input waits while `work` runs."""

    def __init__(
        self, parent: tk.Misc, layers: Layers, room: Size, find: Callable[[Box], None]
    ) -> None:
        super().__init__(parent, room[1])
        self.tool: Tool = "brush"
        self.work, self._find = SingleJob(self), find
        self._brush, self._pointer, self._held = _BRUSHES.index(48), _AWAY, _AWAY
        # Where the stroke has got to, or where the box began.
        self._last: Place | None = None
        self._box_from: tuple[int, int] | None = None
        self.canvas.configure(width=room[0], cursor="crosshair")
        self.canvas.bind("<B1-Motion>", self._drag)
        self.canvas.bind("<ButtonRelease-1>", self._release)
        self.canvas.bind("<Motion>", lambda event: self._point_at(event.x, event.y))
        self.canvas.bind("<Leave>", lambda _: self._point_at(*_AWAY))
        for button in (2, 3):
            self.canvas.bind(f"<Button-{button}>", self._take_hold)
            self.canvas.bind(f"<B{button}-Motion>", self._pan)
        self.show(layers, room)

    def show(self, layers: Layers, room: Size) -> None:
        self.painting, self.picture = layers
        self._view, self._last = Viewport(self.picture.size, room), None
        # The visible part of the picture, plain and hatched, which a stroke does not change.
        self._seen: tuple[object, Image.Image, Image.Image] | None = None
        self.redraw()

    def take(self, tool: Tool) -> None:
        self.tool, self._last, self._box_from = tool, None, None
        self.redraw()

    def resize_brush(self, steps: int) -> None:
        self._brush = max(0, min(self._brush + steps, len(_BRUSHES) - 1))
        self._point_at(*self._focus)

    def zoom(self, factor: float) -> None:
        self._view.zoom_by(factor, *self._focus)
        self.redraw()

    def undo(self) -> None:
        if not self.work.is_running:
            self._last = None
            self.painting.undo()
            self.redraw()

    def invert(self) -> None:
        if not self.work.is_running:
            self.painting.invert()
            self.redraw()

    def on_wheel(self, pixels: int, across: bool) -> None:
        if across:
            self.resize_brush(-1 if pixels > 0 else 1)
        else:
            self.zoom(1 / ZOOM_STEP if pixels > 0 else ZOOM_STEP)

    def draw(self) -> None:
        self._view.canvas = self.width, self.height
        box, size = visible = self._view.visible()
        if not self._seen or self._seen[0] != visible:
            is_large = size[0] >= 3 * (box[2] - box[0])
            method = Image.Resampling.NEAREST if is_large else Image.Resampling.BILINEAR
            picture = self.picture.resize(size, method, box)
            self._seen, self._shown = (visible, picture, veil(picture)), ImageTk.PhotoImage(picture)
        _, picture, hatched = self._seen
        mask = self.painting.mask.resize(size, Image.Resampling.NEAREST, box)
        self._shown.paste(Image.composite(picture, hatched, mask))
        self.paste_in_middle(self._shown)
        self._point_at(*self._pointer)

    def on_click(self, event: tk.Event) -> None:
        self._last, place = None, self._view.place_at(event.x, event.y)
        if self.work.is_running:
            return
        if self.tool == "subject":
            self._box_from = event.x, event.y
        elif self.tool == "fill":
            self._change(lambda: self.painting.fill(place))
        else:
            self.painting.begin_stroke()
            self._last = place
            self._drag(event)

    @property
    def _focus(self) -> tuple[int, int]:
        # After a click on a button the pointer is off the canvas.
        return (self.width // 2, self.height // 2) if self._pointer == _AWAY else self._pointer

    def _change(self, change: Callable[[], None]) -> None:
        self.work.run(lambda _: change(), lambda _: self.redraw())

    def _point_at(self, x: int, y: int) -> None:
        self._pointer = x, y
        self.canvas.delete("pointer")
        radius = look.px(_BRUSHES[self._brush]) / 2
        for more, colour in ((0, "white"), (1, "black")):
            if self._box_from:
                corners = (edge + more for edge in (*self._box_from, x, y))
                self.canvas.create_rectangle([*corners], outline=colour, tags="pointer")
            elif self.tool in ("brush", "eraser"):
                reach = radius + more
                ring = x - reach, y - reach, x + reach, y + reach
                self.canvas.create_oval(ring, outline=colour, tags="pointer")

    def _drag(self, event: tk.Event) -> None:
        self._point_at(event.x, event.y)
        if self._last is not None and not self.work.is_running:
            start, self._last = self._last, self._view.place_at(event.x, event.y)
            width = look.px(_BRUSHES[self._brush]) / self._view.extent[0]
            self.painting.line(start, self._last, width, erase=self.tool == "eraser")
            self.redraw()

    def _release(self, event: tk.Event) -> None:
        start, end, self._box_from = self._box_from, (event.x, event.y), None
        self._point_at(*end)
        if start is None or self.work.is_running:
            return
        place, size = self._view.place_at(*end), self.picture.size
        if math.dist(start, end) >= look.px(_LEAST_BOX):
            (left, right), (top, bottom) = (
                sorted(round(side * min(1, max(0, share))) for share in shares)
                for side, *shares in zip(size, self._view.place_at(*start), place, strict=True)
            )
            if left < right and top < bottom:
                self._find((left, top, right, bottom))
        elif self.painting.is_blank:
            self._find((0, 0, *size))
        else:
            drop = bool(int(event.state) & SHIFT)
            self._change(lambda: self.painting.pick(place, drop=drop))

    def _take_hold(self, event: tk.Event) -> None:
        self._held = event.x, event.y

    def _pan(self, event: tk.Event) -> None:
        (x, y), self._held = self._held, (event.x, event.y)
        self._pointer = self._held
        self._view.pan(event.x - x, event.y - y)
        self.redraw()
