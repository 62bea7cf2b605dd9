"""A run's charts, side by side: likeness, which matters most, and the two losses."""

import tkinter as tk
from collections.abc import Sequence
from dataclasses import replace

from impasto.gui.state.curves import smoothed
from impasto.gui.state.run_view import RunView
from impasto.gui.style import look
from impasto.gui.widgets.chart import Chart, Line
from impasto.gui.widgets.text import Box, Card, Text, hint


class _ChartCard(Card):
    def __init__(
        self, parent: tk.Misc, title: str, about: str, while_empty: str, *scale: float
    ) -> None:
        super().__init__(parent, pad=look.m)
        heading = Box(self.body)
        heading.pack(fill="x", pady=(0, look.xs))
        self.title = Text(heading, title, "strong")
        self.title.pack(side="left")
        self.about = hint(heading, about, fit="whole")
        self.about.pack(side="right")
        self.chart = Chart(self.body, while_empty, scale)
        self.chart.pack(fill="both", expand=True)
        self._footnote = hint(self.body)

    def show_footnote(self, text: str) -> None:
        self._footnote.set(text)
        if text:
            self._footnote.pack(side="bottom", fill="x", before=self.chart)
        else:
            self._footnote.pack_forget()


class Charts(Box):
    def __init__(self, parent: tk.Misc) -> None:
        super().__init__(parent)
        self._likeness = _ChartCard(self, "Likeness", "", "Appears with the first samples.", 0, 1)
        soon = "Appears with the first steps."
        self._validation = _ChartCard(self, "Validation loss", "", soon)
        self._training = _ChartCard(self, "Training loss", "always noisy", soon)
        self.rowconfigure(0, weight=1)
        for column, card in enumerate((self._likeness, self._validation, self._training)):
            card.grid(row=0, column=column, sticky="nsew", padx=(0, look.m * (column < 2)))
            self.columnconfigure(column, weight=2, uniform="part")
        self.reset()

    def reset(self) -> None:
        for card in (self._likeness, self._validation, self._training):
            card.chart.show([], None)
            card.show_footnote("")

    def show(
        self, view: RunView, others: Sequence[RunView | None], total: int | None, is_judged: bool
    ) -> None:
        """`others` are laid under the run's own curves, each in its colour."""
        accent = look.colours.accent
        pairs = [(v, ink) for v, ink in zip(others, look.colours.others, strict=False) if v]
        training = [Line(smoothed(other.losses), colour) for other, colour in pairs]
        raw = [] if pairs else [Line(view.losses, accent, is_faint=True)]
        self._training.chart.show([*raw, *training, Line(smoothed(view.losses), accent)], total)
        self._show_validation(view, [*pairs, (view, accent)], total)
        *under, own = (Line(v.likeness, ink, has_dots=True) for v, ink in [*pairs, (view, accent)])
        self._likeness.chart.show([*under, replace(own, best_step=view.best_step)], total)
        best = f"best at step {view.best_step:,}" if view.verdict and view.best_step else ""
        self._likeness.about.set(best, look.colours.good)
        self._likeness.show_footnote(_other_measures(view))
        is_shown = is_judged or bool(view.likeness)
        (self._likeness.grid if is_shown else self._likeness.grid_remove)()
        self.columnconfigure(0, weight=3 * is_shown, uniform="part" if is_shown else "")

    def _show_validation(
        self, view: RunView, pairs: Sequence[tuple[RunView, str]], total: int | None
    ) -> None:
        card = self._validation
        lines = [
            Line(v.validations, ink, has_dots=True, breaks=tuple(v.breaks)) for v, ink in pairs
        ]
        card.chart.show(lines, total)
        card.title.set("Validation loss" if view.held_out else "Loss on your pictures")
        step, changes = max(view.breaks.items(), default=(0, ()))
        note = f"No comparing across the dashes. Changed at step {step:,}: {'; '.join(changes)}."
        by_noise = view.change_by_noise and f"{view.change_by_noise.capitalize()}."
        card.show_footnote(note if changes else by_noise)


def _other_measures(view: RunView) -> str:
    if not (judged := view.last_judgement):
        return ""
    shares = {"following": judged.following, "copying": judged.copying, "leak": judged.leak}
    known = (f"{name} {100 * share:.0f} %" for name, share in shares.items() if share is not None)
    return f"At step {judged.step:,}: {', '.join(known)}."
