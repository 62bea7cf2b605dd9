"""The two switches that decide how a run ends, and what it leaves alone."""

import tkinter as tk
from collections.abc import Callable
from functools import partial

from impasto.gui.state.form import SettingsForm
from impasto.gui.style import look
from impasto.gui.widgets.controls import checkbox
from impasto.gui.widgets.text import Box, hint

# By setting: its value when on, the label, and what it costs.
_SWITCHES = {
    "train.until": (
        "good",
        "Train until it is good",
        "Ends when the samples stop improving, after at most four times the usual steps.",
    ),
    "prior.target": (
        "model",
        "Keep others unchanged",
        "Only the trigger word calls up your subject. It takes twice the steps.",
    ),
}


class Switches(Box):
    def __init__(self, parent: tk.Misc, set_value: Callable[[str, str], None]) -> None:
        super().__init__(parent)
        self._set_value, self._boxes = set_value, {}
        for column, (key, (_, label, about)) in enumerate(_SWITCHES.items()):
            self.columnconfigure(column, weight=1, uniform="half")
            self._boxes[key] = checkbox(self, label, partial(self._toggle, key))
            self._boxes[key].grid(row=0, column=column, sticky="w", pady=(look.s, look.px(6)))
            hint(self, about).grid(row=1, column=column, sticky="new", padx=(0, look.m))

    def show(self, draft: SettingsForm) -> None:
        for key, box in self._boxes.items():
            (box.select if draft.get(key) == _SWITCHES[key][0] else box.deselect)()

    def _toggle(self, key: str) -> None:
        self._set_value(key, _SWITCHES[key][0] if self._boxes[key].get() else "")
