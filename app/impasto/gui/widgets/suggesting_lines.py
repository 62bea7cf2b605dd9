"""A box of several lines with a placeholder, which Tk's text widget lacks."""

import tkinter as tk
from collections.abc import Callable, Sequence

from impasto.gui.style import look
from impasto.gui.widgets.controls import Lines
from impasto.gui.widgets.layout import Box, pass_focus
from impasto.gui.widgets.text import hint


class SuggestingLines(Lines):
    def __init__(self, parent: tk.Misc, height: int, changed: Callable[[str], None]) -> None:
        super().__init__(parent, height, changed)
        self._placeholder = Box(self.text, cursor="xterm")
        self._labels = [hint(self._placeholder, "", "body", "shorten") for _ in range(height)]
        for label in self._labels:
            label.pack(fill="x", pady=(0, look.px(2)))
        for cover in (self._placeholder, *self._labels):
            pass_focus(cover, self.text)
            cover.bind("<<ContextMenu>>", self._pass_menu_on)

    def _pass_menu_on(self, event: tk.Event) -> None:
        self.text.event_generate("<<ContextMenu>>", rootx=event.x_root, rooty=event.y_root)

    def suggest(self, lines: Sequence[str]) -> None:
        """Show these lines if the box is empty. Call it again whenever the text changes."""
        for place, label in enumerate(self._labels):
            label.set(lines[place] if place < len(lines) else "")
        if self.get():
            self._placeholder.place_forget()
        else:
            # It leaves the cursor in sight.
            self._placeholder.place(x=look.xs, relwidth=1, width=-look.xs)
