"""A file browser in the window's own style. On Linux, Tk has no way to the desktop's."""

import tkinter as tk
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from impasto.gui import words
from impasto.gui.state import browsing
from impasto.gui.state.browsing import Listed, Wanted
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Field, checkbox
from impasto.gui.widgets.scrolling import LongDrawing, ScrollArea
from impasto.gui.widgets.text import Box


class FileList(LongDrawing):
    """What cannot be chosen is dimmed, and still tells one folder from another."""

    def __init__(
        self, parent: tk.Misc, picked: Callable[[Listed], None], opened: Callable[[Listed], None]
    ) -> None:
        super().__init__(parent)
        self._picked, self._opened, self._pitch = picked, opened, look.px(28)
        self._rows: list[Listed] = []
        self._current: int | None = None
        self._while_empty = ""
        self.canvas.configure(takefocus=True)
        self.canvas.bind("<Button-1>", self._click)
        self.canvas.bind("<Double-Button-1>", self._double_click)
        self.canvas.bind("<Return>", lambda _: self._open())
        self.canvas.bind("<Up>", lambda _: self._pick((self._current or 0) - 1))
        self.canvas.bind("<Down>", lambda _: self.move_down())

    def show(self, rows: list[Listed], while_empty: str) -> None:
        self._rows, self._while_empty, self._current = rows, while_empty, None
        self.scroll_to(0)

    def move_down(self) -> None:
        self.canvas.focus_set()
        self._pick(0 if self._current is None else self._current + 1)

    def draw(self) -> None:
        colours, pitch = look.colours, self._pitch
        self.set_extent(self.width, len(self._rows) * pitch)
        first = self.top // pitch
        for index, row in enumerate(self._rows[first : first + self.height // pitch + 2], first):
            top, ink = index * pitch - self.top, colours.text if row.is_offered else colours.muted
            if index == self._current:
                plate = look.plate((self.width, pitch), colours.accent_soft, self.paper)
                self.canvas.create_image(0, top, image=plate, anchor="nw")
            icon = look.icon(*(("folder", colours.accent_text) if row.is_folder else ("file", ink)))
            self.canvas.create_image(look.s, top + pitch // 2, image=icon, anchor="w")
            name = look.shortened(words.showable(row.name), "body", self.width - look.px(48))
            style = {"anchor": "w", "fill": ink, "font": look.font("body")}
            self.write(look.px(36), top + pitch / 2, name, **style)
        if not self._rows:
            self.write(self.width / 2, self.height / 2, self._while_empty, anchor="center")

    def _click(self, event: "tk.Event[Any]") -> bool:
        self.canvas.focus_set()
        return self._pick((event.y + self.top) // self._pitch)

    def _double_click(self, event: "tk.Event[Any]") -> None:
        if self._click(event):
            self._open()

    def _open(self) -> None:
        if self._current is not None:
            self._opened(self._rows[self._current])

    def _pick(self, index: int) -> bool:
        if not (0 <= index < len(self._rows) and self._rows[index].is_offered):
            return False
        self._current = index
        self.keep_in_view(index * self._pitch, self._pitch)
        self._picked(self._rows[index])
        return True


class FileBrowser(Box):
    """Its answer is always the `path` in its field, whether that was clicked or typed."""

    def __init__(
        self, parent: tk.Misc, wanted: Wanted, start: Path, accept: Callable[[], None]
    ) -> None:
        super().__init__(parent)
        self._wanted, self._accept, self._name = wanted, accept, wanted.new_name
        self._folder = self._offered = start
        self.columnconfigure(1, weight=1, minsize=look.px(520))
        self.rowconfigure(1, minsize=min(look.px(308), self.winfo_screenheight() * 2 // 5))
        up = Button(self, "Up", self._go_up, "quiet", "up", compound="left", anchor="w")
        up.grid(row=0, column=0, sticky="ew", padx=(0, look.m))
        self.field = Field(self, changed=self._typed)
        self.field.grid(row=0, column=1, sticky="ew")
        places = ScrollArea(self)
        places.configure(width=look.px(150))
        places.pack_propagate(False)
        places.grid(row=1, column=0, sticky="nsew", pady=look.s)
        for title, folder in browsing.places():
            title = look.shortened(words.showable(title), "strong", look.px(110))
            place = Button(places.body, title, partial(self.go_to, folder), "quiet", anchor="w")
            place.pack(fill="x")
        self._list = FileList(self, self._picked, self._open)
        self._list.grid(row=1, column=1, sticky="nsew", pady=look.s)
        self._hidden = checkbox(self, "Show hidden files", self._read)
        self._hidden.grid(row=2, column=1, sticky="w")
        self.field.bind("<Down>", lambda _: self._list.move_down())
        self._list.canvas.bind("<BackSpace>", lambda _: self._go_up())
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
        self._offer(folder / self._name)

    def _go_up(self) -> None:
        self.go_to(self._folder.parent)

    def _read(self) -> None:
        try:
            rows = browsing.listing(self._folder, self._wanted, bool(self._hidden.get()))
            self._list.show(rows, "This folder is empty.")
        except OSError as error:
            self._list.show([], f"This folder cannot be read: {error.strerror}.")

    def _offer(self, path: Path) -> None:
        self._offered = path
        self.field.show(_text(path))
        self.field.icursor("end")
        self.field.xview_moveto(1)

    def _picked(self, row: Listed) -> None:
        if self._name and not row.is_folder:
            self._name = row.name
        self._offer(self._folder / row.name / (self._name if row.is_folder else ""))

    def _open(self, row: Listed) -> None:
        if row.is_folder:
            self.go_to(self._folder / row.name)
        else:
            self._accept()

    def _typed(self, text: str) -> None:
        """The list follows, as far as the folders exist."""
        path, self._name = self.path, self._wanted.new_name
        if not browsing.is_folder(path):
            self._name, path = self._name and path.name, path.parent
        if text.startswith(("/", "~")) and path != self._folder and browsing.is_folder(path):
            self._folder = path
            self._read()


def _text(path: Path) -> str:
    return words.showable(str(path) + "/" * bool(path.name and browsing.is_folder(path)))
