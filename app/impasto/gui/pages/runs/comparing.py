"""Runs side by side: a column for each, with the settings that differ and then the samples."""

import tkinter as tk
from collections.abc import Sequence
from functools import partial

from impasto.dataset.media.pictures import Size
from impasto.gui.jobs import SingleJob
from impasto.gui.pages.runs.samples import OpenSample, sample_shape
from impasto.gui.state.run_view import RunView
from impasto.gui.style import look
from impasto.gui.widgets.controls import Item, MenuButton, MenuItems
from impasto.gui.widgets.drawing import ScrollingCanvas
from impasto.gui.widgets.layout import fill
from impasto.gui.widgets.pictures import Tile, Tiles
from impasto.gui.widgets.text import Card
from impasto.gui.words import message
from impasto.runs.comparison import Row, differences, side_by_side
from impasto.runs.description import title_of
from impasto.runs.events import Sample
from impasto.settings.resolved import ResolvedSettings

_BEST = "Best of each"
_MOST_STEPS, _LONGEST_CELL = 20, 300


class _Table(ScrollingCanvas):
    def __init__(self, parent: tk.Misc, open_sample: OpenSample) -> None:
        super().__init__(parent)
        self._tiles, self._open, self._margin = Tiles(self), open_sample, look.px(150)
        self.views: Sequence[RunView] = ()
        self.differing: dict[str, list[str]] = {}
        # Takes the place of the settings while none differ.
        self.remark = ""
        self.rows: dict[str, Row] = {}
        # A sample's height over its width.
        self.shape = 1.0
        self._drawn: dict[int, tuple[RunView, Sample]] = {}

    def draw(self) -> None:
        if not self.views:
            return
        pitch = max(look.px(48), (self.width - self._margin) // len(self.views))
        tallest = max(look.px(120), self.height * 3 // 5)
        width = max(look.l, min(pitch - look.s, int(tallest / self.shape)) // look.xs * look.xs)
        height = max(look.l, round(width * self.shape))
        heading = look.control_height + look.xs
        y = self._draw_settings(heading - self.top, pitch) + look.s
        self._drawn = {}
        for title, row in self.rows.items():
            if -height < y < self.height:
                self.write(0, y, title[:_LONGEST_CELL], width=self._margin - look.m)
                self._draw_samples(row, y, pitch, (width, height))
            y += height + look.s
        self.set_extent(self.width, y + self.top)
        self.block(0, 0, self.width, heading, self.paper)
        inks = look.colours.accent_text, *look.colours.others
        for index, (view, ink) in enumerate(zip(self.views, inks, strict=False)):
            x = self._margin + index * pitch
            self.write(x, look.s, view.run.path.name, "strong", pitch - look.s, fill=ink)
        self._tiles.load_missing()

    def _draw_settings(self, y: int, pitch: int) -> int:
        """Draw the verdicts and the settings from `y` down, and return where they end."""
        verdicts = [v.state.verdict.sentence if v.state.verdict else "" for v in self.views]
        rows = self.differing | ({"verdict": verdicts} if any(verdicts) else {})
        if not self.differing:
            y = self.canvas.bbox(self.write(0, y, self.remark, width=self.width))[3] + look.s
        for key, values in rows.items():
            items = [self.write(0, y, title_of(key), width=self._margin - look.s)]
            for index, value in enumerate(values):
                x, text = self._margin + index * pitch, value[:_LONGEST_CELL] or "none"
                items.append(self.write(x, y, text, width=pitch - look.m, fill=look.colours.text))
            y = self.canvas.bbox(*items)[3] + look.s
        return y

    def _draw_samples(self, row: Row, y: int, pitch: int, size: Size) -> None:
        for index, (view, sample) in enumerate(zip(self.views, row, strict=True)):
            x = self._margin + index * pitch
            if sample is None:
                self.write(x, y, "Not drawn")
                continue
            tile = Tile(view.run.samples / sample.file, sample.time, size)
            self._drawn[self.paste(x, y, self._tiles.get(tile))] = view, sample
            self.badge(x + look.xs, y + look.xs, f"Step {sample.step:,}")

    def on_click(self, event: tk.Event) -> None:
        for item in self.canvas.find_overlapping(event.x, event.y, event.x, event.y):
            if item in self._drawn and event.y > look.control_height:
                self._open(*self._drawn[item])


class SideBySide(Card):
    def __init__(self, parent: tk.Misc, open_sample: OpenSample) -> None:
        super().__init__(parent, pad=look.m)
        self._table, self._reading = fill(_Table(self.body, open_sample)), SingleJob(self)
        self._menu = MenuButton(self.body, _BEST, self._steps)
        self._menu.place(x=0, y=0)
        self._step: int | None = None
        self._version: object = None

    def show(
        self, views: Sequence[RunView], settings: ResolvedSettings | None, version: object
    ) -> None:
        """Show these runs. Their settings are read again when they or `version` change."""
        runs, table = [view.run for view in views], self._table
        table.views, table.shape = views, sample_shape(settings)
        if (runs, version) != self._version:
            self._version = runs, version
            self._took({}, "Reading…")
            self._reading.run(
                lambda _: differences(runs),
                partial(self._took, remark="Their settings and pictures are the same."),
                failed=lambda error: self._took({}, message(error)),
            )
        self._choose(self._step)

    def _took(self, differing: dict[str, list[str]], remark: str) -> None:
        self._table.differing, self._table.remark = differing, remark
        self._table.redraw()

    def _steps(self) -> MenuItems:
        steps = sorted({step for view in self._table.views for step, _ in view.state.samples})
        spread = steps[:: -(1 + len(steps) // _MOST_STEPS)]
        titles = {None: _BEST} | {step: f"Step {step:,}" for step in spread}
        return [
            Item(title, partial(self._choose, step), is_checked=step == self._step)
            for step, title in titles.items()
        ]

    def _choose(self, step: int | None) -> None:
        self._step = step
        self._menu.set(_BEST if step is None else f"Step {step:,}")
        self._table.rows = side_by_side([view.state for view in self._table.views], step)
        self._table.redraw()
