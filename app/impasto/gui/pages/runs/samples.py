"""The samples: a row for each step, a column for each prompt and seed."""

import tkinter as tk
from collections.abc import Callable

from impasto.dataset.media.pictures import Size
from impasto.gui.state.run_view import RunView
from impasto.gui.style import look
from impasto.gui.widgets.drawing import ScrollingCanvas, visible
from impasto.gui.widgets.pictures import Tile, Tiles
from impasto.runs.events import Sample
from impasto.settings.resolved import ResolvedSettings

OpenSample = Callable[[RunView, Sample], object]

_TO_COME = "Samples appear here as the model learns."
_ON_REQUEST = "This run draws samples only when you ask: More, Sample now."


class SampleGrid(ScrollingCanvas):
    def __init__(self, parent: tk.Misc, open_sample: OpenSample) -> None:
        super().__init__(parent, wide=True)
        self._tiles, self._open = Tiles(self), open_sample
        self._margin, self._heading = look.px(104), look.px(22)
        self._view: RunView | None = None
        self._shape, self._while_empty = 1.0, _TO_COME
        self._steps: list[int] = []
        self._columns: dict[str, str] = {}

    def show(self, view: RunView, settings: ResolvedSettings | None) -> None:
        before, self._view = self._view, view
        if settings:
            # A sample's height over its width.
            self._shape = (settings.sample.height or 1) / (settings.sample.width or 1)
            self._while_empty = _ON_REQUEST if settings.sample.every == 0 else _TO_COME
        if before and _drawn_of(before) == _drawn_of(view):
            return
        samples = view.state.samples.values()
        # The newest step comes first, so that it is visible without scrolling.
        self._steps = sorted({sample.step for sample in samples}, reverse=True)
        self._columns = {s.column: s.prompt or f"seed {s.seed}" for s in samples}
        self.canvas.configure(cursor="hand2" if samples else "")
        self.redraw()

    def draw(self) -> None:
        if not (self._view and self._steps):
            self.set_extent(1, 1)
            self.write_in_middle(self._while_empty)
            return
        size, (across, down) = self._tile_size(), self._pitch()
        width, height = across * len(self._columns), down * len(self._steps)
        self.set_extent(self._margin + width - look.s, self._heading + height - look.s)
        rows = visible(self._steps, self.top, self.height - self._heading, down)
        columns = visible(list(self._columns), self.left, self.width - self._margin, across)
        for y, step in rows:
            for x, column in columns:
                if sample := self._view.state.samples.get((step, column)):
                    tile = Tile(self._view.run.samples / sample.file, sample.time, size)
                    left, top = self._margin + x, self._heading + y
                    self.paste(left, top, self._tiles.get(tile))
                    if sample.video:
                        self.badge(left + look.s, top + down - look.s - look.px(28), "Clip")
        self.block(0, 0, self._margin, self.height, self.paper)
        for y, step in rows:
            self._label_row(self._view, step, self._heading + y + look.xs)
        self.block(0, 0, self.width, self._heading, self.paper)
        for x, column in columns:
            if x >= 0:
                self.write(self._margin + x, 0, self._columns[column], room=across - look.s)
        self._tiles.load_missing()

    def _label_row(self, view: RunView, step: int, y: int) -> None:
        colours = look.colours
        self.write(0, y, f"Step {step:,}", "strong", fill=colours.text)
        notes = [("Before training", colours.muted)] if step == 0 else []
        notes += [("Best", colours.good)] if step == view.best_step else []
        if step and (likeness := dict(view.likeness).get(step)) is not None:
            notes.append((f"likeness {likeness:.2f}", colours.muted))
        for line, (text, colour) in enumerate(notes):
            self.write(0, y + look.px(20 + 16 * line), text, fill=colour)

    def _tile_size(self) -> Size:
        fitting = (self.width - self._margin + look.s) // len(self._columns) - look.s
        # Two rows should fit, since progress shows by comparing steps.
        two_rows = int(((self.height - self._heading) / 2 - look.s) / self._shape)
        width = max(look.px(80), min(fitting, two_rows, look.px(320))) // look.xs * look.xs
        return width, max(look.px(56), round(width * self._shape))

    def _pitch(self) -> Size:
        width, height = self._tile_size()
        return width + look.s, height + look.s

    def on_click(self, event: tk.Event) -> None:
        if self._view and self._steps and event.x > self._margin and event.y > self._heading:
            (across, down), columns = self._pitch(), list(self._columns)
            row = (event.y - self._heading + self.top) // down
            column = (event.x - self._margin + self.left) // across
            if row < len(self._steps) and column < len(columns):
                sample = self._view.state.samples.get((self._steps[row], columns[column]))
                if sample:
                    self._open(self._view, sample)


def _drawn_of(view: RunView) -> object:
    return view.state.samples, view.best_step, view.likeness
