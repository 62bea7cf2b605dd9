"""The clip player, in which cuts are marked."""

import threading
import time
import tkinter as tk
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from PIL import Image, ImageTk

from impasto.dataset.editing.auto_parts import scenes_of
from impasto.dataset.folders.scan import MediaFile
from impasto.dataset.media.clips import ClipPlayer
from impasto.dataset.media.colour import to_srgb
from impasto.dataset.media.parts import Cut
from impasto.dataset.media.pictures import Size, reading_clip
from impasto.dataset.media.timing import clock
from impasto.gui.jobs import SingleJob, Timer
from impasto.gui.pages.data import timeline
from impasto.gui.pages.data.part_editor import Answer, PartEditor
from impasto.gui.state.part_drafts import PartDrafts
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Command
from impasto.gui.widgets.drawing import Drawing
from impasto.gui.widgets.layout import Box, at_left, at_right, stack
from impasto.gui.widgets.pictures import resized
from impasto.gui.widgets.text import hint
from impasto.gui.worker import call_in_worker
from impasto_system.errors import ImpastoError

_WHILE_EMPTY = "With no cuts, the whole clip is used."
_SPLIT, _TICK_MS, _USUAL_SECONDS = "Split by scene", 15, 3


class Screen(Drawing):
    """Shows the frame that was last asked for. Those asked for while one is read are dropped."""

    def __init__(self, parent: tk.Misc, clip: MediaFile, room: Size) -> None:
        super().__init__(parent, room[1])
        assert clip.source_timing
        self.canvas.configure(width=room[0], takefocus=True)
        self._file, self._room, self._reading = clip.file, room, SingleJob(self)
        self._player = ClipPlayer(clip.file, clip.source_timing, max(room))
        self._wanted: float | None = None
        self._picture: ImageTk.PhotoImage | None = None
        self._message = "Opening the clip…"

    def show(self, seconds: float) -> None:
        if seconds != self._wanted:
            self._wanted = seconds
            if not self._reading.is_running:
                self._read(seconds)

    def close(self) -> None:
        threading.Thread(target=self._player.close, daemon=True).start()

    def draw(self) -> None:
        if self._picture:
            self.paste_in_middle(self._picture)
        else:
            middle = self.width / 2, self.height / 2
            self.write(*middle, self._message, "body", anchor="center", width=self.width)

    def on_click(self, event: tk.Event) -> None:
        self.canvas.focus_set()

    def _read(self, seconds: float) -> None:
        def read(_: object) -> Image.Image:
            with reading_clip(self._file):
                return resized(to_srgb(self._player.picture_at(seconds)), self._room, cover=False)

        self._reading.run(read, partial(self._arrived, seconds), failed=self._failed)

    def _arrived(self, seconds: float, picture: Image.Image) -> None:
        if self._wanted is not None and self._wanted != seconds:
            self._read(self._wanted)
        self._picture = ImageTk.PhotoImage(picture)
        self.redraw()

    def _failed(self, error: ImpastoError) -> None:
        self._picture, self._message = None, f"{error.cause} {error.advice}"
        self.redraw()


class _Playing(NamedTuple):
    began: float  # On the monotonic clock, less the clip's time then.
    last: float  # The time of the frame to stop at.


class CutEditor(PartEditor):
    def __init__(
        self, parent: tk.Misc, drafts: PartDrafts, room: Size, window: float | None
    ) -> None:
        """`window` is how many seconds the model trains on at a time, if one is chosen."""
        super().__init__(parent, drafts, "cut", _WHILE_EMPTY)
        assert drafts.source.source_timing
        self._timing, self._usual_seconds = drafts.source.source_timing, window or _USUAL_SECONDS
        self._time, self._ticker, self._splitting = 0.0, Timer(self, self._tick), SingleJob(self)
        self._playing: _Playing | None = None
        height = room[1] - look.px(timeline.HEIGHT) - look.control_height - 2 * look.s
        self._screen = stack(
            Screen(self.stage, drafts.source, (room[0], max(look.px(140), height)))
        )
        controls = stack(Box(self.stage), look.s, look.s)
        self._timeline = line = stack(timeline.Timeline(self.stage, self._timing, self, self._seek))

        self._play = at_left(Button(controls, "Play", self._toggle, tip="Space", width=look.px(76)))
        for icon, frames, tip in (("left", -1, "A frame back"), ("right", 1, "A frame on")):
            step = partial(self._step, frames * line.gap)
            at_left(Button(controls, "", step, icon=icon, tip=f"{tip} ({icon.title()})"), look.xs)
        self._clock = at_left(hint(controls, "", "body", "whole"), look.m)
        for icon, steps, tip in (("plus", 1, "Zoom in"), ("minus", -1, "Zoom out")):
            at_right(Button(controls, "", partial(line.zoom, steps), icon=icon, tip=tip), look.xs)
        at_left(Button(self.bar, "Start here", self._start_here, tip="The cut's first frame (I)"))
        at_left(
            Button(self.bar, "End here", self._end_here, tip="The cut's last frame (O)"), look.xs
        )
        self._split = at_right(Button(self.bar, _SPLIT, self._split_or_stop, icon="cut"))
        self.add_tool("New cut", self._add, "Begin a cut at this frame (N)")

        keys: dict[str, Command] = {"<space>": self._toggle, "<n>": self._add}
        keys |= {"<i>": self._start_here, "<o>": self._end_here}
        for key, way in (("Left", -1), ("Right", 1)):
            keys[f"<{key}>"] = partial(self._step, way * line.gap)
            keys[f"<Shift-{key}>"] = partial(self._step, way)
        self.take_keys(self._screen, keys)
        self._seek(drafts.part.start if isinstance(drafts.part, Cut) else 0)

    def edit(self, has_next: bool) -> Answer | None:
        try:
            return super().edit(has_next)
        finally:
            self._splitting.cancel()
            self._screen.close()

    def select(self, index: int) -> None:
        super().select(index)
        if isinstance(cut := self.drafts.part, Cut):
            self._seek(cut.start)

    def changed(self) -> None:
        super().changed()
        self._timeline.redraw()

    def _seek(self, seconds: float) -> None:
        self._playing = None
        self._play.set("Play")
        self._go_to(seconds)

    def _go_to(self, seconds: float) -> None:
        self._time = self._timeline.on_frame(min(seconds, self._last_frame(self._timing.seconds)))
        self._screen.show(self._time)
        self._timeline.move_playhead(self._time)
        self._clock.set(f"{clock(self._time)} of {clock(self._timing.seconds)}")

    def _last_frame(self, end: float) -> float:
        return self._timeline.on_frame(end - self._timeline.gap)

    def _step(self, seconds: float) -> None:
        self._seek(self._time + seconds)

    def _toggle(self) -> None:
        """Pause, or play: to the end of the current cut from within it, or else to the clip's."""
        if self._playing:
            self._seek(self._time)
            return
        start, last, cut = self._time, self._last_frame(self._timing.seconds), self.drafts.part
        if isinstance(cut, Cut) and self._timeline.on_frame(cut.start) <= start < self._last_frame(
            cut.end
        ):
            last = self._last_frame(cut.end)
        self._playing = _Playing(time.monotonic() - (start if start < last else 0), last)
        self._play.set("Pause")
        self._tick()

    def _tick(self) -> None:
        if playing := self._playing:
            if (now := time.monotonic() - playing.began) >= playing.last:
                self._seek(playing.last)
            else:
                self._go_to(now)
                self._ticker.ensure(_TICK_MS)

    def _add(self) -> None:
        self._mark(None, self._time, self._time + self._usual_seconds)

    def _start_here(self) -> None:
        """Move the current cut's start. Beyond its end, begin a new cut."""
        if isinstance(cut := self.drafts.part, Cut) and self._time < cut.end - self._timeline.gap:
            self._mark(cut, self._time, cut.end)
        else:
            self._add()

    def _end_here(self) -> None:
        end = self._time + self._timeline.gap
        if isinstance(cut := self.drafts.part, Cut) and self._time >= cut.start:
            self._mark(cut, cut.start, end)
        else:
            self._mark(None, end - self._usual_seconds, end)

    def _mark(self, cut: Cut | None, start: float, end: float) -> None:
        start, end = map(self._timeline.on_frame, (start, end))
        self.leave_caption()
        self.drafts.begin_step()
        if cut:
            self.drafts.change(replace(cut, start=start, end=end))
        else:
            self.drafts.add(Cut(start, end, self._timing.seconds))
        self.changed()

    def _split_or_stop(self) -> None:
        def progress(_: str, done: int, total: int | None) -> None:
            self._split.set(f"Stop at {100 * done // (total or 1)} %")

        def found(cuts: list[Cut]) -> None:
            self._split.set(_SPLIT)
            if not cuts:
                self.note.set("This clip is all one scene.", look.colours.accent_text)
                return
            self.leave_caption()
            self.drafts.begin_step()
            self.drafts.replace_all(cuts)
            self.select(0)

        def failed(error: ImpastoError) -> None:
            self._split.set(_SPLIT)
            self.note.set(error, look.colours.bad)

        if self._splitting.is_running:
            self._splitting.cancel()
            self._split.set(_SPLIT)
        else:
            work = partial(call_in_worker, scenes_of, (self.drafts.source,))
            self._splitting.run(work, found, failed=failed, progress=progress)
            progress("", 0, 1)
