"""Canvases that draw only what can be seen, and so stay fast with any amount of content."""

import tkinter as tk
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from PIL import ImageTk

from impasto.gui.jobs import Timer
from impasto.gui.style import Role, background, look
from impasto.gui.widgets.layout import in_grid
from impasto.gui.widgets.scrolling import Scrollbar, Scrolls
from impasto_system.text import valid_unicode

T = TypeVar("T")


class Drawing(Scrolls):
    """A canvas that is redrawn from scratch on any change, at most once per idle cycle."""

    def __init__(self, parent: tk.Misc, height: int = 1) -> None:
        super().__init__(parent)
        self.paper, self.width, self.height = background(self), 1, 1
        canvas = tk.Canvas(self, width=1, height=height, bg=self.paper, highlightthickness=0)
        self.canvas = in_grid(canvas, 0)
        self.rowconfigure(0, weight=1)
        self.columnconfigure(0, weight=1)
        canvas.bind("<Configure>", self._resized)
        canvas.bind("<Button-1>", self.on_click)
        self._timer = Timer(self, self._draw_now)

    def draw(self) -> None:
        raise NotImplementedError

    def on_click(self, event: tk.Event) -> None:
        """Handle a left click."""

    def redraw(self) -> None:
        self._timer.ensure("idle")

    def write(
        self, x: float, y: float, text: str, role: Role = "small", room: int = 0, **options: Any
    ) -> int:
        """Draw text, truncated to `room` pixels if given, and return its canvas item."""
        text = look.shortened(text, role, room) if room else valid_unicode(text)
        options = {"anchor": "nw", "font": look.font(role), "fill": look.colours.muted} | options
        return self.canvas.create_text(round(x), round(y), text=text, **options)

    def write_in_middle(self, text: str) -> None:
        middle = self.width / 2, self.height / 2
        self.write(*middle, text, anchor="center", justify="center", width=self.width)

    def paste(self, x: int, y: int, picture: ImageTk.PhotoImage) -> int:
        return self.canvas.create_image(x, y, image=picture, anchor="nw")

    def paste_in_middle(self, picture: ImageTk.PhotoImage) -> None:
        self.canvas.create_image(self.width // 2, self.height // 2, image=picture)

    def block(self, left: int, top: int, right: int, bottom: int, colour: str) -> None:
        self.canvas.create_rectangle(left, top, right, bottom, fill=colour, width=0)

    def highlight(self, top: int, height: int, colour: str) -> None:
        """Draw a full-width rounded highlight behind everything else."""
        plate = look.plate((self.width, height), colour, self.paper)
        self.canvas.tag_lower(self.paste(0, top, plate))

    def badge(self, x: int, top: int, text: str, ends_at_x: bool = False) -> None:
        """Draw a small label over a picture. Empty text draws nothing."""
        if not text:
            return
        width, height = look.width_of(text, "small") + look.m, look.px(20)
        left = x - width if ends_at_x else x
        self.block(left, top, left + width, top + height, look.colours.card)
        middle = left + width / 2, top + height / 2
        self.write(*middle, text, anchor="center", fill=look.colours.text)

    def _resized(self, event: tk.Event) -> None:
        self.width, self.height = event.width, event.height
        self.redraw()

    def _draw_now(self) -> None:
        self.canvas.delete("all")
        if min(self.width, self.height) > look.xl:
            self.draw()


class ScrollingCanvas(Drawing):
    """A drawing that scrolls. `draw` calls `set_extent`, and subtracts `top` and `left`."""

    def __init__(self, parent: tk.Misc, wide: bool = False) -> None:
        super().__init__(parent)
        self.top = self.left = 0
        self._whole_width = self._whole_height = 1
        down = Scrollbar(self, lambda at: self.scroll_to(at * self._whole_height))
        self._down = in_grid(down, 0, 1, "ns")
        self._across = Scrollbar(self, lambda at: self._slide(at * self._whole_width), across=True)
        if wide:
            in_grid(self._across, 1, 0, "ew")

    def set_extent(self, width: int, height: int) -> None:
        self._whole_width, self._whole_height = width, height = max(1, width), max(1, height)
        self.top = max(0, min(self.top, height - self.height))
        self.left = max(0, min(self.left, width - self.width))
        self._down.set(self.top / height, min(1, (self.top + self.height) / height))
        self._across.set(self.left / width, min(1, (self.left + self.width) / width))

    def scroll_to(self, top: float) -> None:
        self.top = round(top)
        self.redraw()

    def keep_in_view(self, top: int, height: int) -> None:
        self.scroll_to(min(top, max(self.top, top + height - self.height)))

    def on_wheel(self, pixels: int, across: bool) -> None:
        if across:
            self._slide(self.left + pixels)
        else:
            self.scroll_to(self.top + pixels)

    def _slide(self, left: float) -> None:
        self.left = round(left)
        self.redraw()


class RowList(ScrollingCanvas, Generic[T]):
    """A list of one-line rows, one of which may be highlighted."""

    def __init__(self, parent: tk.Misc, clicked: Callable[[T], Any]) -> None:
        super().__init__(parent)
        self._clicked, self.pitch, self._while_empty = clicked, look.px(28), ""
        self.rows: Sequence[T] = ()
        self.current: T | None = None

    def draw_row(self, row: T, middle: int) -> None:
        raise NotImplementedError

    def show(self, rows: Sequence[T], current: T | None, while_empty: str) -> None:
        self.rows, self.current, self._while_empty = rows, current, while_empty
        self.redraw()

    def draw(self) -> None:
        self.set_extent(self.width, len(self.rows) * self.pitch)
        for top, row in visible(self.rows, self.top, self.height, self.pitch):
            if row == self.current:
                self.highlight(top, self.pitch, look.colours.accent_soft)
            self.draw_row(row, top + self.pitch // 2)
        if not self.rows:
            self.write_in_middle(self._while_empty)

    def row_at(self, event: tk.Event) -> T | None:
        index = (event.y + self.top) // self.pitch
        return self.rows[index] if 0 <= index < len(self.rows) else None

    def on_click(self, event: tk.Event) -> None:
        if (row := self.row_at(event)) is not None:
            self._clicked(row)


def visible(items: Sequence[T], offset: int, room: int, pitch: int) -> list[tuple[int, T]]:
    """Return (position, item) for the items, `pitch` apart, in a viewport `room` pixels long."""
    first, last = offset // pitch, (offset + room) // pitch
    return [(i * pitch - offset, items[i]) for i in range(first, min(len(items), last + 1))]
