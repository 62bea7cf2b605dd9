"""The card of a file that a tool has written."""

import tkinter as tk
from functools import partial
from pathlib import Path

from impasto.adapters.convert import Converted
from impasto.adapters.merge import Merged
from impasto.gui import desktop, words
from impasto.gui.shell import Shell
from impasto.gui.state.tools import Work
from impasto.gui.style import look
from impasto.gui.widgets.controls import Bar, Button
from impasto.gui.widgets.layout import Box, at_left, stack
from impasto.gui.widgets.text import Card, Notice, Text, hint
from impasto.runs.outputs.reworking import summary_of, warnings_of


class ResultCard(Card):
    def __init__(
        self, parent: tk.Misc, shell: Shell, work: Work, result: Converted | Merged
    ) -> None:
        super().__init__(parent)
        self._shell, self._work = shell, work
        path = work.to if isinstance(result, Merged) else result.adapter
        loss = None if isinstance(result, Merged) else result.loss
        stack(Text(self.body, path.name, "heading", fit="shorten"))
        stack(hint(self.body, words.place(path.parent), fit="shorten"), look.xs)
        if loss:
            colour = look.colours.bad if loss.likeness_at_risk else look.colours.good
            stack(Bar(self.body), look.m).show(loss.kept, colour=colour)
        stack(Text(self.body, summary_of(result), fit="wrap"), look.s)
        for warning in warnings_of(result):
            is_grave = loss and warning == loss.warning
            stack(Notice(self.body, "bad" if is_grave else "note", warning), look.s)
        row = stack(Box(self.body), look.m)
        if isinstance(result, Converted):
            at_left(Button(row, "Try it", partial(self._try, path), icon="test"), after=look.s)
        show = partial(desktop.show_folder, path.parent)
        at_left(Button(row, "Open folder", show, "quiet", "folder"))

    def _try(self, path: Path) -> None:
        """Open the test bench with the result beside what it was made from."""
        form, original = self._shell.bench, self._work.original
        if original:
            form.add(original.path, original.step)
        form.add(path)
        form.model = self._work.model or form.model
        self._shell.remember()
        self._shell.show("test")
