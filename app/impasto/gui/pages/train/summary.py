"""The card with a run's estimated steps, memory and time, and the Start button."""

import tkinter as tk
from collections.abc import Iterator

from impasto.dataset.media.formats import pictures_and_clips
from impasto.gui.state.estimate import Estimate
from impasto.gui.state.guidance import in_words
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Command
from impasto.gui.widgets.layout import Box, Slot, at_bottom, at_right, fill, stack, stretch
from impasto.gui.widgets.scrolling import ScrollArea
from impasto.gui.widgets.text import Card, Notice, Text, Tone, hint
from impasto_system.errors import ImpastoError
from impasto_system.text import counted

_UNKNOWN = "\N{EN DASH}", ""
_MOST_CHANGES = 4


class Summary(Card):
    def __init__(
        self, parent: tk.Misc, start: Command, show_changes: Command, cut: Command
    ) -> None:
        super().__init__(parent, pad=look.xl)
        self._is_refused = self._is_starting = False
        button = Button(self.body, "Start training", start, "primary", height=2 * look.px(22))
        self._start, self._status = at_bottom(button), at_bottom(hint(self.body), look.m, look.m)
        self._changes, self._show_changes = at_bottom(Slot(self.body)), show_changes
        body = fill(ScrollArea(self.body)).body
        stack(Text(body, "What to expect", "heading"))
        self._warnings = stack(Slot(body))
        self._long_clips, self._cut = stack(Slot(body)), cut
        self._figures = []
        for title, word in (("Steps", _steps), ("Memory", _memory), ("Time", _time)):
            stack(hint(body, title, "strong"), look.px(20))
            value = stack(Text(body, "", "figure"), look.px(2), look.px(2))
            self._figures.append((word, value, stack(hint(body))))
        self.show(None)

    def say(self, text: str | ImpastoError, is_bad: bool = False) -> None:
        self._status.set(in_words(text), look.colours.bad if is_bad else None)

    def list_changes(self, changes: list[str]) -> None:
        """Name the changes that only Advanced shows."""
        if not self._changes.renew(changes) or not changes:
            return
        card = stack(Card(self._changes, colour=look.colours.accent_soft, pad=look.m), look.s).body
        line = stack(Box(card))
        at_right(Button(line, "Show", self._show_changes, "quiet", height=2 * look.px(14)))
        title = f"{counted(len(changes), 'change')} in Advanced"
        stretch(Text(line, title, "strong", look.colours.accent_text, "wrap"))
        if len(changes) > _MOST_CHANGES + 1:
            changes = [*changes[:_MOST_CHANGES], f"and {len(changes) - _MOST_CHANGES} more"]
        for change in changes:
            stack(Text(card, change, "small", fit="shorten"), look.px(2))

    def show(self, expected: Estimate | None) -> None:
        warnings = list(_warnings(expected)) if expected else []
        if self._warnings.renew(warnings):
            for warning in warnings:
                stack(Notice(self._warnings, *warning), look.m)
        long_clips = expected.long_clips if expected else None
        if self._long_clips.renew(long_clips) and long_clips:
            notice = stack(Notice(self._long_clips, "note", "Long clips", long_clips), look.m)
            stack(Button(notice.body, "Cut them", self._cut, icon="cut"), look.s, wide=False)
        for word, value, basis in self._figures:
            figure, why = word(expected) if expected else _UNKNOWN
            value.set(figure)
            basis.set(why)
        self._is_refused = bool(expected and expected.memory.problem)
        self.show_starting(self._is_starting)
        if expected:
            self.say(_what_start_does(expected))

    def show_starting(self, is_starting: bool) -> None:
        self._is_starting = is_starting
        if is_starting:
            self._start.set("Starting…", enabled=False)
        elif self._is_refused:
            # A forecast never disables Start: memory may be freed, as when an earlier run ends.
            self._start.set("Try anyway", "plain", enabled=True)
        else:
            self._start.set("Start training", "primary", enabled=True)


def _warnings(expected: Estimate) -> Iterator[tuple[Tone, str, str]]:
    if problem := expected.memory.problem:
        yield "bad", "This run does not fit", in_words(problem)
    if expected.unreachable:
        yield "note", "No connection", expected.unreachable
    if expected.outlook and expected.outlook.shortfall and not problem:
        yield "note", "Too little time", expected.outlook.shortfall
    if expected.memory.notices and not problem:
        yield "note", "Before you start", "\n\n".join(expected.memory.notices)


def _what_start_does(expected: Estimate) -> str:
    if expected.memory.problem:
        return "It is checked again at the start, and refused if it still does not fit."
    if expected.unreachable:
        return "Start tries the network again."
    download = "" if expected.is_downloaded else " The model is downloaded first."
    if expected.device:
        return f"It trains on the {expected.device}.{download}"
    return f"This computer is not set up yet: Start leads you there.{download}"


def _steps(expected: Estimate) -> tuple[str, str]:
    settings = expected.settings
    media = pictures_and_clips(expected.pictures - expected.clips, expected.clips)
    if not settings.data.folders:
        media += " that the model draws first,"
    batch_size = settings.train.batch_size * settings.device.replicas
    basis = f"{media} at {settings.data.resolution} px, batch size {batch_size}."
    if expected.held_out:
        basis += f" Another {expected.held_out} held out, for validation."
    if expected.epochs:
        basis = f"{expected.epochs:g} epoch{'' if expected.epochs == 1 else 's'} of {basis}"
    return f"{settings.train.steps:,}" if settings.train.steps else "Not known yet", basis


def _memory(expected: Estimate) -> tuple[str, str]:
    memory, basis = expected.memory, "VRAM, as planned for your GPU."
    if memory.problem:
        return "Does not fit", ""
    if not memory.has_card:
        return f"About {memory.ram_gib:.1f} GiB", "Planned for the CPU, so this is RAM."
    if memory.plan.stream or memory.plan.offload:
        how = "Block swap" if memory.plan.stream else "Offloading"
        basis += f" {how} makes it fit, with {memory.ram_gib:.0f} GiB of RAM."
    if memory.plan.weights != "full":
        basis += f" The model is quantized to {memory.plan.weights}."
    return f"About {memory.vram_gib:.1f} GiB", basis


def _time(expected: Estimate) -> tuple[str, str]:
    if not (ahead := expected.outlook) or expected.memory.problem:
        return "Not known yet", ""
    return ahead.time, f"With loading and samples. {ahead.grounds}"
