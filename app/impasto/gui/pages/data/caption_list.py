"""The proofreading list: pictures beside their whole captions, the current one editable."""

import functools
import math
import tkinter as tk

from impasto.gui.pages.data.caption_editor import CaptionEditor
from impasto.gui.pages.data.grid import PictureGrid
from impasto.gui.state.gallery import Entry
from impasto.gui.style import look
from impasto.gui.widgets.drawing import ScrollingCanvas
from impasto.gui.widgets.layout import on_key
from impasto.gui.widgets.pictures import Tiles
from impasto.gui.widgets.scrolling import CONTROL, SHIFT
from impasto_system.text import valid_unicode

# No text encoder reads as much. The editor holds the rest.
_MOST_CHARACTERS = 5000


class CaptionList(ScrollingCanvas):
    """Another view of the grid's pictures and of its selection.

    Only the rows in sight are measured. So `top` counts each row as one `_pitch`, however tall.
    """

    def __init__(self, parent: tk.Misc, grid: PictureGrid, editor: CaptionEditor) -> None:
        super().__init__(parent)
        self._grid, self._editor, self._tiles = grid, editor, Tiles(self)
        self._side = look.px(104)
        self._pitch = self._side + 2 * look.s
        self._text_height = functools.lru_cache(256)(self._measure)
        # Where each row in sight ends, by its position.
        self._bottoms: dict[int, int] = {}
        self._followed: object = None
        self._must_reveal = False
        self.lines = editor.another_field(self.canvas, self._reveal)
        # customtkinter would give the focus to what is clicked.
        self.canvas.bind("<Button-1>", lambda _: "break", add=True)
        on_key(self.lines.text, "<Up>", functools.partial(self._step, -1))
        on_key(self.lines.text, "<Down>", functools.partial(self._step, 1))

    def follow_grid(self) -> None:
        current = self._grid.current
        if (now := (self._grid.position, current and current.key)) != self._followed:
            self._followed, self._must_reveal = now, True
        self.redraw()

    def draw(self) -> None:
        count, current = len(self._grid.shown), self._grid.position
        # Out of sight, the field stays placed, and so keeps the keyboard.
        field = {"x": self._left, "y": self.height, "width": self.width - self._left - look.s}
        if self._must_reveal and current is not None:
            lowest = self._moved((current + 1) * self._pitch, -self.height)
            self.top, self._must_reveal = min(current * self._pitch, max(self.top, lowest)), False
        self.set_extent(self.width, self._moved(count * self._pitch, -self.height) + self.height)
        position, share = divmod(self.top, self._pitch)
        y = -share * self._height(position) // self._pitch if count else 0
        self._bottoms = {}
        while position < count and y < self.height:
            height = self._height(position)
            self._draw_row(position, y, height)
            if position == current and not self._entry(position).problem:
                field |= {"y": y + look.px(28), "height": height - look.px(28) - look.s}
            y = self._bottoms[position] = y + height
            position += 1
        self.lines.place(field)
        if not count:
            self.write_in_middle(self._grid.while_empty)
        self._tiles.load_missing()

    def on_wheel(self, pixels: int, across: bool) -> None:
        self.scroll_to(self._moved(self.top, pixels))

    def position_at(self, event: tk.Event) -> int | None:
        return next((at for at, bottom in self._bottoms.items() if event.y < bottom), None)

    def on_click(self, event: tk.Event) -> None:
        if (position := self.position_at(event)) is None:
            return
        keys, text = int(event.state), self.lines.text
        self._grid.select(position, bool(keys & SHIFT), bool(keys & CONTROL))
        self.update_idletasks()
        text.focus_set()
        x, y = event.x_root - text.winfo_rootx(), event.y_root - text.winfo_rooty()
        text.mark_set("insert", f"@{x},{y}" if x >= 0 else "end")

    @property
    def _left(self) -> int:
        return self._side + 2 * look.s

    @property
    def _text_width(self) -> int:
        # As wide as the field's text, so that the lines break alike.
        return self.width - self._left - look.s - look.px(26)

    def _entry(self, position: int) -> Entry:
        return self._grid.gallery.entries[self._grid.shown[position]]

    def _text(self, entry: Entry) -> str:
        return (entry.problem or self._editor.edits.text_of(entry))[:_MOST_CHARACTERS]

    def _measure(self, text: str, width: int) -> int:
        item = self.write(0, 0, text, "body", width=width)
        *_, height = self.canvas.bbox(item)
        self.canvas.delete(item)
        return height

    def _height(self, position: int) -> int:
        text = self._text_height(valid_unicode(self._text(self._entry(position))), self._text_width)
        # The field's lines are an eighth further apart, and it has a margin.
        return max(self._pitch, text * 9 // 8 + look.px(56))

    def _moved(self, top: int, pixels: float) -> int:
        """Return the `top` that lies so many pixels further down."""
        if not (count := len(self._grid.shown)):
            return 0
        row = min(top // self._pitch, count - 1)
        pixels += (top / self._pitch - row) * self._height(row)
        while pixels < 0 and row > 0:
            row -= 1
            pixels += self._height(row)
        while pixels >= self._height(row) and row < count - 1:
            pixels -= self._height(row)
            row += 1
        return max(0, math.ceil((row + pixels / self._height(row)) * self._pitch))

    def _draw_row(self, position: int, y: int, height: int) -> None:
        entry, colours, x = self._entry(position), look.colours, self._left + look.px(10)
        if self._grid.is_chosen(position):
            self.block(0, y + look.s, look.px(3), y + height - look.s, colours.accent)
        if entry.size:
            self.paste(look.s, y + look.s, self._tiles.get(self._grid.tile(entry, self._side)))
        loss = self._grid.gallery.losses.label(entry)
        room = self._text_width - look.width_of(loss, "small") - look.m
        self.write(x, y + look.s, entry.name, room=room)
        self.write(self.width - look.m, y + look.s, loss, anchor="ne")
        text, ink = self._text(entry), colours.text
        if entry.problem:
            ink = colours.muted if entry.left_out else colours.bad
        elif not text:
            text, ink = "No caption", colours.accent_text
        self.write(x, y + look.px(28) + look.s, text, "body", width=self._text_width, fill=ink)

    def _reveal(self) -> None:
        self._must_reveal = True
        self.redraw()

    def _step(self, distance: int) -> str | None:
        """Go to the next row or the one before, from a caption's last line or its first."""
        text = self.lines.text
        edge = "end - 1 chars display linestart" if distance > 0 else "1.0"
        if text.compare("insert display linestart", "!=", edge):
            return None
        self._grid.move_by(distance)
        return "break"
