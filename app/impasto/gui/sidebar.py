"""The sidebar: the project's menu, the pages, the progress of the current task, and Help."""

import tkinter as tk
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from impasto.gui.jobs import jobs
from impasto.gui.manual import open_manual
from impasto.gui.shell import Task
from impasto.gui.style import look
from impasto.gui.widgets.controls import Bar, Button, MenuButton
from impasto.gui.widgets.layout import Box, Slot, at_left, show_if, stack
from impasto.gui.widgets.menus import Command, MenuItems
from impasto.gui.widgets.text import Text, hint
from impasto.gui.widgets.tooltips import Tooltip
from impasto.runs.folder import RunFolder
from impasto.runs.summary import RunSummary


class Sidebar(Slot):
    def __init__(
        self,
        parent: tk.Misc,
        icons: Mapping[str, str],
        show: Callable[[str], None],
        project: str,
        project_menu: Callable[[], MenuItems],
    ) -> None:
        super().__init__(parent, look.colours.sidebar)
        self.pack_propagate(False)
        self._icons, self._show = icons, show
        self._project, self._project_menu = project, project_menu
        self._marked = self._page_of_task = ""

    def fit(self, is_narrow: bool) -> None:
        """Show icons alone in a narrow window, and else their names too."""
        if not self.renew(is_narrow):
            return
        self.configure(width=look.px(64 if is_narrow else 176))
        brand = Box(self)
        brand.pack(fill="x", padx=look.l, pady=(look.px(20), look.l))
        at_left(tk.Label(brand, image=look.logo(32), bg=look.colours.sidebar, bd=0))
        title = at_left(Text(brand, "Impasto", "figure"), look.px(10))
        name = look.shortened(self._project, "strong", look.px(104))
        label, icon = ("", "folder") if is_narrow else (name, "down")
        menu = MenuButton(self, label, self._project_menu, "quiet", icon)
        menu.pack(fill="x", padx=look.m, pady=(0, look.l))
        if is_narrow or name != self._project:
            Tooltip(menu, self._project)
        self._buttons = {
            page: self._add_button(page, icon, partial(self._show, page), is_narrow)
            for page, icon in self._icons.items()
        }
        help_ = self._add_button("help", "help", self._open_help, is_narrow)
        help_.pack_configure(side="bottom", pady=(0, look.m))
        self._task = Box(self)
        self._task.pack(side="bottom", fill="x", padx=look.l, pady=look.m)
        self._title = stack(Text(self._task, "", "strong", fit="shorten"), look.px(6))
        self._bar = stack(Bar(self._task), look.px(6))
        self._detail = stack(hint(self._task, fit="shorten"), look.px(6))
        for text in (title, self._title, self._detail):
            show_if(text, not is_narrow)
        _on_click(self._task, lambda: self._show(self._page_of_task))
        self.mark(self._marked)
        self.show_task(None)

    def mark(self, name: str) -> None:
        self._marked = name
        for each, button in self._buttons.items():
            button.set(kind="chosen" if each == name else "quiet")

    def show_task(self, task: Task | None) -> None:
        show_if(self._task, task)
        if task:
            self._page_of_task = task.page
            self._title.set(task.title)
            self._bar.show(task.done, task.total)
            self._detail.set(task.detail)

    def _open_help(self) -> None:
        jobs.run(self, lambda _: open_manual())

    def _add_button(self, name: str, icon: str, command: Command, is_narrow: bool) -> Button:
        title, anchor = ("", "center") if is_narrow else (name.capitalize(), "w")
        shape = {"icon_side": 20, "compound": "left", "anchor": anchor, "height": 2 * look.px(20)}
        button = Button(
            self, title, command, "quiet", icon, "" if title else name.capitalize(), **shape
        )
        button.pack(fill="x", padx=look.m, pady=(0, look.xs))
        return button


def training_task(runs: Iterable[RunSummary], title_of: Callable[[RunFolder], str]) -> Task | None:
    """Describe the first run that trains or waits, if there is one."""
    if not (active := [run for run in runs if run.is_active]):
        return None
    first, waiting = active[0], sum(run.state.status == "queued" for run in active)
    step, total = first.state.step, first.total
    steps = f"{step:,} of {total:,}" if total else f"{step:,}"
    detail = f"{steps} · {waiting} waiting" if waiting else f"Step {steps}"
    return Task(title_of(first.run), detail, step, total, "runs")


def _on_click(widget: tk.Misc, command: Callable[[], None]) -> None:
    """Make a widget and all its descendants act as one button."""
    tk.Misc.bind(widget, "<ButtonRelease-1>", lambda _: command(), "+")
    widget.tk.call(widget, "configure", "-cursor", "hand2")
    for child in tk.Misc.winfo_children(widget):
        _on_click(child, command)
