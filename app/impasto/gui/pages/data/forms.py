"""The questions before a change to many pictures."""

import tkinter as tk
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from impasto.dataset.editing import tags
from impasto.gui.state.gallery import Entry
from impasto.gui.widgets.controls import Field, Tabs, checkbox
from impasto.gui.widgets.dialogs import Dialog
from impasto.gui.widgets.forms import Choice as Choice
from impasto.gui.widgets.forms import Rows as Rows

EditKind = Literal["add", "remove", "rename", "replace"]
MakeEdit = Callable[[], tags.Edit]

_UNDOABLE = "Undo takes it back, also after a restart."


class Form(Dialog):
    """For all pictures or for the selected ones. Several that are selected are meant at first."""

    def __init__(
        self, parent: tk.Misc, title: str, text: str, everything: list[Entry], chosen: list[Entry]
    ) -> None:
        super().__init__(parent, title, text)
        self._everything, self._chosen = everything, chosen
        self.rows = rows = Rows(self.body)
        rows.pack(fill="x")
        titles = {False: f"All {sum(not entry.problem for entry in everything):,}"}
        if chosen:
            titles[True] = f"The {len(chosen):,} selected" if chosen[1:] else "The selected one"
        self._scope = rows.add("Pictures", Tabs(rows, titles, len(chosen) > 1, str, "plain"))

    @property
    def is_for_selection(self) -> bool:
        return self._scope.chosen

    @property
    def entries(self) -> list[Entry]:
        return self._chosen if self.is_for_selection else self._everything


def ask_edit(
    parent: tk.Misc, kind: EditKind, tag: str, everything: list[Entry], chosen: list[Entry]
) -> tuple[MakeEdit, list[Entry]] | None:
    title, verb, build = _EDITS[kind]
    form = Form(parent, title, _UNDOABLE, everything, chosen)
    focus, read = build(form.rows, tag)
    answers: list[MakeEdit] = []

    def check(_: str) -> None:
        make = read()
        make()
        answers.append(make)

    return (answers[0], form.entries) if form.wait([verb], check, focus) else None


_Built = tuple[Field, Callable[[], MakeEdit]]


def _add(rows: Rows, tag: str) -> _Built:
    field = rows.field("Tag", tag, "One, or several with commas")
    first = _option(rows, "Put it first")
    return field, lambda: partial(tags.add_tag, field.get(), first=bool(first.get()))


def _remove(rows: Rows, tag: str) -> _Built:
    field = rows.field("Tag", tag, "One, or several with commas")
    return field, lambda: partial(tags.remove_tag, field.get())


def _rename(rows: Rows, tag: str) -> _Built:
    old, new = rows.field("Tag", tag), rows.field("New name")
    return new if tag else old, lambda: partial(tags.rename_tag, old.get(), new.get())


def _replace(rows: Rows, text: str) -> _Built:
    old, new = rows.field("Find", text), rows.field("Replace with")
    titles = {"ignore_case": "Ignore case", "whole_words": "Whole words only"}
    titles["regex"] = "Regular expression"
    boxes = {name: _option(rows, title) for name, title in titles.items()}

    def read() -> MakeEdit:
        options = {name: bool(box.get()) for name, box in boxes.items()}
        return partial(tags.replace_text, old.get(), new.get(), **options)

    return old, read


def _option(rows: Rows, title: str) -> Any:
    return rows.add("", checkbox(rows, title, lambda: None), wide=False)


_EDITS: dict[EditKind, tuple[str, str, Callable[[Rows, str], _Built]]] = {
    "add": ("Add a tag", "Add", _add),
    "remove": ("Remove a tag", "Remove", _remove),
    "rename": ("Rename a tag", "Rename", _rename),
    "replace": ("Find and replace", "Replace", _replace),
}
