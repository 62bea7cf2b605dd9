"""The run's folders, each with its pictures, its repeats and its share of the training."""

import tkinter as tk
from functools import partial
from pathlib import Path

from impasto.dataset.examples.shares import FolderShare
from impasto.gui import words
from impasto.gui.pages.folders import add_folder, ask_options, folder_items, items_of_folder
from impasto.gui.shell import Shell
from impasto.gui.state.guidance import Guidance, folder_facts
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, MenuButton, MenuItems
from impasto.gui.widgets.drawing import Drawing
from impasto.gui.widgets.layout import Box, at_left, in_grid, show_if
from impasto.gui.widgets.menus import on_right_click
from impasto.gui.widgets.scrolling import ScrollArea
from impasto.settings.form import FolderForm

# In less room, the buttons go below the folders.
_WIDE = 560


class FolderList(Box):
    def __init__(self, parent: tk.Misc, shell: Shell, area: ScrollArea) -> None:
        super().__init__(parent)
        self._shell = shell
        self.columnconfigure(0, weight=1)
        self._lines = in_grid(_Lines(self, shell, area), 0, padx=(0, look.m))
        self._buttons = in_grid(Box(self), 0, 1, "nw")
        options = MenuButton(self._buttons, "Options", partial(folder_items, shell))
        self._menu = at_left(options, after=look.s)
        self._add = at_left(Button(self._buttons, "Add a folder", partial(add_folder, shell)))
        self.bind("<Configure>", self._arrange)

    def _arrange(self, event: tk.Event) -> None:
        row, column = (0, 1) if event.width >= look.px(_WIDE) else (1, 0)
        in_grid(self._buttons, row, column, "nw")

    def refresh(self, guidance: Guidance) -> None:
        folders, expected = self._shell.form.folders, guidance.expected
        self._add.set("Add a folder" if folders else "Choose a folder")
        show_if(self._menu, folders)
        shares = expected.folders if expected else [None] * len(folders)
        self._lines.show(list(zip(folders, shares, strict=True)))


class _Lines(Drawing):
    """A line for each folder. It is drawn, since an imported config can have dozens."""

    def __init__(self, parent: tk.Misc, shell: Shell, area: ScrollArea) -> None:
        super().__init__(parent)
        self._shell, self._area = shell, area
        self._rows: list[tuple[FolderForm, FolderShare | None]] = []
        self._pitch, self._margin = look.px(24), look.px(5)
        on_right_click(self.canvas, self._items)

    def show(self, rows: list[tuple[FolderForm, FolderShare | None]]) -> None:
        self._rows = rows
        height = max(1, len(rows)) * self._pitch + 2 * self._margin
        self.canvas.configure(height=height, cursor="hand2" if rows else "")
        self.redraw()

    def draw(self) -> None:
        colours, names = look.colours, [Path(folder.path).name for folder, _ in self._rows]
        widest = max((look.width_of(name, "body") for name in names), default=0)
        facts_at = min(widest, self.width // 3) + look.m
        figure, bar = look.px(44), look.px(48)
        for place, (folder, share) in enumerate(self._rows):
            y, end = self._margin + place * self._pitch + self._pitch // 2, self.width
            self.write(0, y, names[place], "body", facts_at - look.s, anchor="w", fill=colours.text)
            if share:
                self.write(end, y, _percent(share.share), anchor="e", fill=colours.text)
                end -= figure + bar
                top, bottom = y - look.px(2), y + look.px(2)
                self.block(end, top, end + bar, bottom, colours.line)
                self.block(end, top, end + round(bar * share.share), bottom, colours.accent)
            room = max(1, end - facts_at - look.s)
            self.write(facts_at, y, folder_facts(folder, share), room=room, anchor="w")
        if not self._rows:
            text = "None chosen yet" if self._shell.form.needs_pictures else "None needed"
            self.write(0, self.height / 2, text, "body", anchor="w")

    def on_click(self, event: tk.Event) -> None:
        if folder := self._folder_at(event):
            ask_options(self._shell, folder)

    def on_wheel(self, pixels: int, across: bool) -> None:
        self._area.on_wheel(pixels, across)

    def _items(self, event: tk.Event) -> MenuItems:
        folder = self._folder_at(event)
        return items_of_folder(self._shell, folder) if folder else []

    def _folder_at(self, event: tk.Event) -> FolderForm | None:
        place = (event.y - self._margin) // self._pitch
        return self._rows[place][0] if 0 <= place < len(self._rows) else None


def _percent(share: float) -> str:
    return "< 1 %" if 0 < share < 0.01 else words.percent(share)
