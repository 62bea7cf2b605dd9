"""The Advanced tab: a row for every setting, generated from the settings schema."""

import tkinter as tk
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from impasto.gui.jobs import Timer
from impasto.gui.pages.folders import add_folder, ask_options, drop_folder
from impasto.gui.shell import Shell
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Field, Lines, MenuButton, Tabs
from impasto.gui.widgets.layout import (
    Box,
    Slot,
    at_left,
    at_right,
    fill,
    has_focus,
    in_grid,
    stack,
    stretch,
)
from impasto.gui.widgets.scrolling import ScrollArea
from impasto.gui.widgets.text import Card, Problem, Text, hint
from impasto.settings.fields import FormField, offered_fields
from impasto.settings.form import FOLDERS
from impasto_system.errors import ImpastoError

_AUTOMATIC = "automatic"
_NEVER_CHOSEN = (
    "model.source",
    "data.trigger",
    "adapter.start",
    "embedding.start",
    "prior.subject",
    "train.epochs",
)
_ROWS_AT_ONCE, _EDITOR_WIDTH = 3, 200


class FolderList(Slot):
    def refresh(self, shell: Shell) -> None:
        folders = shell.form.folders
        if not self.renew([(id(folder), folder.path, folder.summary()) for folder in folders]):
            return
        for folder in folders:
            line = stack(Box(self), below=look.xs)
            name = look.shortened(Path(folder.path).name, "body", look.px(200))
            at_left(Text(line, name))
            stretch(hint(line, folder.summary(), fit="shorten"), look.m, look.m)
            at_left(Button(line, "Options…", partial(ask_options, shell, folder)))
            at_left(Button(line, "", partial(drop_folder, shell, folder), "quiet", "close"))
        stack(Button(self, "Add a folder", partial(add_folder, shell)), wide=False)


class Row(Box):
    """One setting: its key, its explanation, its editor and its problem."""

    def __init__(self, parent: tk.Misc, shell: Shell, field: FormField) -> None:
        super().__init__(parent)
        self._shell, self._field = shell, field
        self.columnconfigure(0, weight=1)
        self._key = in_grid(Text(self, field.key, "strong", fit="shorten"), 0)
        self._about = in_grid(hint(self, field.explanation), 1, 0, "new", padx=(0, look.m))
        self._problem = in_grid(Problem(self), 3, columnspan=3)
        self._editor = self._build_editor()
        self._reset = in_grid(Slot(self), 0, 1, "n", rowspan=2)
        if field.has_lines:
            in_grid(self._editor, 2, columnspan=3, pady=(look.s, 0))
        else:
            self.columnconfigure(2, minsize=look.px(_EDITOR_WIDTH))
            in_grid(self._editor, 0, 2, "new", rowspan=2)

    def refresh(self, problem: ImpastoError | None, chosen: str) -> None:
        """Show the form's value. `chosen` is the automatically resolved value, if known."""
        form, key, editor = self._shell.form, self._field.key, self._editor
        is_changed = key in form.values
        self._problem.set(problem)
        self._key.set(key, look.colours.accent_text if is_changed else None)
        if self._reset.renew(is_changed) and is_changed:
            at_left(Button(self._reset, "Reset", self._put_back, "quiet"), look.xs, look.xs)
        automatic = f"{_AUTOMATIC}: {chosen}" if chosen and not is_changed else _AUTOMATIC
        if isinstance(editor, Field):
            # An empty field means the default, which the placeholder shows.
            editor.suggest(form.usual(key) or ("none" if key in _NEVER_CHOSEN else automatic))
        elif isinstance(editor, Lines):
            lines = "; ".join(chosen.splitlines())
            unless_set = f" Unless set: {lines}" if lines and not form.get(key) else ""
            self._about.set(f"{self._field.explanation} One to a line.{unless_set}")
        if isinstance(editor, MenuButton):
            editor.set(form.get(key) or automatic)
        elif isinstance(editor, FolderList):
            editor.refresh(self._shell)
        elif not has_focus(editor):
            editor.show(form.get(key))

    def _build_editor(self) -> Field | Lines | MenuButton | FolderList:
        field = self._field
        if field.key == FOLDERS:
            return FolderList(self)
        if field.has_lines:
            return Lines(self, 3, self._set)
        if field.choices:
            choices = field.choices if field.default else ("", *field.choices)
            items = [(choice or _AUTOMATIC, partial(self._set, choice)) for choice in choices]
            return MenuButton(self, _AUTOMATIC, lambda: items)
        editor = Field(self, _AUTOMATIC, self._set, _EDITOR_WIDTH)
        editor.bind("<FocusOut>", lambda _: editor.show(self._shell.form.get(field.key)))
        return editor

    def _put_back(self) -> None:
        self.focus_set()
        self._set("")

    def _set(self, text: str) -> None:
        self._shell.form.set(self._field.key, text)
        self._shell.form_changed()


class Advanced(Card):
    """The searchable list of settings. Rows are slow to build, so a few are added at a time."""

    def __init__(self, parent: tk.Misc, shell: Shell) -> None:
        super().__init__(parent)
        self._shell, self._filling = shell, Timer(self, self._list_more)
        self._rows: dict[str, Row] = {}
        self._headings: dict[str, Text] = {}
        self._listed: list[str] = []
        self._problems: Mapping[str, ImpastoError] = {}
        self._chosen: Mapping[str, str] = {}
        tools, titles = stack(Box(self.body), below=look.s), {"all": "All", "changed": "Changed"}
        self._which = at_right(Tabs(tools, titles, "all", self.list_rows), look.s)
        self._search = stretch(Field(tools, "Search every setting", self.list_rows, 40))
        self._area = fill(ScrollArea(self.body))
        self._nothing = hint(self._area.body, "No setting matches.", "body")

    def refresh(self, problems: Mapping[str, ImpastoError], chosen: Mapping[str, str]) -> None:
        self._problems, self._chosen = problems, chosen
        self._which.buttons["changed"].set(f"Changed  {len(self._shell.form.values)}")
        for key in self._listed:
            self._rows[key].refresh(problems.get(key), chosen.get(key, ""))

    def go_to(self, key: str) -> None:
        self._search.show(key)
        self._which.choose("all")

    def list_rows(self, _: object = None) -> None:
        for child in self._area.body.pack_slaves():
            child.pack_forget()
        fields, changed = offered_fields(), self._shell.form.values
        keys = [key for key in fields if self._which.chosen == "all" or key in changed]
        self._listed, self._to_list = [], [k for k in keys if fields[k].matches(self._search.get())]
        if not self._to_list:
            stack(self._nothing, look.l)
        self._area.scroll_to(0)
        self._list_more()

    def _list_more(self) -> None:
        body = self._area.body
        for key in self._to_list[len(self._listed) :][:_ROWS_AT_ONCE]:
            table, _ = key.split(".")
            if table not in self._headings:
                self._headings[table] = Text(body, table.capitalize(), "figure")
            if not self._headings[table].winfo_manager():
                stack(self._headings[table], look.xl if self._listed else look.xs)
            if key not in self._rows:
                self._rows[key] = Row(body, self._shell, offered_fields()[key])
            row = stack(self._rows[key], look.s, look.s)
            row.lift()  # The Tab key follows the stacking order.
            row.refresh(self._problems.get(key), self._chosen.get(key, ""))
            self._listed.append(key)
        if len(self._listed) < len(self._to_list):
            self._filling.restart(20)
