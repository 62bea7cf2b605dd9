"""A file browser in the window's style, since Tk cannot open the native one on Linux."""

import tkinter as tk
from collections.abc import Callable
from functools import partial
from pathlib import Path

from impasto.gui.state import browsing
from impasto.gui.state.browsing import Listed, Wanted
from impasto.gui.state.window_state import window_state
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Checkbox, Field
from impasto.gui.widgets.drawing import RowList
from impasto.gui.widgets.layout import Box, in_grid, on_key, stack
from impasto.gui.widgets.scrolling import ScrollArea
from impasto_system.text import valid_unicode


class FileList(RowList[Listed]):
    """A folder's entries. Unselectable files are dimmed but listed, to help identify the folder."""

    def draw_row(self, row: Listed, middle: int) -> None:
        colours = look.colours
        ink = colours.text if row.is_offered else colours.muted
        icon = look.icon("folder", colours.accent_text) if row.is_folder else look.icon("file", ink)
        self.canvas.create_image(look.s, middle, image=icon, anchor="w")
        room = self.width - look.px(48)
        self.write(look.px(36), middle, row.name, "body", room, anchor="w", fill=ink)


class FileBrowser(Box):
    """A file browser. Its result is the `path` in its text field, whether clicked or typed."""

    def __init__(
        self, parent: tk.Misc, wanted: Wanted, start: Path, accept: Callable[[], None]
    ) -> None:
        super().__init__(parent)
        self._wanted, self._accept, self._new_name = wanted, accept, wanted.new_name
        self.columnconfigure(1, weight=1, minsize=look.px(520))
        self.rowconfigure(1, minsize=min(look.px(308), self.winfo_screenheight() * 2 // 5))
        up = Button(self, "Up", self._go_up, "bare", "up", anchor="w")
        in_grid(up, 0, 0, "ew", padx=(0, look.m))
        self.field = in_grid(Field(self, changed=self._typed), 0, 1, "ew")
        places = in_grid(ScrollArea(self, width=look.px(160)), 1, pady=look.s).body
        for title, folder, icon in browsing.places(window_state().recent_places()):
            title, go = look.shortened(title, "strong", look.px(96)), partial(self.go_to, folder)
            stack(Button(places, title, go, "bare", icon, str(folder), anchor="w"))
        self._list = in_grid(FileList(self, self._pick), 1, 1, pady=look.s)
        self._hidden = in_grid(Checkbox(self, "Show hidden files", self._read), 2, 1, "w")
        canvas = self._list.canvas
        canvas.configure(takefocus=True)
        canvas.bind("<Double-Button-1>", lambda event: self._open(self._list.row_at(event)))
        on_key(canvas, "<Return>", lambda: self._open(self._list.current))
        on_key(canvas, "<BackSpace>", self._go_up)
        on_key(canvas, "<Up>", partial(self._move, -1))
        on_key(canvas, "<Down>", partial(self._move, 1))
        on_key(self.field, "<Down>", partial(self._move, 1))
        self.go_to(start)

    @property
    def path(self) -> Path:
        # A name that is not valid Unicode cannot be read back from the field.
        if self.field.get() == _text(self._offered):
            return self._offered
        return browsing.typed_path(self.field.get(), self._folder)

    def go_to(self, folder: Path) -> None:
        self._folder = folder
        self._read()
        self._offer(folder / self._new_name)

    def _go_up(self) -> None:
        self.go_to(self._folder.parent)

    def _read(self) -> None:
        try:
            rows = browsing.listing(self._folder, self._wanted, self._hidden.is_ticked)
            self._list.show(rows, None, "This folder is empty.")
        except OSError as error:
            self._list.show([], None, f"This folder cannot be read: {error.strerror}.")
        self._list.scroll_to(0)

    def _offer(self, path: Path) -> None:
        self._offered = path
        self.field.show(_text(path))
        self.field.icursor("end")
        self.field.xview_moveto(1)

    def _move(self, distance: int) -> None:
        rows, current = self._list.rows, self._list.current
        index = rows.index(current) + distance if current else 0
        if 0 <= index < len(rows):
            self._pick(rows[index])

    def _pick(self, row: Listed) -> None:
        listed = self._list
        listed.canvas.focus_set()
        if not row.is_offered:
            return
        listed.current = row
        listed.keep_in_view(listed.rows.index(row) * listed.pitch, listed.pitch)
        if self._new_name and not row.is_folder:
            self._new_name = row.name
        self._offer(self._folder / row.name / (self._new_name if row.is_folder else ""))

    def _open(self, row: Listed | None) -> None:
        if row and row.is_folder:
            self.go_to(self._folder / row.name)
        elif row and row.is_offered:
            self._pick(row)
            self._accept()

    def _typed(self, text: str) -> None:
        """Show the typed folder in the list, if that folder exists."""
        path, self._new_name = self.path, self._wanted.new_name
        if not browsing.is_folder(path):
            self._new_name, path = self._new_name and path.name, path.parent
        if text.startswith(("/", "~")) and path != self._folder and browsing.is_folder(path):
            self._folder = path
            self._read()


def _text(path: Path) -> str:
    return valid_unicode(f"{path}/" if path.name and browsing.is_folder(path) else str(path))
