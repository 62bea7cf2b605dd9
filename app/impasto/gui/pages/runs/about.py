"""What a run was: its main facts, notes and changes, beside its pictures or all its settings."""

import tkinter as tk
from collections.abc import Callable
from functools import partial

from impasto.gui.jobs import SingleJob
from impasto.gui.pages.runs.editing import ask_for_notes
from impasto.gui.shell import Shell
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Field, Tabs
from impasto.gui.widgets.drawing import RowList, ScrollingCanvas, visible
from impasto.gui.widgets.layout import (
    Box,
    Slot,
    at_bottom,
    at_left,
    fill,
    in_grid,
    show_if,
    stack,
    stretch,
)
from impasto.gui.widgets.pictures import Tile, Tiles
from impasto.gui.widgets.scrolling import ScrollArea
from impasto.gui.widgets.text import Card, Problem, Text, hint
from impasto.runs.description import (
    Description,
    UsedPicture,
    change_sentence,
    describe,
    one_line,
    title_of,
)
from impasto.runs.folder import RunFolder
from impasto.settings.fields import form_fields, search_fields

_NO_LIST = "This run kept no list of its pictures."
_HINTS = {
    "pictures": "Click a picture for the caption that it was trained with.",
    "settings": "Click a setting for what it does.",
}
_LONGEST_HINT, _MOST_CHANGES = 400, 30


class _Pictures(ScrollingCanvas):
    def __init__(self, parent: tk.Misc, clicked: Callable[[UsedPicture], None]) -> None:
        super().__init__(parent)
        self._tiles, self._clicked = Tiles(self), clicked
        self._pictures: list[UsedPicture] = []
        self._while_empty = ""

    def show(self, pictures: list[UsedPicture] | None) -> None:
        self._pictures, self._while_empty = pictures or [], _NO_LIST
        self.redraw()

    def _grid(self) -> tuple[int, int]:
        """Return the number of columns, and the distance between two."""
        columns = max(1, self.width // look.px(96))
        return columns, (self.width + look.s) // columns // look.xs * look.xs

    def draw(self) -> None:
        columns, pitch = self._grid()
        starts, size = range(0, len(self._pictures), columns), (pitch - look.s,) * 2
        self.set_extent(self.width, len(starts) * pitch)
        for y, start in visible(starts, self.top, self.height, pitch):
            for column, each in enumerate(self._pictures[start : start + columns]):
                picture = (
                    self._tiles.get(
                        Tile(each.file, each.record.digest, size, part=each.record.part)
                    )
                    if each.file
                    else look.plate(size, look.colours.raised, self.paper)
                )
                self.paste(column * pitch, y, picture)
                role = each.record.role.capitalize() if each.file else "Gone"
                self.badge(column * pitch + look.xs, y + look.xs, role)
        if not self._pictures:
            self.write_in_middle(self._while_empty)
        self._tiles.load_missing()

    def on_click(self, event: tk.Event) -> None:
        columns, pitch = self._grid()
        index = (event.y + self.top) // pitch * columns + event.x // pitch
        if event.x < columns * pitch and index < len(self._pictures):
            self._clicked(self._pictures[index])


class _Settings(RowList[tuple[str, str]]):
    def draw_row(self, row: tuple[str, str], middle: int) -> None:
        (key, text), half = row, self.width // 2
        self.write(0, middle, title_of(key), "body", half - look.s, anchor="w")
        self.write(half, middle, one_line(text), "body", half, anchor="w", fill=look.colours.text)


class About(Box):
    def __init__(self, parent: tk.Misc, shell: Shell, run: RunFolder) -> None:
        super().__init__(parent)
        self._shell, self._run, self._reading = shell, run, SingleJob(self)
        self._version: object = None
        self._texts: dict[str, str] = {}
        self.share_width(1, 1)
        self.rowconfigure(0, weight=1)
        left = in_grid(Card(self, pad=look.m), 0, padx=(0, look.m))
        area = fill(ScrollArea(left.body, width=1, height=1))
        self._problem, self._facts = stack(Problem(area.body)), stack(Slot(area.body))
        right = in_grid(Card(self, pad=look.m), 0, 1).body
        top = stack(Box(right), below=look.s)
        titles = {"pictures": "Pictures", "settings": "Settings"}
        at_left(Tabs(top, titles, "pictures", self._switch))
        self._search = stretch(Field(top, "Find a setting", self._find, width=60), look.s)
        self._hint = at_bottom(hint(right), look.s)
        self._pictures = fill(_Pictures(right, self._explain_picture))
        self._settings = fill(_Settings(right, self._explain_setting))
        self._switch("pictures")

    def show(self, version: object) -> None:
        """Read the run again, if `version` is not the last one."""
        if version != self._version:
            self._version = version
            self._reading.run(lambda _: describe(self._run), self._took, failed=self._problem.set)

    def _took(self, about: Description) -> None:
        self._problem.set(next(iter(about.problems), None))
        self._texts = about.settings
        self._find(self._search.get())
        self._pictures.show(about.pictures)
        changes = "\n".join(map(change_sentence, about.changes[-_MOST_CHANGES:]))
        rows = about.facts | {"Changes": changes, "Notes": about.notes}
        if not self._facts.renew(rows):
            return
        table = stack(Box(self._facts))
        table.columnconfigure(1, weight=1)
        for row, (title, text) in enumerate(each for each in rows.items() if each[1]):
            in_grid(hint(table, title, "body", "whole"), row, 0, "nw", padx=(0, look.m))
            in_grid(Text(table, text, fit="wrap"), row, 1, "new", pady=(0, look.s))
        edit = partial(ask_for_notes, self._shell, self._run)
        title = "Edit the notes" if about.notes else "Add a note"
        stack(Button(self._facts, title, edit, icon="edit"), wide=False)

    def _switch(self, tab: str) -> None:
        show_if(self._pictures, tab == "pictures")
        show_if(self._settings, tab == "settings")
        show_if(self._search, tab == "settings")
        self._hint.set(_HINTS[tab])

    def _find(self, search: str) -> None:
        keys = (field.key for field in search_fields(search))
        rows = [(key, self._texts[key]) for key in keys if key in self._texts]
        self._settings.show(rows, None, "No setting matches.")

    def _explain_picture(self, picture: UsedPicture) -> None:
        self._hint.set(picture.record.described[:_LONGEST_HINT])

    def _explain_setting(self, row: tuple[str, str]) -> None:
        key, text = row
        self._hint.set(
            f"{key} = {one_line(text)[:_LONGEST_HINT]}\n{form_fields()[key].explanation}"
        )
