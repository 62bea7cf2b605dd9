"""The editor for painting a picture's loss mask."""

import tkinter as tk
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from PIL import Image, ImageTk

from impasto.dataset.editing.painting import Painting, Place, require_place_for_mask, veil
from impasto.dataset.media.pictures import Size, read_picture
from impasto.gui.jobs import SingleJob
from impasto.gui.state.gallery import Entry
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Tabs
from impasto.gui.widgets.dialogs import Dialog, confirm
from impasto.gui.widgets.drawing import Drawing
from impasto.gui.widgets.layout import Box, at_left, at_right, on_key, stack
from impasto.gui.widgets.pictures import resized
from impasto.gui.widgets.text import hint

Tool = Literal["brush", "eraser", "fill"]
_TOOLS: dict[Tool, str] = {"brush": "Brush", "eraser": "Eraser", "fill": "Fill"}
_BRUSHES = (4, 8, 12, 20, 32, 48, 72, 110, 160)
_ADVICE = "Paint what is to be learned. What stays hatched counts little."
_AWAY = -1000, -1000


class Layers(NamedTuple):
    painting: Painting
    picture: Image.Image
    hatched: Image.Image


def room_in(window: tk.Misc) -> Size:
    """Return the size left for the picture after the editor's controls."""
    width = min(window.winfo_width() - look.px(120), look.px(960))
    return width, max(look.px(200), window.winfo_height() - look.px(250))


def load(entry: Entry, room: Size) -> Layers:
    """Load the picture and its mask. This is too slow to call on the Tk thread."""
    require_place_for_mask(entry.file)
    picture = resized(read_picture(entry.file, room), room, cover=False)
    painting = Painting.of(entry.file, entry.source_size or picture.size, entry.mask)
    return Layers(painting, picture, veil(picture))


class Easel(Drawing):
    def __init__(self, parent: tk.Misc, layers: Layers) -> None:
        self.painting, self._picture, self._hatched = layers
        super().__init__(parent, self._picture.height)
        self.tool: Tool = "brush"
        self.filling, self._brush, self._pointer = SingleJob(self), _BRUSHES.index(48), _AWAY
        self._last: Place | None = None
        self._shown = ImageTk.PhotoImage(self._picture)
        self.canvas.configure(width=max(self._picture.width, look.px(600)), cursor="crosshair")
        self.canvas.bind("<B1-Motion>", self._drag)
        self.canvas.bind("<Motion>", lambda event: self._point_at(event.x, event.y))
        self.canvas.bind("<Leave>", lambda _: self._point_at(*_AWAY))

    def take(self, tool: Tool) -> None:
        self.tool = tool
        self.redraw()

    def resize_brush(self, steps: int) -> None:
        self._brush = max(0, min(self._brush + steps, len(_BRUSHES) - 1))
        # After a click on a button the pointer is off the canvas, so the brush shows centred.
        is_away = self._pointer == _AWAY
        self._point_at(*((self.width // 2, self.height // 2) if is_away else self._pointer))

    def undo(self) -> None:
        if not self.filling.is_running:
            self._last = None
            self.painting.undo()
            self.redraw()

    def invert(self) -> None:
        if not self.filling.is_running:
            self.painting.invert()
            self.redraw()

    def on_wheel(self, pixels: int, across: bool) -> None:
        self.resize_brush(-1 if pixels > 0 else 1)

    def draw(self) -> None:
        mask = self.painting.mask.resize(self._picture.size, Image.Resampling.NEAREST)
        self._shown.paste(Image.composite(self._picture, self._hatched, mask))
        self.paste(self._left, 0, self._shown)
        self._point_at(*self._pointer)

    @property
    def _left(self) -> int:
        return (self.width - self._picture.width) // 2

    def _point_at(self, x: int, y: int) -> None:
        self._pointer = x, y
        self.canvas.delete("ring")
        if self.tool == "fill":
            return
        radius = look.px(_BRUSHES[self._brush]) / 2
        for reach, colour in ((radius, "white"), (radius + 1, "black")):
            box = x - reach, y - reach, x + reach, y + reach
            self.canvas.create_oval(box, outline=colour, tags="ring")

    def _place(self, event: tk.Event) -> Place:
        return (event.x - self._left) / self._picture.width, event.y / self._picture.height

    def on_click(self, event: tk.Event) -> None:
        self._last, place = None, self._place(event)
        if self.filling.is_running:
            return
        if self.tool == "fill":
            self.filling.run(lambda _: self.painting.fill(place), lambda _: self.redraw())
        else:
            self.painting.begin_stroke()
            self._last = place
            self._drag(event)

    def _drag(self, event: tk.Event) -> None:
        self._pointer = event.x, event.y
        if self._last is not None:
            start, self._last = self._last, self._place(event)
            width = look.px(_BRUSHES[self._brush]) / self._picture.width
            self.painting.line(start, self._last, width, erase=self.tool == "eraser")
            self.redraw()


class MaskEditor(Dialog):
    def __init__(self, parent: tk.Misc, entry: Entry, layers: Layers) -> None:
        title = look.shortened(f"Mask of {entry.file.name}", "heading", look.px(420))
        super().__init__(parent, title, _ADVICE)
        self._entry, bar = entry, stack(Box(self.body), below=look.m)
        self._easel = easel = stack(Easel(self.body, layers))
        tools: Tabs[Tool] = at_left(Tabs(bar, _TOOLS, "brush", easel.take, "plain"))
        for tool in _TOOLS:
            on_key(self, f"<{tool[0]}>", partial(tools.choose, tool))
        at_left(hint(bar, "Size", "body", "whole"), look.l, look.s)
        for sign, key, steps in (("\N{MINUS SIGN}", "bracketleft", -1), ("+", "bracketright", 1)):
            at_left(Button(bar, sign, partial(easel.resize_brush, steps)), after=look.xs)
            on_key(self, f"<{key}>", partial(easel.resize_brush, steps))
        at_right(Button(bar, "Undo", easel.undo, "quiet"))
        on_key(self, "<Control-z>", easel.undo)
        at_right(Button(bar, "Invert", easel.invert, "quiet"))

    def edit(self) -> Path | None:
        """Show the editor, and return the saved mask's file. It stays open if saving fails."""
        return self.wait({"Save mask": self._save})

    def cancel(self) -> None:
        question = "Discard what you painted?", "The mask stays as it was.", "Discard"
        if not self._easel.painting.is_changed or confirm(self, *question):
            self.destroy()

    def _save(self) -> Path:
        self._easel.filling.join()
        return self._easel.painting.save(self._entry.folder.path, self._entry.file)
