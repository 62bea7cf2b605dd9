"""A control with its explanation, which stands beside it where there is room."""

import tkinter as tk

from impasto.gui.style import look
from impasto.gui.widgets.layout import Box, W, in_grid
from impasto.gui.widgets.text import hint

_NARROWEST = 260


class Explained(Box):
    def __init__(self, parent: tk.Misc) -> None:
        super().__init__(parent)
        self.columnconfigure(1, weight=1)
        self.about = in_grid(hint(self), 0, 1, padx=(look.m, 0))
        self._is_beside = True

    def hold(self, control: W) -> W:
        self._control = in_grid(control, 0, 0, "nw")
        for widget in (self, control):
            tk.Misc.bind(widget, "<Configure>", lambda _: self._arrange(), "+")
        return control

    def _arrange(self) -> None:
        is_beside = self.winfo_width() - self._control.winfo_reqwidth() >= look.px(_NARROWEST)
        if is_beside == self._is_beside:
            return
        self._is_beside = is_beside
        if is_beside:
            in_grid(self.about, 0, 1, columnspan=1, padx=(look.m, 0), pady=0)
        else:
            in_grid(self.about, 1, 0, columnspan=2, padx=0, pady=(look.xs, 0))
