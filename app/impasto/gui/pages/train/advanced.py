"""Every setting, generated from the settings model."""

from __future__ import annotations

import tkinter as tk
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from impasto.gui.pages.folder_options import ask_folder_options
from impasto.gui.state.form import FOLDERS, FolderForm
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Field, Lines, MenuButton, MenuItems, Tabs
from impasto.gui.widgets.scrolling import ScrollArea
from impasto.gui.widgets.text import Box, Card, Problem, Text, hint
from impasto.settings.fields import FormField, form_fields
from impasto.settings.overrides import BadSetting

if TYPE_CHECKING:
    from impasto.gui.window import Window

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


class Row(Box):
    def __init__(
        self, parent: tk.Misc, window: Window, field: FormField, changed: Callable[[], None]
    ) -> None:
        super().__init__(parent)
        self._window, self._field, self._changed = window, field, changed
        self.columnconfigure(0, weight=1)
        self._name = Text(self, field.key, "strong", fit="shorten")
        self._name.grid(row=0, column=0, sticky="ew")
        self._about = hint(self, field.explanation)
        self._about.grid(row=1, column=0, sticky="new", padx=(0, look.m))
        self._reset: Button | None = None
        # What Impasto would take, if that is known.
        self.chosen = ""
        self.problem = Problem(self)
        self.problem.grid(row=3, columnspan=3, sticky="ew")
        self._editor = self._build_editor()
        if field.has_lines:
            self._editor.grid(row=2, columnspan=3, sticky="ew", pady=(look.s, 0))
        else:
            self.columnconfigure(2, minsize=look.px(_EDITOR_WIDTH))
            self._editor.grid(row=0, column=2, rowspan=2, sticky="new")

    def refresh(self) -> None:
        draft, key = self._window.draft, self._field.key
        is_changed = key in draft.values
        self._name.set(key, look.colours.accent_text if is_changed else look.colours.text)
        if is_changed and self._reset is None:
            self._reset = Button(self, "Reset", self._put_back, "quiet")
            self._reset.grid(row=0, column=1, rowspan=2, sticky="n", padx=look.xs)
        elif not is_changed and self._reset is not None:
            self.after_idle(self._reset.destroy)
            self._reset = None
        editor, chosen = self._editor, "" if is_changed else self.chosen
        automatic = f"{_AUTOMATIC}: {chosen}" if chosen else _AUTOMATIC
        if isinstance(editor, Field):
            # Left empty, a field has its usual value.
            editor.suggest(draft.usual(key) or ("none" if key in _NEVER_CHOSEN else automatic))
        elif isinstance(editor, Lines):
            lines = "; ".join(chosen.splitlines())
            unless_set = f" Unless set: {lines}" if lines and not draft.get(key) else ""
            self._about.set(f"{self._field.explanation} One to a line.{unless_set}")
        if isinstance(editor, MenuButton):
            editor.set(draft.get(key) or automatic)
        elif isinstance(editor, Folders):
            editor.refresh()
        elif not str(self.tk.call("focus")).startswith(f"{editor}."):
            editor.show(draft.get(key))

    def _build_editor(self) -> Field | Lines | MenuButton | Folders:
        field = self._field
        if field.key == FOLDERS:
            return Folders(self, self._window, self._changed)
        if field.has_lines:
            return Lines(self, 3, self._set)
        if field.choices:
            return MenuButton(self, _AUTOMATIC, self._choices)
        editor = Field(self, _AUTOMATIC, self._set, _EDITOR_WIDTH)
        editor.bind("<FocusOut>", lambda _: self.refresh())
        return editor

    def _choices(self) -> MenuItems:
        choices = ([] if self._field.default else [""]) + list(self._field.choices)
        return [(choice or _AUTOMATIC, partial(self._set, choice)) for choice in choices]

    def _put_back(self) -> None:
        self.focus_set()
        self._set("")

    def _set(self, text: str) -> None:
        self._window.draft.set(self._field.key, text)
        self._changed()


class Folders(Box):
    def __init__(self, parent: tk.Misc, window: Window, changed: Callable[[], None]) -> None:
        super().__init__(parent)
        self._window, self._changed = window, changed
        self._listed: list[tuple[int, str]] | None = None
        self.columnconfigure(1, weight=1)

    def refresh(self) -> None:
        folders = self._window.draft.folders
        if self._listed == (listed := [(id(folder), folder.summary()) for folder in folders]):
            return
        self._listed = listed
        self.clear()
        for row, folder in enumerate(folders):
            name = look.shortened(Path(folder.path).name, "body", look.px(200))
            Text(self, name, fit="whole").grid(row=row, column=0, sticky="w")
            summary = hint(self, folder.summary(), fit="shorten")
            summary.grid(row=row, column=1, sticky="ew", padx=look.m)
            # Later, since the buttons are made anew by what they do.
            options = Button(self, "Options…", partial(self.after_idle, self._ask, folder))
            options.grid(row=row, column=2, pady=(0, look.xs))
            leave_out = partial(self.after_idle, self._leave_out, folder)
            Button(self, "", leave_out, "quiet", "close").grid(row=row, column=3, sticky="n")
        Button(self, "Add a folder", self._window.add_folder).grid(columnspan=2, sticky="w")

    def _ask(self, folder: FolderForm) -> None:
        ask_folder_options(self, folder)
        self._changed()

    def _leave_out(self, folder: FolderForm) -> None:
        self._window.draft.folders.remove(folder)
        self._changed()


class Advanced(Card):
    """Rows are slow to make, so they come a few at a time, and are kept."""

    def __init__(self, parent: tk.Misc, window: Window, changed: Callable[[], None]) -> None:
        super().__init__(parent)
        self._window, self._changed = window, changed
        self._rows: dict[str, Row] = {}
        self._listed: list[str] = []
        self._problems: dict[str, BadSetting] = {}
        self._chosen: dict[str, str] = {}
        self._headings: dict[str, Text] = {}
        self._filling: str | None = None
        tools = Box(self.body)
        tools.pack(fill="x", pady=(0, look.s))
        titles = {"all": "All", "changed": "Changed"}
        self._which = Tabs(tools, titles, "all", lambda _: self.list_rows())
        self._which.pack(side="right", padx=(look.s, 0))
        self._search = Field(tools, "Search every setting", lambda _: self.list_rows(), 40)
        self._search.pack(side="left", fill="x", expand=True)
        self._area = ScrollArea(self.body)
        self._area.pack(fill="both", expand=True)
        self._nothing = hint(self._area.body, "No setting matches.", "body")

    def refresh(
        self, problems: dict[str, BadSetting], chosen: dict[str, str] | None = None
    ) -> None:
        self._problems, self._chosen = problems, chosen or {}
        self._which.buttons["changed"].set(f"Changed  {len(self._window.draft.values)}")
        for key in self._listed:
            self._refresh_row(key)

    def go_to(self, key: str) -> None:
        self._search.show(key)
        self._which.choose("all")

    def list_rows(self) -> None:
        if self._filling:
            self.after_cancel(self._filling)
        for child in self._area.body.pack_slaves():
            child.pack_forget()
        self._listed = []
        only_changed, search = self._which.chosen == "changed", self._search.get()
        keys = [
            key
            for key, field in form_fields().items()
            if field.matches(search) and (not only_changed or key in self._window.draft.values)
        ]
        if not keys:
            self._nothing.pack(fill="x", pady=look.l)
        self._area.scroll_to(0)
        self._fill(keys)

    def destroy(self) -> None:
        if self._filling:
            self.after_cancel(self._filling)
        super().destroy()

    def _fill(self, keys: list[str]) -> None:
        for key in keys[:_ROWS_AT_ONCE]:
            if key not in self._rows:
                field = form_fields()[key]
                self._rows[key] = Row(self._area.body, self._window, field, self._changed)
            table = key.partition(".")[0]
            if not (self._listed and self._listed[-1].startswith(f"{table}.")):
                self._begin_table(table)
            self._rows[key].pack(fill="x", pady=look.s)
            # Tab goes by the stacking order.
            self._rows[key].lift()
            self._listed.append(key)
            self._refresh_row(key)
        rest = keys[_ROWS_AT_ONCE:]
        self._filling = self.after(20, self._fill, rest) if rest else None

    def _begin_table(self, table: str) -> None:
        if table not in self._headings:
            self._headings[table] = Text(self._area.body, table.capitalize(), "figure")
        self._headings[table].pack(fill="x", pady=(look.xl if self._listed else look.xs, 0))

    def _refresh_row(self, key: str) -> None:
        self._rows[key].chosen = self._chosen.get(key, "")
        self._rows[key].refresh()
        self._rows[key].problem.set(self._problems.get(key))
