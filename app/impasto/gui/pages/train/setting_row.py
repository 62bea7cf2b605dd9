"""One setting of the Advanced tab, with the editor that its declaration calls for."""

import tkinter as tk
from collections.abc import Callable
from functools import partial

from impasto.gui.pages.train.folder_list import FolderList
from impasto.gui.shell import Shell
from impasto.gui.state.guidance import AUTO, Guidance
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Field, Item, Lines, MenuButton, MenuItems
from impasto.gui.widgets.dialogs import ask_file, ask_folder
from impasto.gui.widgets.layout import Box, Slot, at_left, has_focus, in_grid, show_if, stretch
from impasto.gui.widgets.scrolling import ScrollArea
from impasto.gui.widgets.text import Problem, Text, hint
from impasto.models.names import FILE_ENDINGS
from impasto.settings.fields import FormField, offered_fields, with_labels
from impasto.settings.form import FOLDERS

_NEVER_CHOSEN = (
    "model.source",
    "data.trigger",
    "adapter.conv_rank",
    "adapter.start",
    "sample.speed_lora",
    "embedding.start",
    "prior.subject",
)
_EDITOR_WIDTH = 160
_WEIGHTS = (".safetensors", ".sft")
# The settings that take only files, with their endings, or only a folder. Other paths take either.
_ONLY_FILES = {
    **dict.fromkeys(("sample.picture", "sample.references"), (".png", ".jpg", ".jpeg", ".webp")),
    "adapter.start": _WEIGHTS,
    "model.low_noise": FILE_ENDINGS,
    "model.training_adapter": _WEIGHTS,
    "model.loras": _WEIGHTS,
    "sample.speed_lora": _WEIGHTS,
}
_ONLY_FOLDERS = ("model.tokenizer", "judge.model")


def browse_button(parent: tk.Misc, key: str, take: Callable[[str], None]) -> Button:
    """Make the button that asks for a setting's path."""

    def browse(for_folder: bool) -> None:
        title, endings = offered_fields()[key].label, _ONLY_FILES.get(key, FILE_ENDINGS)
        if path := ask_folder(parent, title) if for_folder else ask_file(parent, title, *endings):
            take(str(path))

    if key in (*_ONLY_FILES, *_ONLY_FOLDERS):
        return Button(parent, "Browse…", partial(browse, key in _ONLY_FOLDERS))
    items = [
        Item("A file…", partial(browse, False), "file"),
        Item("A folder…", partial(browse, True), "folder"),
    ]
    return MenuButton(parent, "Browse", lambda: items)


class SettingRow(Box):
    """A setting's label, key, explanation, editor and problem."""

    def __init__(self, area: ScrollArea, shell: Shell, field: FormField) -> None:
        super().__init__(area.body)
        self._shell, self._field = shell, field
        self._explanation = with_labels(field.explanation)
        self.columnconfigure(0, weight=1)
        names = in_grid(Box(self), 0)
        self._label = at_left(Text(names, field.label, "strong"))
        stretch(hint(names, field.key, fit="shorten"), look.s, look.s)
        self._about = in_grid(hint(self, self._explanation), 1, 0, "new", padx=(0, look.m))
        self._reset = in_grid(Slot(self), 0, 1, "n", rowspan=2)
        takes_path = field.has_paths or field.key in _ONLY_FOLDERS
        if field.has_lines or takes_path:
            line = in_grid(Box(self), 2, columnspan=3, pady=(look.s, 0))
        else:
            self.columnconfigure(2, minsize=look.px(_EDITOR_WIDTH))
            line = in_grid(Box(self), 0, 2, "new", rowspan=2, padx=(look.xs, 0))
        self._editor = stretch(self._build_editor(line, area))
        if takes_path:
            browse_button(line, field.key, self._take_path).pack(anchor="n", padx=(look.s, 0))
        self._unused = in_grid(Text(self, "", "small", look.colours.accent_text, "wrap"), 3)
        self._problem = in_grid(Problem(self), 4, columnspan=3)

    def refresh(self, guidance: Guidance) -> None:
        form, key, editor = self._shell.form, self._field.key, self._editor
        is_changed = key in form.values
        self._problem.set(guidance.problems.get(key))
        self._unused.set(guidance.unused.get(key, ""))
        show_if(self._unused, key in guidance.unused and key not in guidance.problems)
        self._label.set(self._field.label, look.colours.accent_text if is_changed else None)
        if self._reset.renew(is_changed) and is_changed:
            at_left(Button(self._reset, "Reset", self._put_back, "quiet"))
        if isinstance(editor, Field):
            # An empty field means the default, which the placeholder shows.
            unset = "none" if key in _NEVER_CHOSEN else guidance.automatic(key)
            editor.suggest(form.usual(key) or unset)
        elif isinstance(editor, Lines):
            lines = "; ".join(guidance.chosen.get(key, "").splitlines())
            unless_set = f" Unless set: {lines}" if lines and not form.get(key) else ""
            self._about.set(f"{self._explanation} One to a line.{unless_set}")
        if isinstance(editor, MenuButton):
            editor.set(form.get(key) or guidance.automatic(key))
        elif isinstance(editor, FolderList):
            editor.refresh(guidance)
        elif not has_focus(editor):
            editor.show(form.get(key))

    def _build_editor(self, line: Box, area: ScrollArea) -> Field | Lines | MenuButton | FolderList:
        field = self._field
        if field.key == FOLDERS:
            return FolderList(line, self._shell, area)
        if field.has_lines:
            return Lines(line, 3, self._set)
        if field.choices:
            return MenuButton(line, AUTO, self._choices)
        editor = Field(line, AUTO, self._set, 1)
        editor.bind("<FocusOut>", lambda _: editor.show(self._shell.form.get(field.key)))
        return editor

    def _choices(self) -> MenuItems:
        field, chosen = self._field, self._shell.form.get(self._field.key)
        return [
            Item(choice or AUTO, partial(self._set, choice), is_checked=choice == chosen)
            for choice in (field.choices if field.default else ("", *field.choices))
        ]

    def _take_path(self, path: str) -> None:
        self.focus_set()
        earlier = self._shell.form.get(self._field.key) if self._field.has_lines else ""
        self._set(f"{earlier}\n{path}")

    def _put_back(self) -> None:
        self.focus_set()
        self._set("")

    def _set(self, text: str) -> None:
        self._shell.form.set(self._field.key, text)
        self._shell.form_changed()
