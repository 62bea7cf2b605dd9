"""Questions. Each waits for its answer, while the window goes on drawing."""

import sys
import tkinter as tk
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tkinter import filedialog, ttk
from tkinter import font as tkfont
from typing import Any

from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Field
from impasto.gui.widgets.text import Box, Problem, Text, hint
from impasto_common.errors import ImpastoError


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
        for label in (Text(self.body, title, "heading"), hint(self.body, text, "body", "whole")):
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
        """The answer, or None for Cancel. If `act` raises, its error shows and the dialog stays."""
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
        self.geometry(f"+{x}+{y}")
        self.deiconify()
        self.wait_visibility()
        self.grab_set()
        (focus or self).focus_force()
        self.wait_window()
        self._over.focus_force()
        return self._answer

    def cancel(self) -> None:
        self.destroy()

    def _choose(self, answer: str, act: Callable[[str], Any]) -> None:
        try:
            act(answer)
        except ImpastoError as error:
            self._problem.set(error)
            return
        self._answer = answer
        self.destroy()


def confirm(parent: tk.Misc, title: str, text: str, verb: str) -> bool:
    return Dialog(parent, title, text).wait([verb]) is not None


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
    return _ask(filedialog.askdirectory, parent, title, start, mustexist=True)


def ask_file(parent: tk.Misc, title: str, suffix: str, start: Path | None = None) -> Path | None:
    return _ask(filedialog.askopenfilename, parent, title, start, filetypes=[(suffix, suffix)])


def ask_new_file(parent: tk.Misc, title: str, name: str, start: Path | None = None) -> Path | None:
    """It asks before it returns a file that exists."""
    options = {"initialfile": name, "defaultextension": Path(name).suffix}
    return _ask(filedialog.asksaveasfilename, parent, title, start, **options)


def _ask(
    dialog: Callable[..., Any], parent: tk.Misc, title: str, start: Path | None, **options: Any
) -> Path | None:
    root = parent.winfo_toplevel()
    if sys.platform == "linux":
        _dress_tk_dialogs(root)
    start = start if start and start.is_dir() else Path.home()
    chosen = dialog(parent=root, title=title, initialdir=start, **options)
    root.focus_force()
    return Path(chosen) if chosen else None


def _dress_tk_dialogs(root: tk.Misc) -> None:
    """On Linux the file dialogs are Tk's own, which start out tiny and list hidden files."""
    family, size = look.named_font("body")
    for name in ("TkDefaultFont", "TkTextFont", "TkMenuFont", "TkCaptionFont", "TkIconFont"):
        tkfont.nametofont(name).configure(family=family, size=size, weight="normal")
    ttk.Style(root).theme_use("clam")
    root.tk.eval(
        "auto_load ::tk::dialog::file::;"
        "set ::tk::dialog::file::showHiddenBtn 1; set ::tk::dialog::file::showHiddenVar 0"
    )
    for kind in ("TkChooseDir", "TkFDialog"):
        size_it = f"wm minsize [winfo toplevel %W] {look.px(640)} {look.px(400)}"
        root.tk.call("bind", kind, "<Map>", size_it)
