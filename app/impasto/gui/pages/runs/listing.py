"""The queue and the history, as one list."""

import tkinter as tk
from collections.abc import Callable

from impasto.gui import words
from impasto.gui.style import look
from impasto.gui.widgets.controls import MenuItems, pop_up
from impasto.gui.widgets.drawing import ScrollingCanvas
from impasto.gui.widgets.pictures import Tile, Tiles
from impasto.runs.description import recipe
from impasto.runs.folder import RunFolder
from impasto.runs.state import Status
from impasto.runs.summary import RunSummary

_SECTIONS = {"running": "Now", "queued": "Queue"}


def status_colour(status: Status) -> str:
    colours = look.colours
    special = {"running": colours.accent_text, "finished": colours.good, "failed": colours.bad}
    return special.get(status, colours.muted)


class RunList(ScrollingCanvas):
    def __init__(
        self,
        parent: tk.Misc,
        choose: Callable[[RunFolder], None],
        menu: Callable[[RunSummary], MenuItems],
        title_of: Callable[[RunFolder], str],
    ) -> None:
        super().__init__(parent)
        self._choose, self._menu, self._row_height = choose, menu, look.px(66)
        self._title_of = title_of
        self._tiles, self._while_empty = Tiles(self), ""
        self._runs: list[RunSummary] = []
        self._chosen: RunFolder | None = None
        self._tops: list[int] = []
        self.canvas.configure(takefocus=True, cursor="hand2")
        self.canvas.bind("<Up>", lambda _: self._move(-1))
        self.canvas.bind("<Down>", lambda _: self._move(1))
        self.canvas.bind("<<ContextMenu>>", self._offer_menu)

    def show(self, runs: list[RunSummary], chosen: RunFolder | None, while_empty: str) -> None:
        if (runs, chosen, while_empty) != (self._runs, self._chosen, self._while_empty):
            self._runs, self._chosen, self._while_empty = runs, chosen, while_empty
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
        if not self._runs:
            self.write(look.m, 0, self._while_empty)
        self._tiles.load_missing()

    def _draw_one(self, summary: RunSummary, y: int) -> None:
        colours, state, side = look.colours, summary.state, look.px(46)
        if summary.run == self._chosen:
            self.highlight(y, self._row_height, colours.raised)
        top, left = y + look.px(10), side + 2 * look.s
        if summary.thumbnail:
            self.paste(look.s, top, self._tiles.get(Tile(summary.thumbnail, None, (side, side))))
        else:
            self.block(look.s, top, look.s + side, top + side, colours.card)
            initial = summary.run.path.name[:1].upper()
            self.write(look.s + side / 2, top + side / 2, initial, "heading", anchor="center")
        room = self.width - left - look.s
        self.write(
            left, y + look.px(7), self._title_of(summary.run), "strong", room, fill=colours.text
        )
        status, colour = words.STATUS[state.status], status_colour(state.status)
        if summary.total and state.step and state.status != "finished":
            status += f" · {100 * state.step // summary.total} %"
        elif state.status == "finished" and state.verdict and state.verdict.verdict != "unknown":
            status = state.verdict.verdict.capitalize()
            colour = colours.good if state.verdict.verdict == "good" else colours.accent_text
        self.write(left, y + look.px(26), status, fill=colour)
        if summary.changed and not summary.is_active:
            when = words.when(summary.changed)
            self.write(self.width - look.s, y + look.px(26), when, anchor="ne")
        if line := summary.notes or (summary.settings and recipe(summary.settings)):
            self.write(left, y + look.px(43), line, room=room)

    def _summary_at(self, event: tk.Event) -> RunSummary | None:
        rows, y = zip(self._runs, self._tops, strict=False), event.y + self.top
        return next((summary for summary, top in rows if 0 <= y - top < self._row_height), None)

    def on_click(self, event: tk.Event) -> None:
        if summary := self._summary_at(event):
            self._choose(summary.run)

    def _offer_menu(self, event: tk.Event) -> None:
        if summary := self._summary_at(event):
            pop_up(self, self._menu(summary), event.x_root + 2, event.y_root + 2)

    def _move(self, distance: int) -> None:
        runs = [summary.run for summary in self._runs]
        if self._chosen in runs and 0 <= (to := runs.index(self._chosen) + distance) < len(runs):
            self.keep_in_view(self._tops[to] - look.xl, self._row_height + look.xl)
            self._choose(runs[to])
