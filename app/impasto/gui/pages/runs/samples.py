"""The samples: a row for each step, a column for each prompt and seed."""

import tkinter as tk
from collections.abc import Callable
from typing import Any

from impasto.dataset.media.pictures import Size
from impasto.gui import words
from impasto.gui.jobs import Jobs
from impasto.gui.state.run_view import RunView
from impasto.gui.style import look
from impasto.gui.widgets.pictures import Tile, Tiles
from impasto.gui.widgets.scrolling import LongDrawing
from impasto.runs.events import Sample

_TO_COME = "Samples appear here as the model learns."
_ON_REQUEST = "This run draws samples only when you ask: More, Sample now."


class SampleGrid(LongDrawing):
    def __init__(self, parent: tk.Misc, jobs: Jobs, open_sample: Callable[[Sample], None]) -> None:
        super().__init__(parent, wide=True)
        self._tiles, self._open = Tiles(self, jobs, self.redraw), open_sample
        self._margin, self._heading = look.px(104), look.px(22)
        self._view: RunView | None = None
        self._shape = 1.0
        self._is_sampled = True
        self._cells: dict[tuple[int, str], Sample] = {}
        self._steps: list[int] = []
        self._columns: dict[str, str] = {}
        self.canvas.bind("<Button-1>", self._click)

    def show(self, view: RunView | None, shape: float, is_sampled: bool = True) -> None:
        """`shape` is a sample's height over its width."""
        self._is_sampled = is_sampled
        before, self._view = self._view, view
        if view is None:
            self._steps = []
            self.scroll_to(0)
            return
        if before and _drawn_of(before) == _drawn_of(view):
            return
        self._shape, self._cells = shape, {(s.step, s.column): s for s in view.samples}
        # The newest first, where it is seen without scrolling.
        self._steps = sorted({sample.step for sample in view.samples}, reverse=True)
        self._columns = {s.column: s.prompt or f"seed {s.seed}" for s in view.samples}
        self.canvas.configure(cursor="hand2" if view.samples else "")
        self.redraw()

    def draw(self) -> None:
        if not (self._view and self._steps):
            self.set_extent(1, 1)
            text = _TO_COME if self._is_sampled else _ON_REQUEST
            self.write(self.width / 2, self.height / 2, text, anchor="center")
            return
        size, (across, down) = self._tile_size(), self._pitch()
        width, height = across * len(self._columns), down * len(self._steps)
        self.set_extent(self._margin + width - look.s, self._heading + height - look.s)
        rows = _visible(self._steps, self.top, self.height - self._heading, down)
        columns = _visible(list(self._columns), self.left, self.width - self._margin, across)
        for y, step in rows:
            for x, column in columns:
                if sample := self._cells.get((step, column)):
                    tile = Tile(self._view.run.samples / sample.file, sample.time, size)
                    place = self._margin + x, self._heading + y
                    self.canvas.create_image(place, image=self._tiles.get(tile), anchor="nw")
                    if sample.video:
                        self.badge(place[0] + look.s, place[1] + size[1] - look.px(28), "Clip")
        self.canvas.create_rectangle(0, 0, self._margin, self.height, fill=self.paper, width=0)
        for y, step in rows:
            self._label_row(self._view, step, self._heading + y + look.xs)
        self.canvas.create_rectangle(0, 0, self.width, self._heading, fill=self.paper, width=0)
        for x, column in columns:
            prompt = words.showable(self._columns[column])
            if x >= 0:
                self.write(self._margin + x, 0, look.shortened(prompt, "small", size[0]))
        self._tiles.load_missing()

    def _label_row(self, view: RunView, step: int, y: int) -> None:
        colours = look.colours
        self.write(0, y, f"Step {step:,}", font=look.font("strong"), fill=colours.text)
        notes = [("Before training", colours.muted)] if step == 0 else []
        notes += [("Best", colours.good)] if view.verdict and step == view.best_step else []
        notes += [
            (f"likeness {value:.2f}", colours.muted)
            for at, value in view.likeness
            if at == step > 0
        ]
        for line, (text, colour) in enumerate(notes):
            self.write(0, y + look.px(20 + 16 * line), text, fill=colour)

    def _tile_size(self) -> Size:
        fitting = (self.width - self._margin + look.s) // len(self._columns) - look.s
        # Two rows in view are what shows progress.
        two_rows = int(((self.height - self._heading) / 2 - look.s) / self._shape)
        width = max(look.px(80), min(fitting, two_rows, look.px(320))) // look.xs * look.xs
        return width, max(look.px(56), round(width * self._shape))

    def _pitch(self) -> Size:
        width, height = self._tile_size()
        return width + look.s, height + look.s

    def _click(self, event: "tk.Event[Any]") -> None:
        if self._steps and event.x > self._margin and event.y > self._heading:
            across, down = self._pitch()
            row = (event.y - self._heading + self.top) // down
            column = (event.x - self._margin + self.left) // across
            for step in self._steps[row : row + 1]:
                for name in list(self._columns)[column : column + 1]:
                    if sample := self._cells.get((step, name)):
                        self._open(sample)


def _drawn_of(view: RunView) -> object:
    return view.samples, view.best_step, view.likeness


def _visible(keys: list[Any], offset: int, room: int, pitch: int) -> list[tuple[int, Any]]:
    first, last = offset // pitch, (offset + room) // pitch
    return [(i * pitch - offset, keys[i]) for i in range(first, min(len(keys), last + 1))]
