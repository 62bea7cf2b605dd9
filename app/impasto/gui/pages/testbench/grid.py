"""The bench's pictures: all in a grid, or one at full size."""

import tkinter as tk
from collections.abc import Callable, Iterable
from functools import partial

from impasto.dataset.media.pictures import Size
from impasto.gui import desktop
from impasto.gui.jobs import Timer
from impasto.gui.state.sheet import Sheet, Spot, heading
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Buttons, Command
from impasto.gui.widgets.drawing import Drawing, ScrollingCanvas, visible
from impasto.gui.widgets.layout import Box, Slot, at_left, at_right, fill, on_key, stack, stretch
from impasto.gui.widgets.menus import Item, MenuItems, on_right_click
from impasto.gui.widgets.pictures import Tile, Tiles
from impasto.gui.widgets.text import Text, hint

# Returns the buttons that lie on a picture.
ButtonsOf = Callable[[Spot], Buttons]
MenuOf = Callable[[Spot], MenuItems]
Area = tuple[int, int, int, int]
_ICONS = {
    "Keep": "star",
    "Stop keeping": "star",
    "Export": "export",
    "Play": "play",
    "Open folder": "folder",
}


def _fitted(size: Size, box: Size) -> Size:
    scale = min(box[0] / size[0], box[1] / size[1])
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


class PictureGrid(ScrollingCanvas):
    """The picture under the pointer shows its buttons."""

    def __init__(
        self,
        parent: tk.Misc,
        buttons_of: ButtonsOf,
        menu_of: MenuOf,
        enlarge: Callable[[int, int], object],
    ) -> None:
        super().__init__(parent, wide=True)
        self._tiles, self._buttons_of, self._enlarge = Tiles(self), buttons_of, enlarge
        self._menu_of = menu_of
        self._heading, self._caption = look.px(42), look.px(22)
        self._sheet: Sheet | None = None
        self._pointer = -1, -1
        self._hovered: Area | None = None
        # The row and column of each picture in the last drawing, and what each button does.
        self._pictures: dict[Area, tuple[int, int]] = {}
        self._buttons: dict[Area, Command] = {}
        self.canvas.bind("<Motion>", lambda event: self._point_at(event.x, event.y))
        self.canvas.bind("<Enter>", lambda event: self._point_at(event.x, event.y))
        on_right_click(self.canvas, self._menu)
        on_key(self.canvas, "<Leave>", partial(self._point_at, -1, -1))

    def show(self, sheet: Sheet) -> None:
        self._sheet = sheet
        self.redraw()

    def draw(self) -> None:
        self._pictures, self._buttons = {}, {}
        if not (sheet := self._sheet):
            return
        box, first = self._box(sheet), sheet.rows[0]
        across, down = box[0] + look.s, self._caption + box[1] + look.m
        self.set_extent(across * len(first) - look.s, self._heading + down * len(sheet.rows))
        columns = visible(range(len(first)), self.left, self.width, across)
        for y, row in visible(range(len(sheet.rows)), self.top, self.height - self._heading, down):
            top = self._heading + y
            self.write(0, top, sheet.rows[row][0].caption, room=self.width)
            for x, column in columns:
                self._draw_spot(sheet, row, column, (x, top + self._caption), box)
        self.block(0, 0, self.width, self._heading, self.paper)
        for x, column in columns:
            variant = first[column].variant
            title, detail = heading(variant)
            is_kept = variant and sheet.is_kept(variant)
            self.write(x, 0, title, "strong", box[0], fill=look.colours.text)
            ink = look.colours.good if is_kept else look.colours.muted
            self.write(x, look.px(19), detail, room=box[0], fill=ink)
        self._tiles.load_missing()

    def on_click(self, event: tk.Event) -> None:
        # A window manager's grab sends <Leave> just before a click, which takes the buttons away.
        self._point_at(event.x, event.y)
        self.update_idletasks()
        if area := self._area_at(self._buttons, event.x, event.y):
            self._buttons[area]()
        elif area := self._area_at(self._pictures, event.x, event.y):
            self._enlarge(*self._pictures[area])

    def _menu(self, event: tk.Event) -> MenuItems:
        if not (self._sheet and (area := self._area_at(self._pictures, event.x, event.y))):
            return []
        row, column = self._pictures[area]
        enlarge = Item("Enlarge", partial(self._enlarge, row, column), "enlarge")
        return [enlarge, None, *self._menu_of(self._sheet.rows[row][column])]

    def _draw_spot(self, sheet: Sheet, row: int, column: int, at: Size, box: Size) -> None:
        spot, (left, top) = sheet.rows[row][column], at
        width, height = size = _fitted(spot.size, box)
        if spot.file not in sheet.present:
            self.block(left, top, left + width, top + height, look.colours.card)
            return
        self.paste(left, top, self._tiles.get(Tile(spot.file, None, size, part=spot.part)))
        area = left, top, left + width, top + height
        self._pictures[area] = row, column
        if spot.variant and sheet.is_kept(spot.variant):
            self.badge(left + width - look.xs, top + look.xs, "Kept", ends_at_x=True)
        self.badge(left + look.xs, top + look.xs, "Clip" if spot.clip else "")
        if self._area_at([area], *self._pointer):
            # The view's edge may cut the picture.
            x, y = max(0, left) + look.xs, min(self.height, top + height) - look.xs
            self._draw_buttons(self._buttons_of(spot), x, y)

    def _draw_buttons(self, buttons: Buttons, left: int, bottom: int) -> None:
        for title, command in buttons.items():
            right, top = left + look.width_of(title, "small") + look.m, bottom - look.px(26)
            self.block(left, top, right, bottom, look.colours.accent)
            middle = (left + right) / 2, (top + bottom) / 2
            self.write(*middle, title, anchor="center", fill=look.colours.on_accent)
            self._buttons[left, top, right, bottom] = command
            left = right + look.xs

    def _box(self, sheet: Sheet) -> Size:
        """Return the room of one picture: as large as lets all columns, and a row, be seen."""
        shape = max(cell.size[1] / cell.size[0] for cell in sheet.columns[0].cells)
        fitting = (self.width + look.s) // len(sheet.rows[0]) - look.s
        one_row = int((self.height - self._heading - self._caption - look.m) / shape)
        width = max(look.px(136), min(fitting, one_row)) // look.xs * look.xs
        return width, max(look.px(56), round(width * shape))

    def _area_at(self, areas: Iterable[Area], x: int, y: int) -> Area | None:
        inside = (a for a in areas if a[0] <= x < a[2] and max(a[1], self._heading) <= y < a[3])
        return next(inside, None)

    def _point_at(self, x: int, y: int) -> None:
        self._pointer, hovered = (x, y), self._area_at(self._pictures, x, y)
        if hovered != self._hovered:
            self._hovered = hovered
            self.canvas.configure(cursor="hand2" if hovered else "")
            self.redraw()


class _Picture(Drawing):
    def __init__(self, parent: tk.Misc) -> None:
        super().__init__(parent)
        self._tiles = Tiles(self)
        self.spot: Spot | None = None

    def draw(self) -> None:
        if self.spot is None:
            self.write_in_middle("This one has not been generated yet.")
            return
        size = _fitted(self.spot.size, (self.width, self.height))
        self.paste_in_middle(self._tiles.get(Tile(self.spot.file, None, size, part=self.spot.part)))
        self._tiles.load_missing()


class CloseUp(Box):
    """An overlay on `parent` with one picture. The arrow keys go to its neighbours."""

    def __init__(
        self,
        parent: tk.Misc,
        sheet: Sheet,
        buttons_of: ButtonsOf,
        menu_of: MenuOf,
        row: int,
        column: int,
    ) -> None:
        super().__init__(parent)
        self._sheet, self._buttons_of, self._row, self._column = sheet, buttons_of, row, column
        top, close = stack(Box(self)), partial(Timer(self, self.destroy).ensure, "idle")
        at_right(Button(top, "Close", close, "quiet", "close"), look.s)
        self._actions = at_right(Slot(top))
        self._title = stretch(Text(top, "", "heading", fit="shorten"))
        self._caption = stack(hint(self, fit="shorten"), look.xs, look.s)
        self._picture = fill(_Picture(self))
        picture = self._picture
        on_right_click(picture.canvas, lambda _: menu_of(picture.spot) if picture.spot else [])
        moves = {"<Left>": (0, -1), "<Right>": (0, 1), "<Up>": (-1, 0), "<Down>": (1, 0)}
        for key, move in moves.items():
            on_key(self, key, partial(self._move, *move))
        on_key(self, "<Escape>", close)
        self.refresh()
        self.place(relwidth=1, relheight=1)
        # Focus is taken late, because the click that opened it focuses the grid.
        self.after_idle(self.focus_set)

    def refresh(self) -> None:
        spot = self._sheet.rows[self._row][self._column]
        is_there = spot.file in self._sheet.present
        # The name comes last, since a long one is cut short.
        self._title.set(" · ".join(filter(None, reversed(heading(spot.variant)))))
        self._caption.set(f"{spot.caption}. The arrow keys show its neighbours.")
        buttons = dict(self._buttons_of(spot))
        if spot.clip and is_there:
            buttons["Play"] = partial(desktop.play_clip, spot.clip)
        if is_there:
            buttons["Open folder"] = partial(desktop.show_folder, spot.file.parent)
        if self._actions.renew((spot.file, *buttons)):
            for title, command in buttons.items():
                at_left(Button(self._actions, title, command, icon=_ICONS[title]), look.s)
        self._picture.spot = spot if is_there else None
        self._picture.redraw()

    def _move(self, down: int, across: int) -> None:
        rows = self._sheet.rows
        self._row = min(max(0, self._row + down), len(rows) - 1)
        self._column = min(max(0, self._column + across), len(rows[0]) - 1)
        self.refresh()
