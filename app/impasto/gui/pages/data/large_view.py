"""One picture over the whole Data page, with its crop, its mask and its caption."""

import tkinter as tk
from functools import partial

from impasto.gui.jobs import Timer
from impasto.gui.pages.data.grid import PictureGrid
from impasto.gui.pages.data.inspector import Preview, facts_of
from impasto.gui.pages.data.tools import Tools
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Command
from impasto.gui.widgets.layout import (
    Box,
    at_bottom,
    at_left,
    at_right,
    fill,
    on_key,
    stack,
    stretch,
)
from impasto.gui.widgets.text import Text, hint

_LONGEST_CAPTION = 600


class LargeView(Box):
    """An overlay on `parent` that shows the grid's current picture, and moves its selection."""

    def __init__(self, parent: tk.Misc, grid: PictureGrid, tools: Tools, closed: Command) -> None:
        super().__init__(parent)
        self._grid, self._tools, self._closed = grid, tools, closed
        close = partial(Timer(self, self._close).ensure, "idle")
        back, on = partial(grid.move_by, -1), partial(grid.move_by, 1)
        top = stack(Box(self), below=look.m)
        at_right(Button(top, "Close", close, icon="close"), look.s)
        self._leave_out = at_right(Button(top, "Leave out", tools.leave_out_or_bring_back), look.s)
        at_left(Button(top, "", back, icon="left", tip="Previous picture (Left)"), after=look.xs)
        at_left(Button(top, "", on, icon="right", tip="Next picture (Right)"), after=look.m)
        self._facts = at_right(hint(top, fit="whole"), look.m, look.s)
        self._title = stretch(Text(top, "", "heading", fit="shorten"))
        self._caption = at_bottom(Text(self, fit="wrap"), look.m)
        self._preview = fill(Preview(self))
        keys: dict[str, Command] = {"<Escape>": close, "<space>": close, "<Left>": back}
        keys |= {"<Right>": on, "<Delete>": tools.leave_out_or_bring_back}
        for key, command in keys.items():
            for widget in (self, self._preview.canvas):
                on_key(widget, key, command)
        on_key(self._preview.canvas, "<Double-Button-1>", close)
        self.place(relwidth=1, relheight=1)
        # Focus is taken late, because the click that opened the view focuses the grid.
        self.after_idle(self.focus_set)

    def follow_grid(self) -> None:
        entry, gallery = self._grid.current, self._grid.gallery
        framing = gallery.framings.of(entry) if entry and not entry.problem else None
        self._preview.show(entry, framing)
        self._title.set(entry.name if entry else "No picture is selected")
        self._caption.set(entry.caption[:_LONGEST_CAPTION] if entry else "")
        self._facts.set(facts_of(entry, framing) if entry else "")
        self._leave_out.set(self._tools.leave_out_title(), enabled=self._tools.can_leave_out())

    def _close(self) -> None:
        self._closed()
        self.destroy()
