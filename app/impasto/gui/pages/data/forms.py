"""The dialogs for bulk edits of captions."""

import tkinter as tk
from collections.abc import Callable
from functools import partial

from impasto.dataset.editing import tags
from impasto.dataset.media.formats import is_clip
from impasto.gui.state.gallery import Entry
from impasto.gui.widgets.controls import Checkbox, Field, Tabs
from impasto.gui.widgets.dialogs import Dialog, Rows
from impasto.gui.widgets.layout import stack

# A factory is passed around because it can be pickled for the worker process and an Edit cannot.
MakeEdit = Callable[[], tags.Edit]
# The field to focus, and a function that reads the dialog's answers.
_Questions = tuple[Field, Callable[[], MakeEdit]]

_SEVERAL = "One, or several with commas"
_REPLACE_OPTIONS = {
    "ignore_case": "Ignore case",
    "whole_words": "Whole words only",
    "regex": "Regular expression",
}


class Form(Dialog):
    """A dialog for all pictures or the selected ones. A multiple selection is the default."""

    def __init__(
        self, parent: tk.Misc, title: str, text: str, everything: list[Entry], chosen: list[Entry]
    ) -> None:
        super().__init__(parent, title, text)
        self._entries, self.rows = {"all": everything, "chosen": chosen}, stack(Rows(self.body))
        titles = {"all": f"All {sum(not entry.problem for entry in everything):,}"}
        if chosen:
            titles["chosen"] = f"The {len(chosen):,} selected" if chosen[1:] else "The selected one"
        are_clips = all(is_clip(entry.path) for entry in everything)
        scope = Tabs(self.rows, titles, "chosen" if chosen[1:] else "all", others="plain")
        self._scope = self.rows.add("Clips" if are_clips else "Pictures", scope)

    @property
    def entries(self) -> list[Entry]:
        return self._entries[self._scope.chosen]


def ask_edit(form: Form, verb: str, tag: str) -> MakeEdit | None:
    """Ask for the arguments of one of EDITS. The dialog stays open while they are invalid."""
    _, ask = EDITS[verb]
    focus, read = ask(form.rows, tag)

    def checked() -> MakeEdit:
        make = read()
        make()
        return make

    return form.wait({verb: checked}, focus)


def _add(rows: Rows, tag: str) -> _Questions:
    field, first = rows.field("Tag", tag, _SEVERAL), _option(rows, "Put it first")
    return field, lambda: partial(tags.add_tag, field.get(), first=first.is_ticked)


def _remove(rows: Rows, tag: str) -> _Questions:
    field = rows.field("Tag", tag, _SEVERAL)
    return field, lambda: partial(tags.remove_tag, field.get())


def _rename(rows: Rows, tag: str) -> _Questions:
    old, new = rows.field("Tag", tag), rows.field("New name")
    return new if tag else old, lambda: partial(tags.rename_tag, old.get(), new.get())


def _replace(rows: Rows, tag: str) -> _Questions:
    old, new = rows.field("Find", tag), rows.field("Replace with")
    boxes = {name: _option(rows, title) for name, title in _REPLACE_OPTIONS.items()}

    def read() -> MakeEdit:
        options = {name: box.is_ticked for name, box in boxes.items()}
        return partial(tags.replace_text, old.get(), new.get(), **options)

    return old, read


def _option(rows: Rows, title: str) -> Checkbox:
    return rows.add("", Checkbox(rows, title), wide=False)


# Maps each verb to its dialog's title, and to the function that adds the dialog's fields.
EDITS = {
    "Add": ("Add a tag", _add),
    "Remove": ("Remove a tag", _remove),
    "Rename": ("Rename a tag", _rename),
    "Replace": ("Find and replace", _replace),
}
