"""The way between the pages, with what is going on at its foot."""

import tkinter as tk
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from impasto.gui.style import look
from impasto.gui.widgets.controls import Bar, Button
from impasto.gui.widgets.text import Box, Text, hint, on_click
from impasto.runs.summary import RunSummary

PAGES = ("data", "train", "runs", "system")


class Work(NamedTuple):
    title: str
    detail: str
    done: int
    total: int | None
    page: str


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
        self._page_of_work = "runs"
        on_click(self._activity, lambda: show(self._page_of_work))

    def mark(self, name: str) -> None:
        for each, button in self._buttons.items():
            button.set(kind="chosen" if each == name else "quiet")

    def show_activity(self, glances: list[RunSummary], other: Work | None = None) -> None:
        if (work := other or _training(glances)) is None:
            self._activity.pack_forget()
            return
        self._page_of_work = work.page
        self._name.set(work.title)
        self._bar.show(work.done, work.total)
        self._detail.set(work.detail)
        self._activity.pack(side="bottom", fill="x", padx=look.l, pady=look.xl)


def _training(glances: list[RunSummary]) -> Work | None:
    if not (active := [seen for seen in glances if seen.is_active]):
        return None
    first, waiting = active[0], sum(seen.status == "queued" for seen in active)
    steps = f"{first.step:,} of {first.total:,}" if first.total else f"{first.step:,}"
    detail = f"{steps} · {waiting} waiting" if waiting else f"Step {steps}"
    return Work(first.run.path.name, detail, first.step, first.total, "runs")
