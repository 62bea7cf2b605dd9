"""The library's models, in the Train page's menu."""

from __future__ import annotations

import tkinter as tk
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from impasto.catalog import library
from impasto.catalog.inventory import Entry, trainable_models
from impasto.gui.apart import call_apart
from impasto.gui.widgets import dialogs
from impasto.gui.widgets.controls import MenuItem, MenuItems, Submenu
from impasto_common.progress import Reporter

if TYPE_CHECKING:
    from impasto.gui.window import Window

# So that a menu fits a small screen.
_MOST_LINES = 20


class OwnModels:
    def __init__(self, owner: tk.Misc, window: Window, choose: Callable[[str], None]) -> None:
        self._owner, self._window, self._choose = owner, window, choose
        self._models: list[Entry] = []
        self._window.jobs.run(owner, _search, self._keep)

    def items(self) -> MenuItems:
        by_title: dict[str, list[Entry]] = defaultdict(list)
        for model in sorted(self._models, key=lambda model: model.path.name.casefold()):
            by_title[model.title].append(model)
        families: list[MenuItem] = [
            Submenu(title, self._lines(by_title[title])) for title in sorted(by_title)
        ]
        add = ("Add ComfyUI's or another folder of models…", self._add)
        if not families:
            return [add]
        return [
            Submenu("My models", [*families, None, ("Search again", self._search_and_tell), add])
        ]

    def _lines(self, models: list[Entry]) -> MenuItems:
        if len(models) <= _MOST_LINES:
            return [(_label(model), partial(self._choose, str(model.path))) for model in models]
        parts = [
            models[start : start + _MOST_LINES] for start in range(0, len(models), _MOST_LINES)
        ]
        return [Submenu(f"From {part[0].path.name}", self._lines(part)) for part in parts]

    def _add(self) -> None:
        if folder := dialogs.ask_folder(self._owner, "Choose ComfyUI's, Forge's or another folder"):
            library.add_folder(folder)
            self._search_and_tell()

    def _search_and_tell(self) -> None:
        def tell(models: list[Entry]) -> None:
            self._keep(models)
            if models:
                self._window.tell(f"Models found: {len(models)}.", "They are under My models.")
            else:
                why = "`impasto models` says what is wrong with each file."
                self._window.tell("No model that Impasto can train was found.", why, "note")

        self._window.jobs.run(self._owner, _search, tell)

    def _keep(self, models: list[Entry]) -> None:
        self._models = models


def _search(reporter: Reporter) -> list[Entry]:
    return call_apart(trainable_models, (), reporter) if library.library_folders() else []


def _label(model: Entry) -> str:
    return model.path.name + (
        f"  ·  downloads: {', '.join(model.missing)}" if model.missing else ""
    )
