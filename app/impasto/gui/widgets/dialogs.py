"""Modal dialogs. Each blocks until it is answered, while the window keeps redrawing."""

import os
import sys
import tkinter as tk
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from tkinter import filedialog
from typing import Any, ClassVar, Literal, TypeVar

from impasto.gui import words
from impasto.gui.state import browsing
from impasto.gui.state.browsing import Wanted
from impasto.gui.state.window_state import window_state
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Field, Kind, Lines
from impasto.gui.widgets.files import FileBrowser
from impasto.gui.widgets.layout import Box, W, at_right, in_grid, on_key, stack
from impasto.gui.widgets.scrolling import ScrollArea
from impasto.gui.widgets.text import Problem, Text, hint
from impasto_system.errors import ImpastoError
from impasto_system.text import valid_unicode

T = TypeVar("T")


class Dialog(tk.Toplevel):
    """A modal window. Fill `body`, then `wait` or `choose`."""

    # Those that are waiting for an answer, the innermost last.
    waiting: ClassVar[list["Dialog"]] = []

    def __init__(self, parent: tk.Misc, title: str, text: str = "") -> None:
        self._over = parent.winfo_toplevel()
        super().__init__(self._over, bg=look.colours.card, highlightthickness=look.px(1))
        self.configure(highlightbackground=look.colours.muted, highlightcolor=look.colours.muted)
        self.withdraw()
        self.title(valid_unicode(title))
        self.transient(self._over)
        self.resizable(False, False)
        self.columnconfigure(0, minsize=look.px(480), weight=1)
        self.body = in_grid(Box(self), 0, padx=look.xl, pady=look.xl)
        labels = [Text(self.body, title, "heading")]
        if text:
            labels.append(hint(self.body, text, "body", "whole"))
        for label in labels:
            stack(label, below=look.s).configure(wraplength=look.px(432))
        self._problem = Problem(self.body)
        self._result: Any = None

    def scrolling_body(self, width: int) -> Box:
        height = min(look.px(430), self._over.winfo_height() * 3 // 5)
        return stack(ScrollArea(self.body, width=look.px(width), height=height)).body

    def wait(
        self,
        answers: Mapping[str, Callable[[], T | Literal[False]]],
        focus: tk.Misc | None = None,
        dismiss: str = "Cancel",
    ) -> T | None:
        """Show a button for each answer, and return its function's result, or None on Cancel.

        The dialog stays if the function returns False, or raises an error, which it then shows.
        """
        stack(self._problem)
        row = stack(Box(self.body), look.l)
        kind: Kind = "primary"
        for title, answer in answers.items():
            at_right(Button(row, title, partial(self.answer, answer), kind), look.s)
            kind = "plain"
        at_right(Button(row, dismiss, self.cancel, "quiet"))
        on_key(self, "<Escape>", self.cancel)
        on_key(self, "<Control-q>", self._close_program)
        self.protocol("WM_DELETE_WINDOW", self.cancel)

        def enter(event: tk.Event) -> None:
            if answers and isinstance(event.widget, tk.Entry):
                self.answer(next(iter(answers.values())))

        self.bind("<Return>", enter)
        self.update_idletasks()
        x = self._over.winfo_rootx() + (self._over.winfo_width() - self.winfo_reqwidth()) // 2
        y = self._over.winfo_rooty() + (self._over.winfo_height() - self.winfo_reqheight()) // 3
        self.geometry(f"+{x}+{max(y, min(0, self._over.winfo_rooty()))}")
        self.deiconify()
        self.wait_visibility()
        self.grab_set()
        (focus or self).focus_force()
        self.waiting.append(self)
        try:
            self.wait_window()
        finally:
            self.waiting.remove(self)
        _return_to(self._over)
        result: T | None = self._result
        return result

    def choose(self, *titles: str) -> str | None:
        """Return the title of the button that is pressed, or None for Cancel."""
        return self.wait({title: partial(str, title) for title in titles})

    def answer(self, function: Callable[[], object]) -> None:
        try:
            result = function()
        except ImpastoError as error:
            self._problem.set(error)
            return
        if result is not False:
            self._result = result
            self.destroy()

    def cancel(self) -> None:
        self.destroy()

    def _close_program(self) -> None:
        self.tk.call("after", 0, self.tk.call("wm", "protocol", ".", "WM_DELETE_WINDOW"))


class Rows(Box):
    """Labelled controls of a dialog, one below the other."""

    def __init__(self, parent: tk.Misc) -> None:
        super().__init__(parent)
        self.columnconfigure(0, minsize=look.px(132))
        self.columnconfigure(1, weight=1, minsize=look.px(380))

    @property
    def _next_row(self) -> int:
        _, rows = self.grid_size()
        return rows

    def add(self, label: str, control: W, wide: bool = True) -> W:
        row = self._next_row
        in_grid(Text(self, label), row, 0, "w")
        return in_grid(control, row, 1, "ew" if wide else "w", pady=look.xs)

    def field(self, label: str, text: str = "", placeholder: str = "") -> Field:
        field = self.add(label, Field(self, placeholder))
        field.show(text)
        return field

    def explain(self, text: str) -> None:
        label = in_grid(hint(self, text, fit="whole"), self._next_row, 1, "w", pady=(0, look.s))
        label.configure(wraplength=look.px(380))

    def section(self) -> "Rows":
        return in_grid(Rows(self), self._next_row, columnspan=2)


def confirm(parent: tk.Misc, title: str, text: str | ImpastoError, verb: str) -> bool:
    return Dialog(parent, title, words.message(text)).choose(verb) is not None


def show_lines(parent: tk.Misc, title: str, text: str, lines: str) -> None:
    dialog = Dialog(parent, title, text)
    box = stack(Lines(dialog.body, 12, role="small"))
    box.show(lines)
    box.text.yview_moveto(0)
    dialog.wait({}, dismiss="Close")


def ask_text(
    parent: tk.Misc, title: str, text: str, verb: str, take: Callable[[str], T], value: str = ""
) -> T | None:
    """Ask for a line of text, and return `take(text)`. If `take` raises, the dialog stays open."""
    dialog = Dialog(parent, title, text)
    field = stack(Field(dialog.body), look.s)
    field.show(value)
    field.select_range(0, "end")
    return dialog.wait({verb: lambda: take(field.get().strip())}, field)


def ask_folder(parent: tk.Misc, title: str, start: Path | None = None) -> Path | None:
    return _ask_path(parent, title, Wanted(), start)


def ask_file(parent: tk.Misc, title: str, *suffixes: str) -> Path | None:
    return _ask_path(parent, title, Wanted(suffixes=suffixes), None)


def ask_new_file(parent: tk.Misc, title: str, name: str, start: Path | None = None) -> Path | None:
    """Ask where to write a file. One that exists is returned only with the user's consent."""
    return _ask_path(parent, title, Wanted(new_name=name), start)


def _ask_path(parent: tk.Misc, title: str, wanted: Wanted, start: Path | None) -> Path | None:
    """Ask for a path, beginning at `start`, or else where this dialog or another last ended."""
    known = [start.absolute()] if start else []
    start = next(filter(browsing.is_folder, known + window_state().recent_places(title)), None)
    ask = _ask_the_system if sys.platform in ("win32", "darwin") else _ask_ourselves
    if path := ask(parent.winfo_toplevel(), title, wanted, start or Path.home()):
        window_state().note_place(title, path.parent)
    return path


def _ask_ourselves(parent: tk.Misc, title: str, wanted: Wanted, start: Path) -> Path | None:
    def take() -> Path | Literal[False]:
        if not wanted.is_folder and browsing.is_folder(browser.path):
            browser.go_to(browser.path)
            return False
        path = wanted.checked(browser.path)
        if wanted.new_name and os.path.lexists(path):
            question = f"Replace {path.name}?", f"{path} exists already.", "Replace"
            return path if confirm(dialog, *question) else False
        return path

    dialog = Dialog(parent, title)
    browser = stack(FileBrowser(dialog.body, wanted, start, partial(dialog.answer, take)))
    verb = "Choose" if wanted.is_folder else "Save" if wanted.new_name else "Open"
    return dialog.wait({verb: take}, browser.field)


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
