"""The thumbnail grid, and the histogram of pictures per bucket."""

import math
import tkinter as tk
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from impasto.dataset.media.pictures import Size
from impasto.gui.state.gallery import Entry, Gallery, Key, Selection
from impasto.gui.state.window_state import window_state
from impasto.gui.style import look
from impasto.gui.widgets.drawing import Drawing, ScrollingCanvas
from impasto.gui.widgets.pictures import Tile, Tiles
from impasto.gui.widgets.scrolling import CONTROL, SHIFT


class PictureGrid(ScrollingCanvas):
    def __init__(self, parent: tk.Misc, selected: Callable[[], None]) -> None:
        super().__init__(parent)
        self._tiles, self._selected = Tiles(self), selected
        self.gallery, self.while_empty = Gallery(), ""
        self.shown: list[int] = []  # Indices into the gallery.
        self._copies: Mapping[int, int] = {}
        self._selection = Selection()
        self.canvas.configure(takefocus=True)
        self.canvas.bind("<<SelectAll>>", self._select_all)
        for key in ("Left", "Right", "Up", "Down", "Prior", "Next", "Home", "End"):
            self.canvas.bind(f"<{key}>", partial(self._press, key))

    @property
    def current(self) -> Entry | None:
        position = self._selection.current
        return None if position is None else self.gallery.entries[self.shown[position]]

    @property
    def position(self) -> int | None:
        """The current picture's place in `shown`."""
        return self._selection.current

    def is_chosen(self, position: int) -> bool:
        return position in self._selection.chosen

    @property
    def chosen(self) -> list[Entry]:
        return [self.gallery.entries[self.shown[at]] for at in sorted(self._selection.chosen)]

    def show(
        self, gallery: Gallery, shown: list[int], while_empty: str, copies: Mapping[int, int]
    ) -> None:
        """Show these pictures, keeping the current one. A rescan keeps the whole selection."""
        current, is_read_again = self.current, gallery is not self.gallery
        were_chosen = self.chosen if is_read_again else []
        paths = {entry.path for entry in (current, *were_chosen) if entry}
        self.gallery, self.shown, self.while_empty = gallery, shown, while_empty
        self._copies, self._selection = copies, Selection()
        # Paths are compared first, since a key for each of 30,000 entries would be slow.
        entries = (gallery.entries[index] for index in shown)
        candidates = {at: entry for at, entry in enumerate(entries) if entry.path in paths}
        positions = {entry.key: at for at, entry in candidates.items()}
        position = positions.get(current.key) if current else None
        if current and position is None:  # It may have been cropped or cut, or made whole again.
            same_file = (at for at, entry in candidates.items() if entry.file == current.file)
            position = next(same_file, None)
        if is_read_again and position is not None:
            self._selection.move_to(position)
            keys = positions.keys() & {entry.key for entry in were_chosen}
            self._selection.chosen |= {positions[key] for key in keys}
        elif shown:
            self._move_to(position or 0)
        self._changed()

    def move_by(self, distance: int, extend: bool = False) -> None:
        if self._selection.current is not None:
            position = max(0, min(self._selection.current + distance, len(self.shown) - 1))
            self._move_to(position, extend)
            self._changed()

    def select(self, position: int, extend: bool = False, toggle: bool = False) -> None:
        self._move_to(position, extend, toggle)
        self._changed()

    def go_to(self, key: Key) -> None:
        if (index := self.gallery.index_of(key)) in self.shown:
            self.select(self.shown.index(index))

    def next_file(self, is_wanted: Callable[[Entry], bool]) -> int | None:
        """Return the position of the next wanted entry that is of another file than the current."""
        if (current := self.current) is None:
            return None
        for position in range(self._selection.current or 0, len(self.shown)):
            entry = self.gallery.entries[self.shown[position]]
            if entry.file != current.file and is_wanted(entry):
                return position
        return None

    def tile(self, entry: Entry, side: int) -> Tile:
        shape, is_dimmed = self.gallery.trained_shape(entry), bool(entry.problem)
        return Tile(entry.file, entry.digest, (side, side), shape, is_dimmed, entry.part)

    def _move_to(self, position: int, extend: bool = False, toggle: bool = False) -> None:
        self._selection.move_to(position, extend=extend, toggle=toggle)
        columns, _, height = self._cells()
        self.keep_in_view(position // columns * height, height)

    def _changed(self) -> None:
        self.redraw()
        self._selected()

    def draw(self) -> None:
        columns, width, height = self._cells()
        self.set_extent(self.width, math.ceil(len(self.shown) / columns) * height)
        first, last = self.top // height, (self.top + self.height) // height
        for position in range(first * columns, min(len(self.shown), (last + 1) * columns)):
            row, column = divmod(position, columns)
            is_chosen = position in self._selection.chosen
            x, y = column * width, row * height - self.top
            self._draw_one(self.shown[position], x, y, width, is_chosen)
        if not self.shown:
            style: dict[str, Any] = {"anchor": "center", "justify": "center", "width": self.width}
            self.write(self.width / 2, self.height / 3, self.while_empty, "body", **style)
        self._tiles.load_missing()

    def _cells(self) -> tuple[int, int, int]:
        """Return the number of columns, and the width and the height of a cell."""
        columns = max(1, self.width // look.px(window_state().thumbnail_size))
        width = max(look.px(64), self.width // columns // 2 * 2)
        return columns, width, width + look.px(20)

    def _draw_one(self, index: int, x: int, y: int, cell: int, is_chosen: bool) -> None:
        entry, colours, inset = self.gallery.entries[index], look.colours, look.px(5)
        side = cell - 2 * inset
        if entry.size:
            self.paste(x + inset, y + inset, self._tiles.get(self.tile(entry, side)))
        else:
            self.paste(x + inset, y + inset, look.plate((side, side), colours.bad_soft, self.paper))
            cross = look.icon("close", colours.bad, 28)
            self.canvas.create_image(x + cell // 2, y + cell // 2, image=cross)
        if is_chosen:
            self.paste(x, y, look.ring(cell, look.radius + inset))
        left, right = x + 2 * inset, x + cell - 2 * inset
        top, bottom = y + 2 * inset, y + cell - 2 * inset - look.px(20)
        copy = "Copy" if index in self._copies and not entry.problem else ""
        mask = "Mask" if entry.mask and not entry.problem else ""
        if side >= look.px(112) or not (entry.left_out or copy):
            self.badge(left, top, self._side_of_split(entry))
        self.badge(right, top, "Left out" if entry.left_out else copy, ends_at_x=True)
        loss = self.gallery.losses.label(entry) if window_state().picture_order == "loss" else ""
        self.badge(left, bottom, loss or _kind(entry))
        self.badge(right, bottom, mask, ends_at_x=True)
        label, ink = self._label(index, is_chosen)
        self.write(x + inset, y + cell + 1, label, room=side, fill=ink)

    def _label(self, index: int, is_chosen: bool) -> tuple[str, str]:
        """Return the text below a picture, and its colour."""
        entry, colours = self.gallery.entries[index], look.colours
        if entry.left_out:
            return entry.location.name, colours.muted
        if entry.problem:
            return f"Skipped: {entry.location.name}", colours.bad
        if index in self._copies:
            return f"of {self.gallery.entries[self._copies[index]].location.name}", colours.muted
        if self._copies:
            return entry.location.name, colours.text
        if entry.caption:
            return entry.caption, colours.text if is_chosen else colours.muted
        return "No caption", colours.accent_text

    def _side_of_split(self, entry: Entry) -> str:
        if self.gallery.is_held_out(entry):
            return "Held out"
        is_always_trained = entry.split_choice == "always_train" and entry.can_be_held_out
        # This badge is too wide to fit beside the "Copy" badge.
        return "Always trained" if is_always_trained and not self._copies else ""

    def resize_cells(self, size: int) -> None:
        window_state().thumbnail_size = size
        columns, _, height = self._cells()
        self.scroll_to((self._selection.current or 0) // columns * height)

    def position_at(self, event: tk.Event) -> int | None:
        columns, width, height = self._cells()
        position = (event.y + self.top) // height * columns + event.x // width
        return position if event.x // width < columns and position < len(self.shown) else None

    def select_for_menu(self, position: int | None) -> bool:
        """Make the picture under a right click the current one, and return whether there is one."""
        if position is None:
            return False
        self.canvas.focus_set()
        if position in self._selection.chosen:
            self._selection.current = position
        else:
            self._move_to(position)
        self._changed()
        return True

    def on_click(self, event: tk.Event) -> None:
        if (position := self.position_at(event)) is not None:
            keys = int(event.state)
            self.select(position, bool(keys & SHIFT), bool(keys & CONTROL))

    def _press(self, key: str, event: tk.Event) -> None:
        columns, _, height = self._cells()
        page, everything = columns * max(1, self.height // height), len(self.shown)
        forward = {"Right": 1, "Down": columns, "Next": page, "End": everything}
        back = {"Left": -1, "Up": -columns, "Prior": -page, "Home": -everything}
        self.move_by((forward | back)[key], extend=bool(int(event.state) & SHIFT))

    def _select_all(self, _: object) -> None:
        self._selection.chosen = set(range(len(self.shown)))
        self._changed()


def _kind(entry: Entry) -> str:
    if entry.timing:
        return f"{entry.timing.seconds:.1f} s"
    crop = "Crop" if entry.part else ""
    return "Pair" if entry.before else "Class" if entry.is_prior else crop


class Histogram(Drawing):
    def __init__(self, parent: tk.Misc) -> None:
        super().__init__(parent, look.px(64))
        self._buckets: dict[Size, int] = {}

    def show(self, buckets: dict[Size, int]) -> None:
        self._buckets = buckets
        self.redraw()

    def draw(self) -> None:
        if not self._buckets:
            return
        label = look.width_of("1024 \N{MULTIPLICATION SIGN} 1024", "small")
        pitch = min(label + look.l, self.width // len(self._buckets))
        is_tight = pitch < label + look.xs
        line = look.px(15)
        floor = self.height - line * (2 if is_tight else 1) - look.px(2)
        most, half = max(self._buckets.values()), min(look.px(22), pitch // 2 - look.px(2))
        for index, ((width, height), count) in enumerate(self._buckets.items()):
            x = index * pitch + pitch // 2
            top = floor - max(look.px(2), (floor - line) * count // most)
            self.block(x - half, top, x + half, floor, look.colours.accent)
            self.write(x, top, f"{count:,}", anchor="s", fill=look.colours.text)
            if pitch >= look.px(30) or index % 2 == 0:
                between = "\n" if is_tight else " \N{MULTIPLICATION SIGN} "
                self.write(x, self.height, f"{width}{between}{height}", anchor="s")
