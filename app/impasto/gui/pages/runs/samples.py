"""The samples: a strip for each step, with a tile for each prompt and seed."""

import tkinter as tk
from functools import partial
from typing import Protocol

from impasto.dataset.media.pictures import Size
from impasto.gui.jobs import SingleJob, Timer
from impasto.gui.pages.runs.sample_menu import sample_items
from impasto.gui.shell import Shell
from impasto.gui.state.run_view import RunView
from impasto.gui.state.sample_layout import SampleLayout
from impasto.gui.state.window_state import SampleSize
from impasto.gui.style import look
from impasto.gui.widgets.drawing import Drawing, ScrollingCanvas, visible
from impasto.gui.widgets.layout import on_key
from impasto.gui.widgets.menus import Item, MenuItems, on_right_click
from impasto.gui.widgets.pictures import Tile, Tiles
from impasto.runs.description import Description, describe
from impasto.runs.events import Sample
from impasto.runs.folder import RunFolder
from impasto.settings.resolved import ResolvedSettings

# The widths of a tile, at a scale of 100 %.
_SMALLEST, _LARGEST = 44, 1024
_DOUBLE_CLICK_MS = 250
_TO_COME = "Samples appear here as the model learns."
_ON_REQUEST = "This run draws samples only when you ask: More, Sample now."


class OpenSample(Protocol):
    def __call__(self, view: RunView, sample: Sample, *, is_alone: bool = False) -> object: ...


def sample_shape(settings: ResolvedSettings | None) -> float:
    """Return a sample's height over its width."""
    return settings.sample.height / settings.sample.width if settings else 1


class SampleGrid(ScrollingCanvas):
    def __init__(self, parent: tk.Misc, shell: Shell, open_sample: OpenSample) -> None:
        super().__init__(parent, wide=True)
        self._tiles, self._shell, self._open = Tiles(self), shell, open_sample
        self._heading, self._label_height = look.px(20), look.px(22)
        self._size: SampleSize = "large"
        # The samples that can be seen, by their canvas items.
        self._drawn: dict[int, Sample] = {}
        self._view: RunView | None = None
        self._shape, self._while_empty = 1.0, _TO_COME
        self._steps: list[int] = []
        self._columns: dict[str, str] = {}
        self._clicked: Sample | None = None
        self._single_click = Timer(self, self._open_clicked)
        on_key(self.canvas, "<Double-Button-1>", partial(self._open_clicked, is_alone=True))
        on_right_click(self.canvas, self._menu)

    def show(self, view: RunView, settings: ResolvedSettings | None) -> None:
        before, self._view = self._view, view
        if settings:
            self._shape = sample_shape(settings)
            self._while_empty = _ON_REQUEST if settings.sample.every == 0 else _TO_COME
        if before and _drawn_of(before) == _drawn_of(view):
            return
        samples = view.state.samples.values()
        # The newest step comes first, so that it is visible without scrolling.
        self._steps = sorted({sample.step for sample in samples}, reverse=True)
        self._columns = {s.column: s.title for s in samples}
        self.canvas.configure(cursor="hand2" if samples else "")
        self.redraw()

    def resize(self, size: SampleSize) -> None:
        if size != self._size:
            self._size = size
            self.scroll_to(0)

    def zoomed(self, factor: float) -> SampleSize:
        """Return the next size up, or down for a factor below 1."""
        if not self._steps:
            return self._size
        _, (width, _) = self._fit()
        wanted = self._layout().zoomed(width, factor, look.px(_SMALLEST), look.px(_LARGEST))
        return int(wanted / look.scale)

    def draw(self) -> None:
        self._drawn = {}
        if not (self._view and self._steps):
            self.set_extent(1, 1)
            self.write_in_middle(self._while_empty)
            return
        count, size = self._fit()
        tile_pitch, down = size[0] + look.xs, size[1] + self._label_height + look.s
        across = tile_pitch * len(self._columns) - look.xs + look.l
        starts = range(0, len(self._steps), count)
        self.set_extent(count * across - look.l, self._heading + down * len(starts) - look.s)
        for y, start in visible(starts, self.top, self.height - self._heading, down):
            for place, step in enumerate(self._steps[start : start + count]):
                left, top = place * across - self.left, self._heading + y
                self._label(self._view, step, max(0, left), top, across - look.l)
                self._draw_strip(self._view, step, left, top + self._label_height, size)
        self.block(0, 0, self.width, self._heading, self.paper)
        for place in range(count):
            for column, prompt in enumerate(self._columns.values()):
                x = place * across + column * tile_pitch - self.left
                if 0 <= x < self.width:
                    self.write(x, 0, prompt, room=size[0] - look.xs)
        self._tiles.load_missing()

    def _layout(self) -> SampleLayout:
        return SampleLayout(
            width=self.width,
            height=self.height - self._heading,
            steps=len(self._steps),
            columns=len(self._columns),
            shape=self._shape,
            tile_gap=look.xs,
            strip_gap=look.l,
            label_height=self._label_height + look.s,
        )

    def _fit(self) -> tuple[int, Size]:
        """Return how many steps share a row, and the size of a tile."""
        if self._size == "all":
            count, width = self._layout().overview(look.px(_SMALLEST))
        elif self._size == "large":
            count, width = self._layout().large(look.px(80))
        else:
            count, width = self._layout().sized(look.px(self._size))
        width = width // look.xs * look.xs
        return count, (width, max(look.l, int(width * self._shape)))

    def _draw_strip(self, view: RunView, step: int, left: int, top: int, size: Size) -> None:
        for index, column in enumerate(self._columns):
            x, sample = left + index * (size[0] + look.xs), view.state.samples.get((step, column))
            if sample and -size[0] < x < self.width:
                tile = Tile(view.run.samples / sample.file, sample.time, size)
                self._drawn[self.paste(x, top, self._tiles.get(tile))] = sample
                if sample.video:
                    self.badge(x + look.xs, top + size[1] - look.xl, "Clip")

    def _label(self, view: RunView, step: int, x: int, y: int, room: int) -> None:
        colours, end, middle = look.colours, x + room, y + self._label_height // 2
        is_best = step == view.best_step
        notes = [("Before training", colours.muted)] if step == 0 else []
        notes += [("Best", colours.good)] if is_best else []
        if step and (likeness := dict(view.likeness).get(step)) is not None:
            notes.append((f"likeness {likeness:.2f}", colours.muted))
        title = f"Step {step:,}" if room > look.px(80) else f"{step:,}"
        ink = colours.good if is_best else colours.text
        item = self.write(x, middle, title, "strong", anchor="w", fill=ink)
        for text, colour in notes:
            x = self.canvas.bbox(item)[2] + look.s
            if x + look.width_of(text, "small") <= end:
                item = self.write(x, middle, text, anchor="w", fill=colour)

    def _sample_at(self, event: tk.Event) -> Sample | None:
        items = self.canvas.find_overlapping(event.x, event.y, event.x, event.y)
        return next(
            filter(None, map(self._drawn.get, items if event.y > self._heading else ())), None
        )

    def on_click(self, event: tk.Event) -> None:
        # The viewer waits for a second click, which would otherwise land on it.
        self._clicked = self._sample_at(event)
        self._single_click.restart(_DOUBLE_CLICK_MS)

    def _open_clicked(self, is_alone: bool = False) -> None:
        self._single_click.cancel()
        if self._view and self._clicked:
            self._open(self._view, self._clicked, is_alone=is_alone)
        self._clicked = None

    def _menu(self, event: tk.Event) -> MenuItems:
        if not (self._view and (sample := self._sample_at(event))):
            return ()
        view = partial(self._open, self._view, sample)
        return [
            Item("View large", partial(view, is_alone=True), "enlarge"),
            Item("Compare with another step", view, "compare"),
            *sample_items(self._shell, self._view, sample),
        ]


class Originals(Drawing):
    """A row of the pictures that a run learns from."""

    def __init__(self, parent: tk.Misc, run: RunFolder) -> None:
        super().__init__(parent, look.px(48))
        self._run, self._tiles, self._reading = run, Tiles(self), SingleJob(self)
        self._pictures: list[Tile] = []

    def read(self) -> None:
        """Read the run's list of pictures, unless it has been. A run writes it as it starts."""
        if not (self._pictures or self._reading.is_running):
            # The About tab says why a run cannot be described.
            self._reading.run(lambda _: describe(self._run), self._took, failed=lambda _: None)

    def _took(self, about: Description) -> None:
        size = look.px(48), look.px(48)
        learned = (each for each in about.pictures or () if not each.record.role)
        self._pictures = [Tile(p.file, p.record.digest, size) for p in learned if p.file]
        self.redraw()

    def draw(self) -> None:
        if not self._pictures:
            return
        ink = look.colours.text
        label = self.write(0, self.height / 2, "Learns from", "strong", anchor="w", fill=ink)
        left, pitch = self.canvas.bbox(label)[2] + look.m, self.height + look.xs
        for index, tile in enumerate(self._pictures[: (self.width - left + look.xs) // pitch]):
            self.paste(left + index * pitch, 0, self._tiles.get(tile))
        self._tiles.load_missing()


def _drawn_of(view: RunView) -> object:
    return view.state.samples, view.best_step, view.likeness
