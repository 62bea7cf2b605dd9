"""Scrollbars, the wheel, and an area of widgets that scrolls."""

import sys
import tkinter as tk
from collections.abc import Callable
from typing import Any, TypeVar

from impasto.gui.style import background, look
from impasto.gui.widgets.layout import Box, fill

S = TypeVar("S", bound="Scrolls")

# Bits of an event's state.
SHIFT, CONTROL = 0x1, 0x4
_PIXELS_PER_NOTCH = 64


class Scrollbar(tk.Canvas):
    """A scrollbar that hides when all fits. customtkinter's forces a layout pass on each move."""

    def __init__(
        self,
        parent: tk.Misc,
        move_to: Callable[[float], Any],
        across: bool = False,
        colour: str | None = None,
    ) -> None:
        paper = colour or background(parent)
        super().__init__(parent, width=look.m, height=look.m, bg=paper, highlightthickness=0)
        self._move_to, self._across = move_to, across
        self._first, self._last, self._grip = 0.0, 1.0, 0.0
        self.bind("<Configure>", lambda _: self._draw())
        self.bind("<Button-1>", self._take_hold)
        self.bind("<B1-Motion>", self._drag)

    def set(self, first: float | str, last: float | str) -> None:
        if (shown := (float(first), float(last))) != (self._first, self._last):
            self._first, self._last = shown
            self._draw()

    def _thumb(self) -> tuple[float, float, float]:
        """Return the thumb's start, its length, and how far it can travel."""
        track = self.winfo_width() if self._across else self.winfo_height()
        share = self._last - self._first
        length = max(look.px(32), track * share)
        travel = max(1, track - length)
        return travel * self._first / max(1e-9, 1 - share), length, travel

    def _draw(self) -> None:
        self.delete("all")
        if self._last - self._first < 0.999:
            start, length, _ = self._thumb()
            ends = (round(start) + look.xs, round(start + length) - look.xs)
            points = [(end, look.s) if self._across else (look.s, end) for end in ends]
            self.create_line(points, width=look.px(5), capstyle="round", fill=look.colours.hover)

    def _take_hold(self, event: tk.Event) -> None:
        start, length, _ = self._thumb()
        grip = (event.x if self._across else event.y) - start
        self._grip = grip if 0 <= grip <= length else length / 2
        self._drag(event)

    def _drag(self, event: tk.Event) -> None:
        along = ((event.x if self._across else event.y) - self._grip) / self._thumb()[2]
        self._move_to(min(1, max(0, along)) * (1 - self._last + self._first))


class Scrolls(Box):
    """A box that receives the mouse wheel when it is the innermost `Scrolls` under the pointer."""

    def on_wheel(self, pixels: int, across: bool) -> None:
        """Handle the mouse wheel, such as by scrolling or zooming."""


class ScrollArea(Scrolls):
    """Widgets that scroll. They go into `body`."""

    def __init__(self, parent: tk.Misc, **size: int) -> None:
        super().__init__(parent, None, **size)
        self.pack_propagate(not size)
        self._top = 0
        self._bar = Scrollbar(self, lambda at: self.scroll_to(at * self.body.winfo_reqheight()))
        self._bar.pack(side="right", fill="y")
        self._view = fill(Box(self))
        self.body = Box(self._view)
        self.body.place(x=0, y=0, relwidth=1)
        for widget in (self._view, self.body):
            widget.bind("<Configure>", lambda _: self.scroll_to(self._top))

    def scroll_to(self, top: float) -> None:
        whole, seen = max(1, self.body.winfo_reqheight()), self._view.winfo_height()
        top = max(0, min(round(top), whole - seen))
        if top != self._top:
            self._top = top
            self.body.place_configure(y=-top)
        self._bar.set(top / whole, min(1, (top + seen) / whole))

    def reveal(self, widget: tk.Misc) -> None:
        top = widget.winfo_rooty() - self.body.winfo_rooty() - look.xl
        lowest = top + widget.winfo_height() + 2 * look.xl - self._view.winfo_height()
        self.scroll_to(min(top, max(self._top, lowest)))

    def on_wheel(self, pixels: int, across: bool) -> None:
        self.scroll_to(self._top + pixels)


def route_wheel(root: tk.Tk) -> None:
    def turn(event: tk.Event, notches: float) -> None:
        scrolls_itself = isinstance(event.widget, tk.Text) and event.widget.yview() != (0, 1)
        if not scrolls_itself and (area := _enclosing(event.widget, Scrolls)):
            across = bool(int(event.state) & SHIFT)
            area.on_wheel(round(notches * look.px(_PIXELS_PER_NOTCH)), across)

    per_notch = 4 if sys.platform == "darwin" and tk.TkVersion < 9 else 120
    root.bind_all("<MouseWheel>", lambda event: turn(event, -event.delta / per_notch))
    if sys.platform == "linux" and tk.TkVersion < 9:
        root.bind_all("<Button-4>", lambda event: turn(event, -1))
        root.bind_all("<Button-5>", lambda event: turn(event, 1))


def reveal(widget: tk.Misc) -> None:
    """Scroll a widget into view, if it lies in a scroll area."""
    if area := _enclosing(widget, ScrollArea):
        area.reveal(widget)


def _enclosing(widget: object, kind: type[S]) -> S | None:
    # For a widget that Tk created itself, `event.widget` is only a name.
    while isinstance(widget, tk.Misc) and not isinstance(widget, kind):
        widget = widget.master
    return widget if isinstance(widget, kind) else None
