"""A list of settings that the user picks, each with a field and a place for its error."""

import tkinter as tk
from collections.abc import Callable, Collection
from functools import partial
from itertools import groupby

from impasto.gui.jobs import Timer
from impasto.gui.state.guidance import in_words
from impasto.gui.style import look
from impasto.gui.widgets.controls import (
    Button,
    Command,
    Field,
    Lines,
    MenuButton,
    MenuItem,
    Submenu,
)
from impasto.gui.widgets.layout import Box, in_grid, stack
from impasto.gui.widgets.scrolling import reveal
from impasto.gui.widgets.text import Problem, Text
from impasto.settings.fields import offered_fields, section_titles
from impasto.settings.overrides import BadSetting
from impasto_system.errors import ImpastoError

# The settings that people vary most, which the menu offers first.
_USUAL = (
    "train.learning_rate",
    "adapter.rank",
    "train.steps",
    "data.resolution",
    "train.optimizer",
    "train.batch_size",
    "train.seed",
)


class _Row(Box):
    def __init__(
        self, parent: tk.Misc, key: str, placeholder: str, changed: Command, has_lines: bool
    ) -> None:
        super().__init__(parent)
        self.columnconfigure(0, minsize=look.px(190))
        self.columnconfigure(1, weight=1)
        in_grid(Text(self, offered_fields()[key].label, fit="shorten"), 0, padx=(0, look.s))
        self.editor: Field | Lines = (
            Lines(self, 3, lambda _: changed())
            if has_lines
            else Field(self, placeholder, lambda _: changed())
        )
        in_grid(self.editor, 0, 1)
        self.problem = in_grid(Problem(self), 1, 1)


class SettingRows(Box):
    """`suggest` gives a key's placeholder. With `takes_lists`, a list gets several lines."""

    def __init__(
        self,
        parent: tk.Misc,
        suggest: Callable[[str], str],
        changed: Command = lambda: None,
        *,
        takes_lists: bool = False,
        without: Collection[str] = (),
    ) -> None:
        super().__init__(parent)
        self._suggest, self._changed = suggest, changed
        self._takes_lists, self._without = takes_lists, without
        self._rows: dict[str, _Row] = {}
        self._list = stack(Box(self))
        stack(MenuButton(self, "Add a setting", self._items), look.s, wide=False)
        self._problem = stack(Problem(self))

    def add(self, key: str, text: str = "") -> Field | Lines:
        has_lines = self._takes_lists and offered_fields()[key].has_lines
        row = _Row(self._list, key, self._suggest(key), self._changed, has_lines)
        self._rows[key] = stack(row, look.xs)
        in_grid(Button(row, "", partial(self._remove, key), "quiet", "close"), 0, 2, "n")
        row.editor.show(text)
        return row.editor

    def texts(self) -> dict[str, str]:
        """Return what is typed, by key, without the empty fields."""
        return {key: text for key, row in self._rows.items() if (text := row.editor.get().strip())}

    def show_problem(self, error: ImpastoError | None) -> None:
        """Show an error beside its setting, or below them all if it names none of them."""
        at_fault = self._rows.get(error.key) if isinstance(error, BadSetting) else None
        text = error and in_words(error)
        for row in self._rows.values():
            row.problem.set(text if row is at_fault else None)
        self._problem.set(None if at_fault else text)
        if error:
            self.update_idletasks()
            reveal(at_fault or self._problem)

    def _items(self) -> list[MenuItem]:
        fields = offered_fields()
        items = {
            key: (field.label, partial(self._pick, key))
            for key, field in fields.items()
            if key not in self._rows and key not in self._without
        }
        tables = [
            Submenu(section_titles()[table], [items[key] for key in keys])
            for table, keys in groupby(items, lambda key: fields[key].table)
        ]
        usual = [items[key] for key in _USUAL if key in items]
        return [*usual, None, Submenu("All settings", tables)]

    def _pick(self, key: str) -> None:
        editor = self.add(key)
        self.update_idletasks()
        reveal(editor)
        (editor.text if isinstance(editor, Lines) else editor).focus_set()

    def _remove(self, key: str) -> None:
        row = self._rows.pop(key)
        row.pack_forget()
        Timer(row, row.destroy).ensure("idle")
        # An emptied frame would keep its size.
        self._list.configure(height=1)
        self._changed()
