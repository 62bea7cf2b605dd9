"""Paint what is to be learned of a picture."""

import tkinter as tk
from functools import partial
from typing import Any, Literal

from PIL import Image, ImageTk

from impasto.dataset.editing.painting import Painting, Place, require_place_for_mask, veil
from impasto.dataset.media.pictures import Size, read_picture
from impasto.gui.jobs import Job, Jobs
from impasto.gui.state.gallery import Entry
from impasto.gui.style import look
from impasto.gui.widgets.controls import Action, Button, Tabs
from impasto.gui.widgets.dialogs import Dialog, confirm
from impasto.gui.widgets.pictures import resized
from impasto.gui.widgets.scrolling import Drawing
from impasto.gui.widgets.text import Box, hint

Tool = Literal["brush", "eraser", "fill"]
Layers = tuple[Painting, Image.Image, Image.Image]
_TOOLS: dict[Tool, str] = {"brush": "Brush", "eraser": "Eraser", "fill": "Fill"}
_BRUSHES = (4, 8, 12, 20, 32, 48, 72, 110, 160)
_ADVICE = "Paint what is to be learned. What stays hatched counts little."


def room_in(window: tk.Misc) -> Size:
    """For the picture, once the rest of the editor has had its share."""
    width = min(window.winfo_width() - look.px(120), look.px(960))
    return width, max(look.px(200), window.winfo_height() - look.px(250))


def load(entry: Entry, room: Size) -> Layers:
    """The mask, the picture, and the picture hatched. It is too slow for the Tk thread."""
    require_place_for_mask(entry.file)
    picture = resized(read_picture(entry.file, room), room, cover=False)
    return Painting.of(entry.file, entry.size or picture.size, entry.mask), picture, veil(picture)


class Easel(Drawing):
    def __init__(self, parent: tk.Misc, jobs: Jobs, layers: Layers) -> None:
        self.painting, self._picture, self._veil = layers
        super().__init__(parent, self._picture.height)
        self.tool: Tool = "brush"
        self._jobs, self._brush = jobs, _BRUSHES.index(48)
        self._filling: Job | None = None
        self._last: Place | None = None
        self._pointer = (-1000, -1000)
        self._shown = ImageTk.PhotoImage(self._picture)
        self.canvas.configure(width=max(self._picture.width, look.px(600)), cursor="crosshair")
        self.canvas.bind("<Button-1>", self._press)
        self.canvas.bind("<B1-Motion>", self._drag)
        self.canvas.bind("<Motion>", lambda event: self._point_at(event.x, event.y))
        self.canvas.bind("<Leave>", lambda _: self._point_at(-1000, -1000))

    @property
    def is_busy(self) -> bool:
        return bool(self._filling and self._filling.is_going)

    def finish(self) -> None:
        if self._filling:
            self._filling.thread.join()

    def resize_brush(self, steps: int) -> None:
        self._brush = max(0, min(self._brush + steps, len(_BRUSHES) - 1))
        # From a button, the new size shows in the middle.
        is_away = self._pointer[0] < 0
        self._point_at(*((self.width // 2, self.height // 2) if is_away else self._pointer))

    def undo(self) -> None:
        if not self.is_busy:
            self._last = None
            self.painting.undo()
            self.redraw()

    def invert(self) -> None:
        if not self.is_busy:
            self.painting.invert()
            self.redraw()

    def on_wheel(self, pixels: int, across: bool) -> None:
        self.resize_brush(-1 if pixels > 0 else 1)

    def draw(self) -> None:
        mask = self.painting.mask.resize(self._picture.size, Image.Resampling.NEAREST)
        self._shown.paste(Image.composite(self._picture, self._veil, mask))
        self.canvas.create_image(self._left, 0, image=self._shown, anchor="nw")
        self._point_at(*self._pointer)

    @property
    def _left(self) -> int:
        return (self.width - self._picture.width) // 2

    def _point_at(self, x: int, y: int) -> None:
        self._pointer = x, y
        self.canvas.delete("ring")
        radius = look.px(_BRUSHES[self._brush]) / 2
        for reach, colour in ((radius, "white"), (radius + 1, "black")) * (self.tool != "fill"):
            box = x - reach, y - reach, x + reach, y + reach
            self.canvas.create_oval(box, outline=colour, tags="ring")

    def _place(self, event: "tk.Event[Any]") -> Place:
        return (event.x - self._left) / self._picture.width, event.y / self._picture.height

    def _press(self, event: "tk.Event[Any]") -> None:
        self._last, place = None, self._place(event)
        if self.is_busy:
            return
        if self.tool == "fill":
            fill = self.painting.fill
            self._filling = self._jobs.run(self, lambda _: fill(place), lambda _: self.redraw())
        else:
            self.painting.begin_stroke()
            self._last = place
            self._drag(event)

    def _drag(self, event: "tk.Event[Any]") -> None:
        self._pointer = event.x, event.y
        if self._last is not None:
            start, self._last = self._last, self._place(event)
            width = look.px(_BRUSHES[self._brush]) / self._picture.width
            self.painting.line(start, self._last, width, erase=self.tool == "eraser")
            self.redraw()


class MaskEditor(Dialog):
    def __init__(self, parent: tk.Misc, jobs: Jobs, name: str, layers: Layers) -> None:
        title = look.shortened(f"Mask of {name}", "heading", look.px(420))
        super().__init__(parent, title, _ADVICE)
        bar = Box(self.body)
        bar.pack(fill="x", pady=(0, look.m))
        self._easel = easel = Easel(self.body, jobs, layers)
        easel.pack(fill="x")
        self._tools: Tabs[Tool] = Tabs(bar, _TOOLS, "brush", self._take, "plain")
        self._tools.pack(side="left")
        hint(bar, "Size", "body", "whole").pack(side="left", padx=(look.l, look.s))
        for sign, key, steps in (("\N{MINUS SIGN}", "bracketleft", -1), ("+", "bracketright", 1)):
            resize = self._on_key(key, partial(easel.resize_brush, steps))
            Button(bar, sign, resize).pack(side="left", padx=(0, look.xs))
        Button(bar, "Undo", self._on_key("Control-z", easel.undo), "quiet").pack(side="right")
        Button(bar, "Invert", easel.invert, "quiet").pack(side="right")
        for tool in _TOOLS:
            self._on_key(tool[0], partial(self._tools.choose, tool))

    def edit(self, save: Action) -> None:
        """Waits for the user. While `save` fails, the painting stays open."""
        self.wait(["Save mask"], lambda _: self._save(save))

    def cancel(self) -> None:
        question = "Discard what you painted?", "The mask stays as it was.", "Discard"
        if not self._easel.painting.is_changed or confirm(self, *question):
            self.destroy()

    def _save(self, save: Action) -> None:
        self._easel.finish()
        save()

    def _take(self, tool: Tool) -> None:
        self._easel.tool = tool
        self._easel.redraw()

    def _on_key(self, key: str, action: Action) -> Action:
        self.bind(f"<{key}>", lambda _: action())
        return action
