"""A run's charts, side by side: likeness, validation loss and training loss."""

import tkinter as tk
from collections.abc import Sequence

from impasto.gui import words
from impasto.gui.state.curves import smoothed
from impasto.gui.state.run_view import RunView
from impasto.gui.style import look
from impasto.gui.widgets.chart import Chart, Line
from impasto.gui.widgets.layout import Box, at_bottom, at_left, fill, show_if, stack, stretch
from impasto.gui.widgets.text import Card, Text, hint
from impasto.runs.events import Judgement

_SOON = "Appears with the first steps."


class ChartCard(Card):
    def __init__(self, parent: tk.Misc, title: str, while_empty: str, *scale: float) -> None:
        super().__init__(parent, pad=look.m)
        heading = stack(Box(self.body), below=look.xs)
        self.title = at_left(Text(heading, title, "strong"))
        self.about = stretch(hint(heading, fit="shorten"), look.s)
        self.about.configure(anchor="e")
        self._footnote = at_bottom(hint(self.body))
        self._chart = fill(Chart(self.body, while_empty, scale))

    def show(self, lines: Sequence[Line], last_step: int | None, footnote: str = "") -> None:
        self._chart.show(lines, last_step)
        self._footnote.set(footnote.replace(" %", "\N{NO-BREAK SPACE}%"))
        show_if(self._footnote, footnote)


class Charts(Box):
    def __init__(self, parent: tk.Misc) -> None:
        super().__init__(parent)
        self._likeness = ChartCard(self, "Likeness", "Appears with the first samples.", 0, 1)
        self._validation = ChartCard(self, "Validation loss", _SOON)
        self._training = ChartCard(self, "Training loss", _SOON)
        self._training.about.set("noisy")
        self._likeness.grid(row=0, column=0, sticky="nsew", padx=(0, look.m))
        self._validation.grid(row=0, column=1, sticky="nsew", padx=(0, look.m))
        self._training.grid(row=0, column=2, sticky="nsew")
        self.rowconfigure(0, weight=1)
        self.share_width(3, 2, 2)

    def show(
        self, view: RunView, others: Sequence[RunView | None], total: int | None, is_judged: bool
    ) -> None:
        """Draw a run's curves over those of `others`, each in its colour."""
        state, accent = view.state, look.colours.accent
        under = [(v, ink) for v, ink in zip(others, look.colours.others, strict=False) if v]
        runs = [*under, (view, accent)]
        raw = [] if under else [Line(view.losses, accent, is_faint=True)]
        self._training.show([*raw, *(Line(smoothed(v.losses), ink) for v, ink in runs)], total)

        lines = [
            Line(v.validations, ink, has_dots=True, breaks=tuple(v.state.breaks)) for v, ink in runs
        ]
        step, changes = max(state.breaks.items(), default=(0, ()))
        note = f"No comparing across the dashes. Changed at step {step:,}: {'; '.join(changes)}."
        by_noise = state.change_by_noise and f"{state.change_by_noise.capitalize()}."
        self._validation.show(lines, total, note if changes else by_noise)
        self._validation.title.set(
            "Validation loss" if state.held_out else "Loss on training pictures"
        )

        lines = [Line(v.likeness, ink, has_dots=True) for v, ink in under]
        lines.append(Line(view.likeness, accent, has_dots=True, best_step=state.best_step))
        judgement = state.last_judgement
        self._likeness.show(lines, total, _other_measures(judgement) if judgement else "")
        best = f"best at step {view.best_step:,}" if view.best_step else ""
        self._likeness.about.set(best, look.colours.good)
        show_if(self._likeness, is_shown := is_judged or view.likeness)
        self.share_width(3 if is_shown else 0, 2, 2)


def _other_measures(judged: Judgement) -> str:
    shares = {"following": judged.following, "copying": judged.copying, "leak": judged.leak}
    known = (f"{name} {words.percent(each)}" for name, each in shares.items() if each is not None)
    return f"At step {judged.step:,}: {', '.join(known)}."
