"""Shows the samples of two steps side by side, with shared zoom, pan and playback."""

import time
import tkinter as tk
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from PIL import Image, ImageTk

from impasto.dataset.media.pictures import read_picture
from impasto.gui import desktop, words
from impasto.gui.jobs import SingleJob, Timer
from impasto.gui.state.run_view import RunView
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Command, MenuButton, MenuItems
from impasto.gui.widgets.drawing import Drawing
from impasto.gui.widgets.layout import Box, at_right, in_grid, on_key, show_if, stretch
from impasto.gui.widgets.menus import Item
from impasto.gui.widgets.text import Text, hint
from impasto.runs.events import Sample
from impasto.runs.outputs.samples import Preview, read_preview

_MOST_ZOOM = 16
_TICK_MS = 15


@dataclass
class Lens:
    """The zoom, pan and playback position that both panes share."""

    zoom: float = 1
    # The point at the centre of the pane, as fractions of the picture's size.
    x: float = 0.5
    y: float = 0.5
    # How long clips have played.
    seconds: float = 0


def _read(view: RunView, sample: Sample) -> Preview:
    """Read a sample's frames. A clip whose preview is missing falls back to its first frame."""
    preview = read_preview(view.run.samples / sample.video) if sample.video else None
    return preview or Preview([read_picture(view.run.samples / sample.file)], [1])


class Pane(Drawing):
    def __init__(self, parent: tk.Misc, lens: Lens, moved: Callable[[], None]) -> None:
        super().__init__(parent)
        self._lens, self._moved, self._loading = lens, moved, SingleJob(self)
        self._preview: Preview | None = None
        self._picture: Image.Image | None = None
        self._while_empty, self._held = "", (0, 0)
        self.canvas.configure(cursor="fleur")
        self.canvas.bind("<B1-Motion>", self._drag)

    def load(self, view: RunView, sample: Sample) -> None:
        self._loading.run(
            lambda _: _read(view, sample), self._arrived, failed=lambda _: self._arrived(None)
        )

    def follow_clock(self) -> None:
        picture = self._preview.at(self._lens.seconds) if self._preview else None
        if picture is not self._picture:
            self._picture = picture
            self.redraw()

    def on_wheel(self, pixels: int, across: bool) -> None:
        self._lens.zoom = min(_MOST_ZOOM, max(1, self._lens.zoom * (1.25 if pixels < 0 else 0.8)))
        self._moved()

    def draw(self) -> None:
        if (picture := self._picture) is None:
            self.write_in_middle(self._while_empty)
            return
        lens, scale = self._lens, self._scale(picture)
        across = min(0.5, self.width / scale / picture.width / 2)
        down = min(0.5, self.height / scale / picture.height / 2)
        lens.x, lens.y = min(1 - across, max(across, lens.x)), min(1 - down, max(down, lens.y))
        left, right = (max(0, (lens.x + side * across) * picture.width) for side in (-1, 1))
        top, bottom = (max(0, (lens.y + side * down) * picture.height) for side in (-1, 1))
        size = max(1, round((right - left) * scale)), max(1, round((bottom - top) * scale))
        method = Image.Resampling.NEAREST if scale >= 3 else Image.Resampling.BILINEAR
        box = left, top, min(right, picture.width), min(bottom, picture.height)
        self._shown = ImageTk.PhotoImage(picture.resize(size, method, box))
        self.paste_in_middle(self._shown)

    def _scale(self, picture: Image.Image) -> float:
        return self._lens.zoom * min(self.width / picture.width, self.height / picture.height)

    def _arrived(self, preview: Preview | None) -> None:
        self._preview, self._while_empty = preview, "This sample's file is gone."
        self.follow_clock()
        self.redraw()

    def on_click(self, event: tk.Event) -> None:
        self._held = event.x, event.y

    def _drag(self, event: tk.Event) -> None:
        (x, y), self._held = self._held, (event.x, event.y)
        if picture := self._picture:
            self._lens.x -= (event.x - x) / self._scale(picture) / picture.width
            self._lens.y -= (event.y - y) / self._scale(picture) / picture.height
            self._moved()


class Viewer(Box):
    """An overlay on `parent` that compares a sample with the earliest one of its column."""

    def __init__(
        self, parent: tk.Misc, view: RunView, sample: Sample, is_alone: bool = False
    ) -> None:
        super().__init__(parent)
        self._view, self._lens, self._clock = view, Lens(), Timer(self, self._tick)
        column = (each for each in view.state.samples.values() if each.column == sample.column)
        self._samples = sorted(column, key=lambda each: each.step)
        self.rowconfigure(2, weight=1)
        top = in_grid(Box(self), 0, columnspan=2, pady=(0, look.m))
        close = partial(Timer(self, self.destroy).ensure, "idle")
        at_right(Button(top, "Close", close, icon="close"), look.s)
        self._mode = at_right(Button(top, "Enlarge", lambda: self._show_alone(not self._is_alone)))
        keys: dict[str, Command] = {
            "<Escape>": close,
            "<Left>": partial(self._turn, -1),
            "<Right>": partial(self._turn, 1),
        }
        is_first = sample.step == 0 and not is_alone
        self._chosen = [self._samples[0], self._samples[-1] if is_first else sample]
        if sample.video:
            at_right(
                Button(top, "Open in a player", self._open_clip, icon="external"), look.s, look.s
            )
            self._play = at_right(Button(top, "Pause clip", self._play_or_hold))
            keys["<space>"] = self._play_or_hold
            self._play_or_hold()
        self._zoom = at_right(hint(top, fit="whole"), look.l, look.l)
        stretch(Text(top, sample.title, "heading", fit="shorten"))
        self._menus: list[MenuButton] = []
        self._panes: list[Pane] = []
        for side, chosen in enumerate(self._chosen):
            menu = MenuButton(self, "Step", partial(self._steps, side))
            self._menus.append(in_grid(menu, 1, side, "", pady=(0, look.s)))
            self._panes.append(in_grid(Pane(self, self._lens, self._moved), 2, side, padx=look.xs))
            self._choose(side, chosen)
            on_key(self._panes[side].canvas, "<Double-Button-1>", partial(self._enlarge, side))
        self._show_alone(is_alone)
        for widget in (self, *(pane.canvas for pane in self._panes)):
            for key, command in keys.items():
                on_key(widget, key, command)
        self._moved()
        self.place(relwidth=1, relheight=1)
        # Focus is taken late, because the click that opened the viewer focuses the grid.
        self.after_idle(self.focus_set)

    def _show_alone(self, is_alone: bool) -> None:
        """Give the right pane all the room, or else half of it."""
        self._is_alone = is_alone
        show_if(self._menus[0], not is_alone)
        show_if(self._panes[0], not is_alone)
        self.share_width(0 if is_alone else 1, 1)
        self._mode.set("Side by side" if is_alone else "Enlarge")

    def _enlarge(self, side: int) -> None:
        if side == 0:
            left, right = self._chosen
            self._choose(0, right)
            self._choose(1, left)
        self._show_alone(not self._is_alone)

    def _play_or_hold(self) -> None:
        if self._clock.is_running:
            self._clock.cancel()
        else:
            self._began = time.monotonic() - self._lens.seconds
            self._clock.restart(_TICK_MS)
        self._play.set("Pause clip" if self._clock.is_running else "Play")

    def _tick(self) -> None:
        self._lens.seconds = time.monotonic() - self._began
        for pane in self._panes:
            pane.follow_clock()
        self._clock.restart(_TICK_MS)

    def _open_clip(self) -> None:
        sample = self._chosen[1]
        desktop.play_clip(self._view.run.samples / (sample.video or sample.file))

    def _title(self, sample: Sample) -> str:
        note = {self._view.best_step: " (best)", 0: " (before training)"}.get(sample.step, "")
        return f"Step {sample.step:,}{note}"

    def _steps(self, side: int) -> MenuItems:
        choose, chosen = partial(self._choose, side), self._chosen[side]
        return [
            Item(self._title(each), partial(choose, each), is_checked=each == chosen)
            for each in self._samples
        ]

    def _choose(self, side: int, sample: Sample) -> None:
        self._chosen[side] = sample
        self._menus[side].set(self._title(sample))
        self._panes[side].load(self._view, sample)

    def _turn(self, distance: int) -> None:
        if 0 <= (index := self._samples.index(self._chosen[1]) + distance) < len(self._samples):
            self._choose(1, self._samples[index])

    def _moved(self) -> None:
        zoom = self._lens.zoom
        self._zoom.set(
            f"Zoom {words.percent(zoom)}. Drag to move." if zoom > 1.01 else "Scroll to zoom."
        )
        for pane in self._panes:
            pane.redraw()
