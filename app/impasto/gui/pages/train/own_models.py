"""The library's models, under a button of the Train page."""

from __future__ import annotations

import tkinter as tk
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from impasto.dataset.folders.notices import counted
from impasto.gui import words
from impasto.gui.widgets import dialogs
from impasto.gui.widgets.controls import MenuButton, MenuItems, Submenu
from impasto.gui.worker import call_in_worker
from impasto.models import library
from impasto.models.inventory import LibraryModel, take_inventory
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter

if TYPE_CHECKING:
    from impasto.gui.window import Window

# So that a menu fits a small screen.
_MOST_LINES = 14
_TITLE = "My models"
_Found = tuple[list[LibraryModel], list[str]]


class OwnModels(MenuButton):
    def __init__(self, owner: tk.Misc, window: Window, choose: Callable[[str], None]) -> None:
        super().__init__(owner, _TITLE, self.items)
        self._window, self._choose = window, choose
        self._models: list[LibraryModel] = []
        self._unusable: list[LibraryModel] = []
        self._search(self._keep)

    def add_folder(self, folder: Path) -> None:
        library.add_folder(folder)
        self._search(self._tell)

    def items(self) -> MenuItems:
        add = ("Add ComfyUI's or another folder of models…", self._ask_folder)
        if not (folders := library.library_folders()):
            return [add]
        why = (f"Why {counted(len(self._unusable), 'file')} cannot be trained…", self._explain)
        forget = [(words.place(folder), partial(self._forget, folder)) for folder in folders]
        return [
            *self._by_family(),
            *([None] if self._models else []),
            *([why] if self._unusable else []),
            ("Search again", partial(self._search, self._tell)),
            add,
            Submenu("Forget a folder", forget),
        ]

    def _by_family(self) -> MenuItems:
        if len(self._models) <= _MOST_LINES:
            return self._lines(self._models)
        by_title: dict[str, list[LibraryModel]] = defaultdict(list)
        for model in self._models:
            by_title[model.title].append(model)
        return [Submenu(title, self._lines(by_title[title])) for title in sorted(by_title)]

    def _lines(self, models: list[LibraryModel]) -> MenuItems:
        if len(models) <= _MOST_LINES:
            return [(_label(model), partial(self._choose, str(model.path))) for model in models]
        parts = [
            models[start : start + _MOST_LINES] for start in range(0, len(models), _MOST_LINES)
        ]
        return [Submenu(f"From {part[0].path.name}", self._lines(part)) for part in parts]

    def _ask_folder(self) -> None:
        if folder := dialogs.ask_folder(self, "Choose ComfyUI's, Forge's or another folder"):
            self.add_folder(folder)

    def _forget(self, folder: Path) -> None:
        library.remove_folder(folder)
        self._search(self._keep)

    def _explain(self) -> None:
        reasons = "\n\n".join(f"{words.place(each.path)}\n{each.title}" for each in self._unusable)
        dialogs.show_lines(self._window, "Files that cannot be trained", "", words.plain(reasons))

    def _search(self, done: Callable[[_Found], None]) -> None:
        self.set("Searching my models…", enabled=False)
        self._window.jobs.run(self, _search, done, failed=self._failed)

    def _keep(self, found: _Found) -> None:
        entries = sorted(found[0], key=lambda entry: entry.path.name.casefold())
        self._models = [entry for entry in entries if entry.kind == "model"]
        self._unusable = [entry for entry in entries if entry.kind == "unusable"]
        self.set(f"{_TITLE} ({len(self._models):,})" if self._models else _TITLE, enabled=True)

    def _tell(self, found: _Found) -> None:
        self._keep(found)
        more, why = [*found[1]], None
        if self._unusable:
            more.append(f"{counted(len(self._unusable), 'file')} cannot be trained.")
            why = "Why?", self._explain
        if self._models:
            headline = f"{counted(len(self._models), 'model')} found, and listed under {_TITLE}."
            self._window.tell(headline, " ".join(more), action=why)
        else:
            headline = "No model that Impasto can train was found."
            self._window.tell(headline, " ".join(more), "note", why)

    def _failed(self, error: ImpastoError) -> None:
        self._keep(([*self._models, *self._unusable], []))
        self._window.complain(error)


def _search(reporter: Reporter) -> _Found:
    entries = call_in_worker(_inventory, (), reporter) if library.library_folders() else []
    return entries, library.problems()


def _inventory(_: Reporter) -> list[LibraryModel]:
    return take_inventory()


def _label(model: LibraryModel) -> str:
    downloads = [f"downloads: {', '.join(model.missing)}"] if model.missing else []
    return words.DOT.join([model.path.name, model.title, *downloads])
