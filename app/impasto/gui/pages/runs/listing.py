"""The queue and the history, as one list."""

import tkinter as tk
from collections.abc import Callable

from impasto.gui import words
from impasto.gui.style import look
from impasto.gui.widgets.drawing import ScrollingCanvas
from impasto.runs.folder import RunFolder
from impasto.runs.state import Status
from impasto.runs.summary import RunSummary

_SECTIONS = {"running": "Now", "queued": "Queue"}


def status_colour(status: Status) -> str:
    colours = look.colours
    special = {"running": colours.accent_text, "finished": colours.good, "failed": colours.bad}
    return special.get(status, colours.muted)


class RunList(ScrollingCanvas):
    def __init__(self, parent: tk.Misc, choose: Callable[[RunFolder], None]) -> None:
        super().__init__(parent)
        self._choose, self._row_height = choose, look.px(56)
        self._runs: list[RunSummary] = []
        self._chosen: RunFolder | None = None
        self._tops: list[int] = []
        self.canvas.configure(takefocus=True, cursor="hand2")
        self.canvas.bind("<Up>", lambda _: self._move(-1))
        self.canvas.bind("<Down>", lambda _: self._move(1))

    def show(self, runs: list[RunSummary], chosen: RunFolder | None) -> None:
        if (runs, chosen) != (self._runs, self._chosen):
            self._runs, self._chosen = runs, chosen
            self.redraw()

    def draw(self) -> None:
        y, self._tops, headings = 0, [], {}
        for summary in self._runs:
            if (section := _SECTIONS.get(summary.state.status, "History")) not in headings:
                headings[section] = y + (look.m if y else 0)
                y = headings[section] + look.px(22)
            self._tops.append(y)
            y += self._row_height + look.xs
        self.set_extent(self.width, y)
        for section, top in headings.items():
            self.write(look.m, top - self.top, section)
        for summary, top in zip(self._runs, self._tops, strict=True):
            if -self._row_height < top - self.top < self.height:
                self._draw_one(summary, top - self.top)

    def _draw_one(self, summary: RunSummary, y: int) -> None:
        colours, state, room = look.colours, summary.state, self.width - 2 * look.m
        if summary.run == self._chosen:
            self.highlight(y, self._row_height, colours.raised)
        name = summary.run.path.name
        self.write(look.m, y + look.px(10), name, "strong", room, fill=colours.text)
        status, low = words.STATUS[state.status], y + look.px(31)
        if summary.total and state.step and state.status != "finished":
            status += f" · {100 * state.step // summary.total} %"
        self.write(look.m, low, status, fill=status_colour(state.status))
        if summary.changed and not summary.is_active:
            self.write(self.width - look.m, low, words.when(summary.changed), anchor="ne")

    def on_click(self, event: tk.Event) -> None:
        for summary, top in zip(self._runs, self._tops, strict=False):
            if 0 <= event.y + self.top - top < self._row_height:
                self._choose(summary.run)

    def _move(self, distance: int) -> None:
        runs = [summary.run for summary in self._runs]
        if self._chosen in runs and 0 <= (to := runs.index(self._chosen) + distance) < len(runs):
            self.keep_in_view(self._tops[to] - look.xl, self._row_height + look.xl)
            self._choose(runs[to])
