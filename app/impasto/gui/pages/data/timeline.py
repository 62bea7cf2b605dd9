"""A clip's timeline: a ruler to scrub along, and below it a lane in which cuts are dragged."""

import math
import tkinter as tk
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

from impasto.dataset.media.parts import Cut
from impasto.dataset.media.timing import Timing, clock
from impasto.gui.pages.data.part_editor import PartEditor
from impasto.gui.style import look
from impasto.gui.widgets.drawing import Drawing

HEIGHT = 76
_RULER = 30
_TICKS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1200, 1800, 3600)
_CLOSEST_SECONDS, _ZOOM_STEP = 1, 1.5


class _Drag(NamedTuple):
    kind: Literal["scrub", "new", "edge"]
    anchor: float = 0  # The end of the cut that stays.


class Timeline(Drawing):
    def __init__(
        self, parent: tk.Misc, timing: Timing, editor: PartEditor, seek: Callable[[float], None]
    ) -> None:
        super().__init__(parent, look.px(HEIGHT))
        self._timing, self._editor, self._drafts, self._seek = timing, editor, editor.drafts, seek
        self.gap = timing.seconds / timing.frames
        # The stretch of the clip that is in view.
        self._first, self._seconds = 0.0, timing.seconds
        self._playhead = 0.0
        self._drag: _Drag | None = None
        self.canvas.bind("<B1-Motion>", self._dragged)
        self.canvas.bind("<ButtonRelease-1>", self._released)

    def on_frame(self, seconds: float) -> float:
        """Return the nearest time at which a frame begins, or the last one ends."""
        return round(max(0, min(round(seconds / self.gap), self._timing.frames)) * self.gap, 4)

    def move_playhead(self, seconds: float) -> None:
        self._playhead = seconds
        if self._drag or self._first <= seconds <= self._first + self._seconds:
            self._draw_playhead()
        else:
            self._view(seconds - self._seconds / 10, self._seconds)

    def zoom(self, steps: int) -> None:
        """Show less of the clip for positive steps. The playhead stays where it is."""
        seconds = min(
            self._timing.seconds, max(_CLOSEST_SECONDS, self._seconds / _ZOOM_STEP**steps)
        )
        share = max(0, min((self._playhead - self._first) / self._seconds, 1))
        self._view(self._playhead - share * seconds, seconds)

    def on_wheel(self, pixels: int, across: bool) -> None:
        if across:
            self._view(self._first + pixels / self.width * self._seconds, self._seconds)
        else:
            self.zoom(-1 if pixels > 0 else 1)

    def draw(self) -> None:
        colours, top = look.colours, look.px(_RULER)
        self.block(self._x(self._first), top, self.width - look.s, self.height, colours.field)
        apart = self._seconds / self.width * look.px(72)
        step = next((each for each in _TICKS if each >= apart), apart)
        for tick in range(
            math.ceil(self._first / step), int((self._first + self._seconds) / step) + 1
        ):
            x, label = self._x(tick * step), clock(tick * step)
            self.block(x, top - look.s, x + 1, top, colours.faint)
            if x < self.width - look.px(48):
                self.write(x + look.xs, top, label[:-3] if step >= 1 else label[:-1], anchor="sw")
        cuts = self._cuts()
        for index in sorted(cuts, key=lambda index: index == self._drafts.current):
            left, right = self._x(cuts[index].start), self._x(cuts[index].end)
            is_current = index == self._drafts.current
            box = left, top + look.xs, max(left + 1, right - 1), self.height - look.xs
            self.block(*box, colours.accent if is_current else colours.faint)
            if right - left > look.px(32):
                ink = colours.on_accent if is_current else colours.text
                middle = (max(0, left) + min(right, self.width)) / 2, (top + self.height) / 2
                self.write(*middle, str(index + 1), anchor="center", fill=ink)
        if not self._drafts.drafts:
            middle = self.width / 2, (top + self.height) / 2
            self.write(*middle, "Drag here to make a cut", anchor="center")
        self._draw_playhead()

    def on_click(self, event: tk.Event) -> None:
        self._editor.leave_caption()
        time = self._time(event)
        self._drag = _Drag("scrub") if event.y < look.px(_RULER) else self._take_hold(event.x, time)
        self._seek(time)

    def _take_hold(self, x: int, time: float) -> _Drag:
        self._drafts.begin_step()
        cuts, current = self._cuts(), self._drafts.current
        for index in sorted(cuts, key=lambda index: index != current):
            cut = cuts[index]
            left, right = self._x(cut.start), self._x(cut.end)
            # Only the current cut's ends can be dragged: scenes share theirs with their neighbours.
            if index == current and min(abs(x - left), abs(x - right)) <= look.px(6):
                return _Drag("edge", cut.end if abs(x - left) < abs(x - right) else cut.start)
            if left <= x <= right:
                self._editor.select(index)
                return _Drag("scrub")
        return _Drag("new", time)

    def _dragged(self, event: tk.Event) -> None:
        if (drag := self._drag) is None:
            return
        time = self._time(event)
        start, end = sorted((drag.anchor, time))
        if drag.kind == "new" and self._x(end) - self._x(start) > look.xs:
            self._drafts.add(Cut(start, end, self._timing.seconds))
            self._drag = drag._replace(kind="edge")
            self._editor.changed()
        elif drag.kind == "edge" and isinstance(cut := self._drafts.part, Cut) and start < end:
            self._drafts.change(replace(cut, start=start, end=end))
            self._editor.changed()
        # At a cut's end, show its last frame, and not the first one after it.
        self._seek(time - self.gap if drag.kind != "scrub" and time > drag.anchor else time)

    def _released(self, event: tk.Event) -> None:
        self._drag = None

    def _cuts(self) -> dict[int, Cut]:
        """Return the cuts in view, by their place in the list."""
        return {
            index: cut
            for index, cut in enumerate(self._drafts.parts)
            if isinstance(cut, Cut)
            and cut.end > self._first
            and cut.start < self._first + self._seconds
        }

    def _view(self, first: float, seconds: float) -> None:
        self._first, self._seconds = max(0, min(first, self._timing.seconds - seconds)), seconds
        self.redraw()

    def _x(self, seconds: float) -> int:
        return look.s + round((seconds - self._first) / self._seconds * (self.width - 2 * look.s))

    def _time(self, event: tk.Event) -> float:
        share = (event.x - look.s) / (self.width - 2 * look.s)
        return self.on_frame(self._first + share * self._seconds)

    def _draw_playhead(self) -> None:
        x, half, ink = self._x(self._playhead), look.px(5), look.colours.text
        self.canvas.delete("playhead")
        self.canvas.create_line(x, 0, x, self.height, fill=ink, width=look.px(2), tags="playhead")
        self.canvas.create_polygon(x - half, 0, x + half, 0, x, 2 * half, fill=ink, tags="playhead")
