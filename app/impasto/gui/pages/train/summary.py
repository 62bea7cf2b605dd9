"""What to expect of the run, and the button that starts it."""

import tkinter as tk
from collections.abc import Callable

from impasto.dataset.notices import counted
from impasto.gui import words
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button
from impasto.gui.widgets.scrolling import ScrollArea
from impasto.gui.widgets.text import Card, Text, hint
from impasto.runs.estimate import Estimate
from impasto.runs.phrases import duration

_UNKNOWN = "\N{EN DASH}"


class Summary(Card):
    def __init__(self, parent: tk.Misc, start: Callable[[], None]) -> None:
        super().__init__(parent, pad=look.xl)
        self.start = Button(self.body, "Start training", start, "primary", height=2 * look.px(22))
        self.start.pack(side="bottom", fill="x")
        self._status = hint(self.body)
        self._status.pack(side="bottom", fill="x", pady=look.m)
        area = ScrollArea(self.body)
        area.pack(fill="both", expand=True)
        Text(area.body, "What to expect", "heading").pack(fill="x")
        self._figures = [self._figure(area.body, name) for name in ("Steps", "Memory", "Time")]

    def say(self, text: object, is_bad: bool = False) -> None:
        self._status.set(words.plain(text), look.colours.bad if is_bad else look.colours.muted)

    def show(self, expected: Estimate | None) -> None:
        texts = _texts(expected) if expected else [(_UNKNOWN, "")] * 3
        for (value, basis), (figure, why) in zip(self._figures, texts, strict=True):
            value.set(figure)
            basis.set(why)
        if expected:
            where = f"It trains on the {expected.device}." if expected.device else _NOT_SET_UP
            download = "" if expected.is_downloaded else " The model is downloaded first."
            self.say(where + download)

    def _figure(self, parent: tk.Misc, name: str) -> tuple[Text, Text]:
        hint(parent, name, "strong").pack(fill="x", pady=(look.px(20), 0))
        value, basis = Text(parent, _UNKNOWN, "figure"), hint(parent)
        value.pack(fill="x", pady=look.px(2))
        basis.pack(fill="x")
        return value, basis


_NOT_SET_UP = "This computer is not set up yet: Start leads you there."


def _texts(expected: Estimate) -> list[tuple[str, str]]:
    settings, memory, seconds = expected.settings, expected.memory_gib, expected.seconds
    work = f"{counted(expected.pictures, 'picture')} at {settings.data.resolution} px"
    return [
        (f"{settings.train.steps:,}", f"{work}, {settings.train.batch_size} at a time."),
        (f"About {memory.value:.1f} GiB" if memory.value else _UNKNOWN, memory.basis),
        (f"About {duration(seconds.value)}" if seconds.value else "Not known yet", seconds.basis),
    ]
