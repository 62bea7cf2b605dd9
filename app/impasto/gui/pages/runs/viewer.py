"""Two steps' samples side by side, which zoom, move and play together."""

import time
import tkinter as tk
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from PIL import Image, ImageTk

from impasto.dataset.media.pictures import read_picture
from impasto.gui import desktop, words
from impasto.gui.jobs import Job, Jobs
from impasto.gui.state.run_view import RunView
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, MenuButton, MenuItems
from impasto.gui.widgets.scrolling import Drawing
from impasto.gui.widgets.text import Box, Text, hint
from impasto.runs.events import Sample
from impasto.runs.outputs.samples import Preview, read_preview

_MOST_ZOOM = 16
_TICK_MS = 15


@dataclass
class Lens:
    zoom: float = 1
    # The point in the middle of the pane, as shares of the picture.
    x: float = 0.5
    y: float = 0.5
    # How long clips have played.
    seconds: float = 0


def _read(view: RunView, sample: Sample) -> Preview:
    """A clip whose preview is gone still shows its first frame."""
    preview = read_preview(view.run.samples / sample.video) if sample.video else None
    return preview or Preview([read_picture(view.run.samples / sample.file)], [1])


class Pane(Drawing):
    def __init__(self, parent: tk.Misc, jobs: Jobs, lens: Lens, moved: Callable[[], None]) -> None:
        super().__init__(parent)
        self._jobs, self._lens, self._moved = jobs, lens, moved
        self._preview: Preview | None = None
        self._picture: Image.Image | None = None
        self._shown: ImageTk.PhotoImage | None = None
        self._job: Job | None = None
        self._while_empty, self._held = "", (0, 0)
        self.canvas.configure(cursor="fleur")
        self.canvas.bind("<Button-1>", partial(self._drag, False))
        self.canvas.bind("<B1-Motion>", partial(self._drag, True))

    def load(self, view: RunView, sample: Sample) -> None:
        if self._job:
            self._job.cancel()
        self._job = self._jobs.run(
            self,
            lambda _: _read(view, sample),
            self._arrived,
            failed=lambda _: self._arrived(None),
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
            self.write(self.width / 2, self.height / 2, self._while_empty, anchor="center")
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
        self.canvas.create_image(self.width // 2, self.height // 2, image=self._shown)

    def _scale(self, picture: Image.Image) -> float:
        return self._lens.zoom * min(self.width / picture.width, self.height / picture.height)

    def _arrived(self, preview: Preview | None) -> None:
        self._preview, self._while_empty = preview, "This sample's file is gone."
        self.follow_clock()
        self.redraw()

    def _drag(self, is_moving: bool, event: "tk.Event[Any]") -> None:
        if is_moving and (picture := self._picture):
            self._lens.x -= (event.x - self._held[0]) / self._scale(picture) / picture.width
            self._lens.y -= (event.y - self._held[1]) / self._scale(picture) / picture.height
            self._moved()
        self._held = event.x, event.y


class Viewer(Box):
    def __init__(self, parent: tk.Misc, jobs: Jobs, view: RunView, sample: Sample) -> None:
        super().__init__(parent)
        self._view, self._lens = view, Lens()
        self._samples = sorted(
            (each for each in view.samples if each.column == sample.column), key=lambda s: s.step
        )
        self.columnconfigure((0, 1), weight=1, uniform="half")
        self.rowconfigure(2, weight=1)
        top = Box(self)
        top.grid(columnspan=2, sticky="ew", pady=(0, look.m))
        Button(top, "Close", lambda: self.after_idle(self.destroy)).pack(side="right")
        self._timer: str | None = None
        if sample.video:
            Button(top, "Open in a player", self._open_clip).pack(side="right", padx=look.s)
            self._play = Button(top, "Hold", self._play_or_hold)
            self._play.pack(side="right")
        self._zoom = hint(top, fit="whole")
        self._zoom.pack(side="right", padx=look.l)
        title = sample.prompt or f"seed {sample.seed}"
        Text(top, title, "heading", fit="shorten").pack(side="left", fill="x", expand=True)
        self._panes = [Pane(self, jobs, self._lens, self._moved) for _ in range(2)]
        self._menus = [MenuButton(self, "Step", partial(self._steps, side)) for side in range(2)]
        self._chosen = [self._samples[0], self._samples[-1] if sample.step == 0 else sample]
        for side in range(2):
            self._menus[side].grid(row=1, column=side, pady=(0, look.s))
            self._panes[side].grid(row=2, column=side, sticky="nsew", padx=look.xs)
            self._choose(side, self._chosen[side])
        for widget in (self, *(pane.canvas for pane in self._panes)):
            widget.bind("<Escape>", lambda _: self.destroy())
            widget.bind("<Left>", lambda _: self._turn(-1))
            widget.bind("<Right>", lambda _: self._turn(1))
            if sample.video:
                widget.bind("<space>", lambda _: self._play_or_hold())
        if sample.video:
            self._play_or_hold()
        self._moved()
        self.place(relwidth=1, relheight=1)
        # After the click that opened it has given the focus to the grid.
        self.after_idle(self.focus_set)

    def destroy(self) -> None:
        if self._timer:
            self.after_cancel(self._timer)
        super().destroy()

    def _play_or_hold(self) -> None:
        if self._timer:
            self.after_cancel(self._timer)
            self._timer = None
        else:
            self._tick(time.monotonic() - self._lens.seconds)
        self._play.set("Hold" if self._timer else "Play")

    def _tick(self, start: float) -> None:
        self._lens.seconds = time.monotonic() - start
        for pane in self._panes:
            pane.follow_clock()
        self._timer = self.after(_TICK_MS, self._tick, start)

    def _open_clip(self) -> None:
        sample = self._chosen[1]
        desktop.play_clip(self._view.run.samples / (sample.video or sample.file))

    def _title(self, sample: Sample) -> str:
        best = self._view.best_step if self._view.verdict else None
        note = {best: " (best)", 0: " (before training)"}.get(sample.step, "")
        return f"Step {sample.step:,}{note}"

    def _steps(self, side: int) -> MenuItems:
        return [(self._title(each), partial(self._choose, side, each)) for each in self._samples]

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
