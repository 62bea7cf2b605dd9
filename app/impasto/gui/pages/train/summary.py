"""What to expect of the run, and the button that starts it."""

import tkinter as tk
from collections.abc import Callable, Iterator

from impasto.dataset.folders.notices import pictures_and_clips
from impasto.gui import words
from impasto.gui.state.estimate import Estimate
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button
from impasto.gui.widgets.scrolling import ScrollArea
from impasto.gui.widgets.text import Box, Card, Notice, Text, Tone, hint
from impasto.runs.phrases import duration

_UNKNOWN = "\N{EN DASH}"


class Summary(Card):
    def __init__(self, parent: tk.Misc, start: Callable[[], None]) -> None:
        super().__init__(parent, pad=look.xl)
        self.start = Button(self.body, "Start training", start, "primary", height=2 * look.px(22))
        self.start.pack(side="bottom", fill="x")
        self._is_refused = self._is_starting = False
        self._status = hint(self.body)
        self._status.pack(side="bottom", fill="x", pady=look.m)
        area = ScrollArea(self.body)
        area.pack(fill="both", expand=True)
        Text(area.body, "What to expect", "heading").pack(fill="x")
        self._warnings = Box(area.body)
        self._warnings.pack(fill="x")
        self._figures = [self._figure(area.body, name) for name in ("Steps", "Memory", "Time")]

    def say(self, text: object, is_bad: bool = False) -> None:
        self._status.set(words.plain(text), look.colours.bad if is_bad else look.colours.muted)

    def show(self, expected: Estimate | None) -> None:
        self._warn(expected)
        texts = _texts(expected) if expected else [(_UNKNOWN, "")] * 3
        for (value, basis), (figure, why) in zip(self._figures, texts, strict=True):
            value.set(figure)
            basis.set(why)
        if expected and expected.memory_gib.is_refused:
            self.say("It is checked again at the start, and refused if it still does not fit.")
        elif expected and expected.unreachable:
            self.say("Start tries the network again.")
        elif expected:
            where = f"It trains on the {expected.device}." if expected.device else _NOT_SET_UP
            download = "" if expected.is_downloaded else " The model is downloaded first."
            self.say(where + download)

    def show_starting(self, is_starting: bool) -> None:
        self._is_starting = is_starting
        self._offer_start()

    def _offer_start(self) -> None:
        """Never barred by a forecast: memory may come free, as when the run ahead of it ends."""
        if self._is_starting:
            self.start.set("Starting…", enabled=False)
        elif self._is_refused:
            self.start.set("Try anyway", "plain", enabled=True)
        else:
            self.start.set("Start training", "primary", enabled=True)

    def _warn(self, expected: Estimate | None) -> None:
        self._warnings.clear()
        self._is_refused = bool(expected and expected.memory_gib.is_refused)
        self._offer_start()
        for tone, headline, more in _warnings(expected) if expected else ():
            Notice(self._warnings, tone, headline, more).pack(fill="x", pady=(look.m, 0))

    def _figure(self, parent: tk.Misc, name: str) -> tuple[Text, Text]:
        hint(parent, name, "strong").pack(fill="x", pady=(look.px(20), 0))
        value, basis = Text(parent, _UNKNOWN, "figure"), hint(parent)
        value.pack(fill="x", pady=look.px(2))
        basis.pack(fill="x")
        return value, basis


_NOT_SET_UP = "This computer is not set up yet: Start leads you there."


def _warnings(expected: Estimate) -> Iterator[tuple[Tone, str, str]]:
    memory = expected.memory_gib
    if memory.is_refused:
        yield "bad", "This run does not fit", memory.basis
    if expected.unreachable:
        yield "note", "No connection", expected.unreachable
    if memory.notices:
        yield "note", "Before you start", "\n\n".join(memory.notices)


def _texts(expected: Estimate) -> list[tuple[str, str]]:
    settings, memory, seconds = expected.settings, expected.memory_gib, expected.seconds
    media = pictures_and_clips(expected.pictures - expected.clips, expected.clips)
    work = f"{media} at {settings.data.resolution} px"
    steps = f"{settings.train.steps:,}" if settings.train.steps else "Not known yet"
    needed = f"About {memory.value:.1f} GiB" if memory.value else _UNKNOWN
    at_once = (settings.train.batch_size or 1) * settings.device.replicas
    held_out = f" {expected.held_out} more held out, to measure progress." * bool(expected.held_out)
    return [
        (steps, f"{work}, {at_once} at a time.{held_out}"),
        ("Does not fit", "") if memory.is_refused else (needed, memory.basis),
        (f"About {duration(seconds.value)}" if seconds.value else "Not known yet", seconds.basis),
    ]
