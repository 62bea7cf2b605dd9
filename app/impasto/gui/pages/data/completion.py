"""Lists of tags, and the one that offers to complete a tag as it is typed."""

import tkinter as tk
from collections.abc import Callable, Iterable

from impasto.dataset.editing.tags import completions, tag_being_typed
from impasto.gui.style import look
from impasto.gui.widgets.controls import Lines
from impasto.gui.widgets.drawing import RowList
from impasto.gui.widgets.layout import Box, fill

# A tag, and how many captions hold it.
Tag = tuple[str, int]
_MOST_OFFERED = 6


class TagList(RowList[Tag]):
    def draw_row(self, row: Tag, middle: int) -> None:
        tag, count = row
        ink = look.colours.accent_text if row == self.current else look.colours.text
        self.write(look.s, middle, tag, "body", self.width - look.px(72), anchor="w", fill=ink)
        self.write(self.width - look.s, middle, f"{count:,}", anchor="e")


class Completion(Box):
    """Offers tags beside the cursor. Tab takes one, as does Enter after Up or Down."""

    def __init__(self, lines: Lines, tags: Callable[[], Iterable[Tag]]) -> None:
        super().__init__(lines.winfo_toplevel(), look.colours.raised, padx=look.xs, pady=look.xs)
        self._lines, self._tags, self._has_moved = lines, tags, False
        self._text = text = lines.text
        self._list = fill(TagList(self, self._take))
        # customtkinter would give the focus to what is clicked.
        self._list.canvas.bind("<Button-1>", lambda _: "break", add=True)
        # A bind tag of its own comes first, so that it can keep a key from the editor.
        text.bindtags((tag := f"completion{self}", *text.bindtags()))
        self.bind_class(tag, "<Key>", self._pressed)
        for event in ("<FocusOut>", "<Button>", "<Unmap>"):
            self.bind_class(tag, event, lambda _: self.close())
        text.bind("<Destroy>", lambda _: self.destroy(), add=True)

    def offer(self) -> None:
        """Show what completes the tag before the cursor, if anything does."""
        text = self._text
        typed = self._typed()
        found = completions(typed, text.get("1.0", "end"), self._tags(), _MOST_OFFERED)
        if not (found and (cursor := text.bbox("insert"))):
            self.close()
            return
        self._has_moved = False
        self._list.show(found, found[0], "")
        window, (x, y, _, line) = self.master, cursor
        width, height = look.px(280), len(found) * self._list.pitch + 2 * look.xs
        x += text.winfo_rootx() - window.winfo_rootx() - look.width_of(typed, "body") - look.m
        y += text.winfo_rooty() - window.winfo_rooty()
        y = y + line if y + line + height <= window.winfo_height() else y - height
        self.place(x=max(0, min(x, window.winfo_width() - width)), y=y, width=width, height=height)
        self.lift()

    def close(self) -> None:
        self.place_forget()

    def _typed(self) -> str:
        before, after = ("insert linestart", "insert"), ("insert", "insert lineend")
        return tag_being_typed(self._text.get(*before), self._text.get(*after))

    def _pressed(self, event: tk.Event) -> str | None:
        self._lines.flush()  # The offer may be for what stood there a key ago.
        key, rows, current = event.keysym, self._list.rows, self._list.current
        if not (self.winfo_manager() and current):
            return None
        if key in ("Up", "Down"):
            self._has_moved = True
            place = rows.index(current) + (1 if key == "Down" else -1)
            self._list.show(rows, rows[place % len(rows)], "")
        elif key == "Tab" or (key == "Return" and self._has_moved):
            self._take(current)
        elif key == "Escape":
            self.close()
        else:
            if key in ("Return", "Left", "Right", "Home", "End"):
                self.close()
            return None
        return "break"

    def _take(self, row: Tag) -> None:
        self.close()
        # Tk counts an emoji as two characters, and Python as one.
        length = self.tk.call("string", "length", self._typed())
        self._text.edit_separator()
        self._text.replace(f"insert - {length} chars", "insert", row[0])
