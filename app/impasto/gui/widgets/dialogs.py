"""Questions. Each waits for its answer, while the window goes on drawing."""

import os
import sys
import tkinter as tk
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tkinter import filedialog
from typing import Any

from impasto.gui.state import browsing
from impasto.gui.state.browsing import Wanted
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Field, Lines
from impasto.gui.widgets.files import FileBrowser
from impasto.gui.widgets.text import Box, Problem, Text, hint
from impasto_system.errors import ImpastoError


class Dialog(tk.Toplevel):
    """Fill `body`, then `wait`."""

    def __init__(self, parent: tk.Misc, title: str, text: str = "") -> None:
        self._over = parent.winfo_toplevel()
        super().__init__(self._over, bg=look.colours.card, highlightthickness=look.px(1))
        self.configure(highlightbackground=look.colours.muted, highlightcolor=look.colours.muted)
        self.withdraw()
        self.title("Impasto")
        self.transient(self._over)
        self.resizable(False, False)
        self.columnconfigure(0, minsize=look.px(480), weight=1)
        self.body = Box(self)
        self.body.grid(sticky="ew", padx=look.xl, pady=look.xl)
        labels = [Text(self.body, title, "heading")]
        for label in [*labels, hint(self.body, text, "body", "whole")] if text else labels:
            label.configure(wraplength=look.px(432))
            label.pack(fill="x", pady=(0, look.s))
        self._problem = Problem(self.body)
        self._answer: str | None = None

    def wait(
        self,
        answers: Sequence[str],
        act: Callable[[str], Any] = lambda _: None,
        focus: Any = None,
        dismiss: str = "Cancel",
    ) -> str | None:
        """The answer, or None for Cancel.

        The dialog stays if `act` returns False, or raises an error, which it then shows.
        """
        self._problem.pack(fill="x")
        row = Box(self.body)
        row.pack(fill="x", pady=(look.l, 0))
        for answer in answers:
            choose = partial(self._choose, answer, act)
            button = Button(row, answer, choose, "primary" if answer == answers[0] else "plain")
            button.pack(side="right", padx=(look.s, 0))
        Button(row, dismiss, self.cancel, "quiet").pack(side="right")
        self.bind("<Escape>", lambda _: self.cancel())
        self.protocol("WM_DELETE_WINDOW", self.cancel)

        def enter(event: "tk.Event[Any]") -> None:
            if answers and isinstance(event.widget, tk.Entry):
                self._choose(answers[0], act)

        self.bind("<Return>", enter)
        self.update_idletasks()
        x = self._over.winfo_rootx() + (self._over.winfo_width() - self.winfo_reqwidth()) // 2
        y = self._over.winfo_rooty() + (self._over.winfo_height() - self.winfo_reqheight()) // 3
        self.geometry(f"+{x}+{max(y, min(0, self._over.winfo_rooty()))}")
        self.deiconify()
        self.wait_visibility()
        self.grab_set()
        (focus or self).focus_force()
        self.wait_window()
        _return_to(self._over)
        return self._answer

    def cancel(self) -> None:
        self.destroy()

    def _choose(self, answer: str, act: Callable[[str], Any]) -> None:
        try:
            if act(answer) is False:
                return
        except ImpastoError as error:
            self._problem.set(error)
            return
        self._answer = answer
        self.destroy()


class _FileDialog(Dialog):
    def __init__(self, parent: tk.Misc, title: str, wanted: Wanted, start: Path) -> None:
        super().__init__(parent, title)
        self._wanted, self._path = wanted, start
        self._verb = "Choose" if wanted.is_folder else "Save" if wanted.new_name else "Open"
        accept = partial(self._choose, self._verb, self._take)
        self._browser = FileBrowser(self.body, wanted, start, accept)
        self._browser.pack(fill="x")

    def ask(self) -> Path | None:
        return self._path if self.wait([self._verb], self._take, self._browser.field) else None

    def _take(self, _: str) -> bool:
        path = self._browser.path
        if not self._wanted.is_folder and browsing.is_folder(path):
            self._browser.go_to(path)
            return False
        self._path = path = self._wanted.checked(path)
        if self._wanted.new_name and os.path.lexists(path):
            return confirm(self, f"Replace {path.name}?", f"{path} exists already.", "Replace")
        return True


def confirm(parent: tk.Misc, title: str, text: str, verb: str) -> bool:
    return Dialog(parent, title, text).wait([verb]) is not None


def show_lines(parent: tk.Misc, title: str, text: str, lines: str) -> None:
    dialog = Dialog(parent, title, text)
    box = Lines(dialog.body, 12, role="small")
    box.pack(fill="x")
    box.show(lines)
    box.text.yview_moveto(0)
    dialog.wait([], dismiss="Close")


def ask_text(
    parent: tk.Misc, title: str, text: str, verb: str, act: Callable[[str], Any], value: str = ""
) -> None:
    dialog = Dialog(parent, title, text)
    field = Field(dialog.body)
    field.pack(fill="x", pady=(look.s, 0))
    field.show(value)
    field.select_range(0, "end")
    dialog.wait([verb], lambda _: act(field.get().strip()), field)


def ask_folder(parent: tk.Misc, title: str, start: Path | None = None) -> Path | None:
    return _ask(parent, title, Wanted(), start)


def ask_file(parent: tk.Misc, title: str, suffix: str, start: Path | None = None) -> Path | None:
    """`suffix` may be several, with spaces between."""
    return _ask(parent, title, Wanted(suffixes=tuple(suffix.split())), start)


def ask_new_file(parent: tk.Misc, title: str, name: str, start: Path | None = None) -> Path | None:
    """It asks before it returns a file that exists."""
    return _ask(parent, title, Wanted(new_name=name), start)


def _ask(parent: tk.Misc, title: str, wanted: Wanted, start: Path | None) -> Path | None:
    start = start.absolute() if start and browsing.is_folder(start) else Path.home()
    if sys.platform in ("win32", "darwin"):
        return _ask_the_system(parent.winfo_toplevel(), title, wanted, start)
    return _FileDialog(parent, title, wanted, start).ask()


def _ask_the_system(root: tk.Misc, title: str, wanted: Wanted, start: Path) -> Path | None:
    common: dict[str, Any] = {"parent": root, "title": title, "initialdir": start}
    if name := wanted.new_name:
        suffix = Path(name).suffix
        chosen = filedialog.asksaveasfilename(initialfile=name, defaultextension=suffix, **common)
    elif suffixes := " ".join(wanted.suffixes):
        chosen = filedialog.askopenfilename(filetypes=[(suffixes, suffixes)], **common)
    else:
        chosen = filedialog.askdirectory(mustexist=True, **common)
    _return_to(root)
    return Path(chosen) if chosen else None


def _return_to(window: tk.Misc) -> None:
    # A dialog can be closed by its title bar while it waits for another.
    if window.winfo_exists():
        if isinstance(window, Dialog):
            window.grab_set()
        window.focus_force()
