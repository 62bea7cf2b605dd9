"""The way between the pages, with what is training now at its foot."""

import tkinter as tk
from collections.abc import Callable
from functools import partial

from impasto.gui.style import look
from impasto.gui.widgets.controls import Bar, Button
from impasto.gui.widgets.text import Box, Text, hint, on_click
from impasto.runs.overview import Glance

PAGES = ("data", "train", "runs", "system")


class Sidebar(Box):
    def __init__(self, parent: tk.Misc, show: Callable[[str], None], is_narrow: bool) -> None:
        super().__init__(parent, look.colours.sidebar, width=look.px(64 if is_narrow else 176))
        self.is_narrow = is_narrow
        self.pack_propagate(False)
        brand = Box(self)
        brand.pack(fill="x", padx=look.l, pady=(look.px(20), look.xl))
        tk.Label(brand, image=look.logo(32), bg=look.colours.sidebar, bd=0).pack(side="left")
        if not is_narrow:
            Text(brand, "Impasto", "figure").pack(side="left", padx=(look.px(10), 0))
        self._buttons = {}
        for name in PAGES:
            self._buttons[name] = button = Button(
                self,
                "" if is_narrow else name.capitalize(),
                partial(show, name),
                "quiet",
                name,
                icon_side=20,
                compound="left",
                anchor="center" if is_narrow else "w",
                height=2 * look.px(20),
            )
            button.pack(fill="x", padx=look.m, pady=(0, look.xs))
        self._activity = Box(self)
        self._name = Text(self._activity, "", "strong", fit="shorten")
        self._detail = hint(self._activity, fit="shorten")
        self._bar = Bar(self._activity)
        parts: list[tk.Widget] = [self._name, self._bar, self._detail]
        for part in [self._bar] if is_narrow else parts:
            part.pack(fill="x", pady=(look.px(6), 0))
        on_click(self._activity, partial(show, "runs"))

    def mark(self, name: str) -> None:
        for each, button in self._buttons.items():
            button.set(kind="chosen" if each == name else "quiet")

    def show_activity(self, glances: list[Glance]) -> None:
        active = [seen for seen in glances if seen.is_active]
        if not active:
            self._activity.pack_forget()
            return
        first, waiting = active[0], sum(seen.status == "queued" for seen in active)
        self._name.set(first.run.path.name)
        self._bar.show(first.step, first.total)
        steps = f"{first.step:,} of {first.total or 0:,}"
        self._detail.set(f"{steps} · {waiting} waiting" if waiting else f"Step {steps}")
        self._activity.pack(side="bottom", fill="x", padx=look.l, pady=look.xl)
