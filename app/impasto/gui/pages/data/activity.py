"""The card below the grid that shows a bulk job's progress, and then its outcome."""

import tkinter as tk
from collections.abc import Sequence

from impasto.gui import words
from impasto.gui.style import look
from impasto.gui.widgets.controls import Bar, Button, Command
from impasto.gui.widgets.dialogs import show_lines
from impasto.gui.widgets.layout import Box, at_right, show_if, stack
from impasto.gui.widgets.text import Card, Text, hint
from impasto_system.errors import ImpastoError

_MOST_DETAILS = 300


class Activity(Card):
    """A card that replaces the widget `covers` while a job or its outcome is shown."""

    def __init__(self, parent: tk.Misc, covers: tk.Widget) -> None:
        super().__init__(parent, pad=look.m)
        self._covers = covers
        self._details: Sequence[str] = ()
        self._command: Command = self.dismiss
        buttons = Box(self.body)
        buttons.pack(side="right", anchor="n")
        self._button = at_right(Button(buttons, "Cancel", lambda: self._command()), look.s)
        self._more = at_right(Button(buttons, "Details", self._show_details, "quiet"), look.s)
        self._headline = Text(self.body, "", "strong", fit="wrap")
        self._headline.pack(fill="x", expand=True)
        self._bar, self._line = stack(Bar(self.body), look.xs), stack(hint(self.body), look.xs)
        self._problem = stack(Text(self.body, "", "small", look.colours.bad, "wrap"), look.xs)

    def begin(self, headline: str, cancel: Command | None) -> None:
        show_if(self._covers, False)
        show_if(self, True)
        show_if(self._bar, True)
        self._command = cancel or self.dismiss
        self._button.set("Cancel", enabled=cancel is not None)
        self.progress(headline, 0, None)
        self.report("", ())

    def progress(self, stage: str, done: int, total: int | None) -> None:
        self._headline.set(words.progress(stage, done, total))
        self._bar.show(done, total)

    def report(self, line: str, problems: Sequence[str], notes: Sequence[str] = ()) -> None:
        """Show a line and the first problem, and put all the rest under Details."""
        self._details = [*problems, *notes]
        self._line.set(line)
        more = f" And {len(problems) - 1:,} more." if len(problems) > 1 else ""
        self._problem.set(problems[0] + more if problems else "")
        show_if(self._line, line)
        show_if(self._problem, problems)
        show_if(self._more, self._details)

    def end(self, headline: str | ImpastoError, is_bad: bool = False) -> None:
        self._headline.set(headline, look.colours.bad if is_bad else None)
        show_if(self._bar, False)
        self._command = self.dismiss
        self._button.set("Close", enabled=True)

    def dismiss(self) -> None:
        show_if(self, False)
        show_if(self._covers, True)

    def _show_details(self) -> None:
        shown, rest = self._details[:_MOST_DETAILS], len(self._details) - _MOST_DETAILS
        show_lines(self, "Details", f"And {rest:,} more." if rest > 0 else "", "\n".join(shown))
