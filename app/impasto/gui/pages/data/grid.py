"""The thumbnails. Only the rows that can be seen are drawn."""

import tkinter as tk
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from impasto.gui import words
from impasto.gui.jobs import Jobs
from impasto.gui.state.gallery import Entry, Gallery, Selection
from impasto.gui.style import look
from impasto.gui.widgets.pictures import Tile, Tiles
from impasto.gui.widgets.scrolling import CONTROL, SHIFT, LongDrawing

_SMALLEST_CELL = 128


def _kind(entry: Entry) -> str:
    if entry.timing:
        return f"{entry.timing.seconds:.1f} s"
    return "Pair" if entry.before else "Prior" if entry.is_prior else ""


class PictureGrid(LongDrawing):
    def __init__(self, parent: tk.Misc, jobs: Jobs, selected: Callable[[], None]) -> None:
        super().__init__(parent)
        self._tiles, self._selected = Tiles(self, jobs, self.redraw), selected
        self._gallery, self._while_empty = Gallery(), ""
        self._shown: list[int] = []
        self._copies: Mapping[int, int] = {}
        self._selection = Selection()
        self.canvas.configure(takefocus=True)
        self.canvas.bind("<Button-1>", self._click)
        self.canvas.bind("<<SelectAll>>", self._select_all)
        for key in ("Left", "Right", "Up", "Down", "Prior", "Next", "Home", "End"):
            self.canvas.bind(f"<{key}>", partial(self._press, key))

    @property
    def current(self) -> int | None:
        """An index into the gallery, as are those in `chosen`."""
        position = self._selection.current
        return None if position is None else self._shown[position]

    @property
    def chosen(self) -> list[int]:
        return [self._shown[position] for position in sorted(self._selection.chosen)]

    def show(
        self,
        gallery: Gallery,
        shown: list[int],
        while_empty: str,
        copies: Mapping[int, int] | None = None,
    ) -> None:
        """The current picture stays current. In a gallery that was read again, all stays chosen."""
        old, current, chosen = self._gallery.entries, self.current, self.chosen
        is_read_again = gallery is not self._gallery
        self._gallery, self._shown, self._while_empty = gallery, shown, while_empty
        self._copies, self._selection = copies or {}, Selection()
        if not shown:
            self.redraw()
            self._selected()
            return
        keys = [gallery.entries[index][:2] for index in shown]
        was_at = None if current is None else old[current].key
        position = keys.index(was_at) if was_at in keys else 0
        if is_read_again and was_at in keys:
            were_chosen = {old[index][:2] for index in chosen}
            self._selection.move_to(position)
            self._selection.chosen |= {at for at, key in enumerate(keys) if key in were_chosen}
            self.redraw()
            self._selected()
        else:
            self.move_to(position)

    def move_by(self, distance: int, extend: bool = False) -> None:
        if self._selection.current is not None:
            position = max(0, min(self._selection.current + distance, len(self._shown) - 1))
            self.move_to(position, extend)

    def move_to(self, position: int, extend: bool = False, toggle: bool = False) -> None:
        self._selection.move_to(position, extend=extend, toggle=toggle)
        columns, _, height = self._cells()
        self.keep_in_view(position // columns * height, height)
        self._selected()

    def draw(self) -> None:
        columns, width, height = self._cells()
        self.set_extent(self.width, -(-len(self._shown) // columns) * height)
        first, last = self.top // height, (self.top + self.height) // height
        for position in range(first * columns, min(len(self._shown), (last + 1) * columns)):
            row, column = divmod(position, columns)
            is_chosen = position in self._selection.chosen
            x, y = column * width, row * height - self.top
            self._draw_one(self._shown[position], x, y, width, is_chosen)
        if not self._shown:
            style = {"anchor": "center", "justify": "center", "font": look.font("body")}
            self.write(
                self.width / 2, self.height / 3, self._while_empty, width=self.width, **style
            )
        self._tiles.load_missing()

    def _cells(self) -> tuple[int, int, int]:
        """Columns, and the width and height of a cell."""
        columns = max(1, self.width // look.px(_SMALLEST_CELL))
        width = max(look.px(64), self.width // columns // 2 * 2)
        return columns, width, width + look.px(20)

    def _draw_one(self, index: int, x: int, y: int, cell: int, is_chosen: bool) -> None:
        entry, colours, inset = self._gallery.entries[index], look.colours, look.px(5)
        side = cell - 2 * inset
        if entry.size:
            picture = self._tiles.get(Tile(entry.file, entry.digest, (side, side)))
        else:
            picture = look.plate((side, side), colours.bad_soft, self.paper)
        self.canvas.create_image(x + inset, y + inset, image=picture, anchor="nw")
        if is_chosen:
            self.canvas.create_image(x, y, image=look.ring(cell, look.radius + inset), anchor="nw")
        name = words.showable(entry.path.rpartition("/")[2])
        if entry.left_out:
            self.badge(x + cell - 2 * inset, y + 2 * inset, "Left out", ends_at_x=True)
            label, ink = name, colours.muted
        elif entry.problem:
            label, ink = f"Skipped: {name}", colours.bad
        elif index in self._copies:
            kept = self._gallery.entries[self._copies[index]].path.rpartition("/")[2]
            self.badge(x + cell - 2 * inset, y + 2 * inset, "Copy", ends_at_x=True)
            label, ink = f"of {words.showable(kept)}", colours.muted
        elif self._copies:
            label, ink = name, colours.text
        elif entry.caption:
            label, ink = entry.caption, colours.text if is_chosen else colours.muted
        else:
            label, ink = "No caption", colours.accent_text
        self._mark_split(entry, x + 2 * inset, y + 2 * inset)
        self._mark(entry, x + 2 * inset, x + cell - 2 * inset, y + cell - 2 * inset - look.px(20))
        if not entry.size:
            cross = look.icon("close", colours.bad, 28)
            self.canvas.create_image(x + cell // 2, y + cell // 2, image=cross)
        self.write(x + inset, y + cell + 1, look.shortened(label, "small", side), fill=ink)

    def _mark_split(self, entry: Entry, left: int, top: int) -> None:
        if self._gallery.is_held_out(entry):
            self.badge(left, top, "Held out")
        # It is too long to stand beside "Copy".
        elif entry.split_choice == "always_train" and entry.can_be_held_out and not self._copies:
            self.badge(left, top, "Always trained")

    def _mark(self, entry: Entry, left: int, right: int, top: int) -> None:
        if entry.mask_place and not entry.problem:
            self.badge(right, top, "Mask", ends_at_x=True)
        if kind := _kind(entry):
            self.badge(left, top, kind)

    def _click(self, event: "tk.Event[Any]") -> None:
        columns, width, height = self._cells()
        position = (event.y + self.top) // height * columns + event.x // width
        if event.x // width < columns and position < len(self._shown):
            keys = int(event.state)
            self.move_to(position, bool(keys & SHIFT), bool(keys & CONTROL))

    def _press(self, key: str, event: "tk.Event[Any]") -> None:
        columns, _, height = self._cells()
        page, everything = columns * max(1, self.height // height), len(self._shown)
        forward = {"Right": 1, "Down": columns, "Next": page, "End": everything}
        back = {"Left": -1, "Up": -columns, "Prior": -page, "Home": -everything}
        self.move_by((forward | back)[key], extend=bool(int(event.state) & SHIFT))

    def _select_all(self, _: object) -> None:
        self._selection.chosen = set(range(len(self._shown)))
        self.redraw()
        self._selected()
