"""The queue and the history, as one list."""

import tkinter as tk
from collections.abc import Callable
from typing import Any

from impasto.gui import words
from impasto.gui.style import look
from impasto.gui.widgets.scrolling import LongDrawing
from impasto.runs.folder import RunFolder
from impasto.runs.state import Status
from impasto.runs.summary import RunSummary

_SECTIONS = {"running": "Now", "queued": "Queue"}


def status_colour(status: Status) -> str:
    colours = look.colours
    special = {"running": colours.accent_text, "finished": colours.good, "failed": colours.bad}
    return special.get(status, colours.muted)


class RunList(LongDrawing):
    def __init__(self, parent: tk.Misc, choose: Callable[[RunFolder], None]) -> None:
        super().__init__(parent)
        self._choose, self._row_height = choose, look.px(56)
        self._glances: list[RunSummary] = []
        self._chosen: RunFolder | None = None
        self._tops: list[int] = []
        self.canvas.configure(takefocus=True, cursor="hand2")
        self.canvas.bind("<Button-1>", self._click)
        self.canvas.bind("<Up>", lambda _: self._move(-1))
        self.canvas.bind("<Down>", lambda _: self._move(1))

    def show(self, glances: list[RunSummary], chosen: RunFolder | None) -> None:
        if (glances, chosen) != (self._glances, self._chosen):
            self._glances, self._chosen = glances, chosen
            self.redraw()

    def draw(self) -> None:
        y, self._tops, headings = 0, [], {}
        for seen in self._glances:
            if (section := _SECTIONS.get(seen.status, "History")) not in headings:
                headings[section] = y + (look.m if y else 0)
                y = headings[section] + look.px(22)
            self._tops.append(y)
            y += self._row_height + look.xs
        self.set_extent(self.width, y)
        for section, top in headings.items():
            self.write(look.m, top - self.top, section)
        for seen, top in zip(self._glances, self._tops, strict=True):
            if -self._row_height < top - self.top < self.height:
                self._draw_one(seen, top - self.top)

    def _draw_one(self, seen: RunSummary, y: int) -> None:
        colours, room = look.colours, self.width - 2 * look.m
        if seen.run == self._chosen:
            plate = look.plate((self.width, self._row_height), colours.raised, self.paper)
            self.canvas.create_image(0, y, image=plate, anchor="nw")
        name = look.shortened(words.showable(seen.run.path.name), "strong", room)
        self.write(look.m, y + look.px(10), name, font=look.font("strong"), fill=colours.text)
        status, low = words.STATUS[seen.status], y + look.px(31)
        if seen.total and seen.step and seen.status != "finished":
            status += f" · {100 * seen.step // seen.total} %"
        self.write(look.m, low, status, fill=status_colour(seen.status))
        if seen.changed and not seen.is_active:
            self.write(self.width - look.m, low, words.when(seen.changed), anchor="ne")

    def _click(self, event: "tk.Event[Any]") -> None:
        for seen, top in zip(self._glances, self._tops, strict=False):
            if 0 <= event.y + self.top - top < self._row_height:
                self._choose(seen.run)

    def _move(self, distance: int) -> None:
        runs = [seen.run for seen in self._glances]
        if self._chosen in runs and 0 <= (to := runs.index(self._chosen) + distance) < len(runs):
            self.keep_in_view(self._tops[to] - look.xl, self._row_height + look.xl)
            self._choose(runs[to])
