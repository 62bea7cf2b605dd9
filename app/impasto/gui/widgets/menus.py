"""Pop-up menus. They are drawn here, because Tk's own take neither a theme nor round rows."""

import tkinter as tk
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from impasto.gui import desktop
from impasto.gui.jobs import Timer
from impasto.gui.style import look
from impasto.gui.widgets.drawing import ScrollingCanvas
from impasto.gui.widgets.layout import Box, fill, has_focus

Command = Callable[[], Any]

_SUBMENU_AFTER_MS, _WATCH_MS = 180, 100
_WIDEST = 720


class Item(NamedTuple):
    """A line of a menu. A plain `(title, command)` will do for one with nothing more."""

    title: str
    command: Command
    icon: str = ""
    is_checked: bool = False
    is_enabled: bool = True
    # The shortcut, as it is shown.
    keys: str = ""


class Submenu(NamedTuple):
    title: str
    items: "MenuItems"
    icon: str = ""


# None is a separator.
MenuItem = Item | tuple[str, Command] | Submenu | None
MenuItems = Sequence[MenuItem]
_Row = Item | Submenu | None


def pop_up(parent: tk.Misc, items: MenuItems, x: int, y: int, above: int | None = None) -> None:
    """Open a menu at a point of the screen. With no room below, it ends at `above` or at `y`."""
    if any(items):
        _Menu(parent.winfo_toplevel()).open(items, (x, x), (y, y if above is None else above))


def on_right_click(widget: tk.Misc, items: Callable[[tk.Event], MenuItems]) -> None:
    """Open the menu that `items` makes for a right click. An empty one opens nothing."""
    widget.bind("<<ContextMenu>>", lambda event: _pop_up_at(event, items(event)))


def offer_clipboard(root: tk.Tk) -> None:
    """Give every text field a right-click menu."""

    def offer(event: tk.Event) -> None:
        if not isinstance(field := event.widget, tk.Entry | tk.Text):
            return

        def item(title: str, icon: str, key: str, is_enabled: object) -> Item:
            send = partial(field.event_generate, f"<<{title.title().replace(' ', '')}>>")
            return Item(title, send, icon, is_enabled=bool(is_enabled), keys=f"Ctrl+{key}")

        field.focus_set()
        can_edit = field.cget("state") == "normal"
        chosen = field.tag_ranges("sel") if isinstance(field, tk.Text) else field.select_present()
        cut, copy = item("Cut", "cut", "X", chosen and can_edit), item("Copy", "copy", "C", chosen)
        paste, everything = item("Paste", "paste", "V", can_edit), item("Select all", "", "A", True)
        _pop_up_at(event, [cut, copy, paste, None, everything])

    for kind in ("Entry", "Text"):
        root.bind_class(kind, "<<ContextMenu>>", offer)


def _pop_up_at(event: tk.Event, items: MenuItems) -> None:
    pop_up(event.widget, items, event.x_root + 2, event.y_root + 2)


class _Menu(tk.Frame):
    """An open menu with its submenus.

    This frame lies unseen in the window, and holds the focus and the grab. So the window stays the
    active one, and every key and every click outside the panels arrives here.
    """

    def __init__(self, window: tk.Misc) -> None:
        super().__init__(window, width=1, height=1)
        self._panels: list[_Panel] = []
        self._focus_before = str(self.tk.call("focus", "-lastfor", window))
        self._grab_before, self._place = self._grabber(), window.winfo_geometry()
        # The window's own keys, such as a dialog's Escape, must not act meanwhile.
        self.bindtags((str(self),))
        self.bind("<Key>", self.press)
        # It closes as the click ends, or a button under the pointer would take the release.
        self.bind("<Button>", lambda _: self.bind("<ButtonRelease>", lambda _: self.close()))
        self.place(x=-1, y=-1)
        self.update_idletasks()
        self.grab_set()
        self.focus_force()
        self._watch, self._linger = Timer(self, self._check), Timer(self, self._follow_pointer)
        self._watch.restart(_WATCH_MS)

    def open(self, items: MenuItems, across: tuple[int, int], down: tuple[int, int]) -> "_Panel":
        self._panels.append(_Panel(self, items, across, down))
        return self._panels[-1]

    def _grabber(self) -> tk.Misc | None:
        grabber: tk.Misc | None = self.grab_current()  # type: ignore[no-untyped-call]
        return grabber

    def close(self) -> None:
        had_focus, had_grab = has_focus(self), self._grabber() is self
        # The focus moves first, or Windows would hand it to another program.
        if had_focus and self.tk.call("winfo", "exists", self._focus_before):
            self.tk.call("focus", "-force", self._focus_before)
        self.destroy()
        if had_grab and self._grab_before and self._grab_before.winfo_exists():
            self._grab_before.grab_set()

    def point(self, panel: "_Panel", index: int | None) -> None:
        """Follow the pointer. Submenus do so later, so that it can cross other rows to one."""
        for outer, inner in zip(self._panels, self._panels[1:], strict=False):
            if inner is panel:
                outer.mark(outer.opened)
        panel.mark(index)
        self._pointed = panel
        self._linger.restart(_SUBMENU_AFTER_MS)

    def choose(self, panel: "_Panel") -> None:
        row = panel.marked_row
        if isinstance(row, Item):
            window = self.master
            self.close()
            # A command may wait for a dialog, so it runs after this event and not within it.
            window.after(0, row.command)
        elif row:
            self._unfold(panel)

    def press(self, event: tk.Event) -> None:
        self._linger.cancel()
        panel, key = self._panels[-1], event.keysym
        if key in ("Up", "Down"):
            panel.step(1 if key == "Down" else -1)
        elif key in ("Home", "End"):
            panel.mark(None)
            panel.step(1 if key == "Home" else -1)
        elif key in ("Return", "KP_Enter", "space", "Right"):
            if isinstance(panel.marked_row, Submenu):
                self._unfold(panel)
                self._panels[-1].step(1)
            elif key != "Right":
                self.choose(panel)
        elif key in ("Left", "Escape") and len(self._panels) > 1:
            self._fold_to(self._panels[-2])
        elif key in ("Escape", "Tab"):
            self.close()
        elif event.char.isalnum():
            panel.step(1, event.char)

    def _follow_pointer(self) -> None:
        if self._pointed in self._panels:
            self._unfold(self._pointed)

    def _unfold(self, panel: "_Panel") -> None:
        """Show the submenu of the marked row, if it has one, and no other."""
        if panel.marked is None or panel.marked == panel.opened:
            return
        self._fold_to(panel)
        if isinstance(row := panel.marked_row, Submenu):
            panel.opened = panel.marked
            self.open(row.items, *panel.beside(panel.marked))

    def _fold_to(self, panel: "_Panel") -> None:
        while self._panels[-1] is not panel:
            self._panels.pop().winfo_toplevel().destroy()
        panel.opened = None

    def _check(self) -> None:
        """Close once another window has the focus, or ours has moved."""
        if has_focus(self) and self.master.winfo_geometry() == self._place:
            self._watch.restart(_WATCH_MS)
        else:
            self.close()


class _Panel(ScrollingCanvas):
    """One level of a menu, in a window of its own."""

    def __init__(
        self, menu: _Menu, items: MenuItems, across: tuple[int, int], down: tuple[int, int]
    ) -> None:
        """`across` and `down` each give where it starts, and where it ends if it has no room."""
        window = desktop.floating_window(menu, "Popup", look.colours.hover)
        super().__init__(fill(Box(window, look.colours.card), padx=1, pady=1))
        self._menu, self._rows = menu, _rows_of(items)
        self.marked: int | None = None
        # The row whose submenu is open.
        self.opened: int | None = None
        self._pad, self._pitch = look.px(6), look.px(30)
        heights = (self._pitch if row else look.px(9) for row in self._rows)
        self._tops = list(accumulate(heights, initial=0))
        has_icons = any(map(_icon_of, self._rows))
        self._indent = look.px(36 if has_icons else 12)
        area = desktop.work_area(menu, across[0], down[0])
        edges = 2 * self._pad + 2
        width = min(look.px(_WIDEST), area.width, self._widest_row() + edges)
        height = min(area.height, self._tops[-1] + edges)
        if height == self._tops[-1] + edges:
            self._down.grid_remove()
        x, y = area.fitted(across, down, width, height)
        fill(self, padx=self._pad, pady=self._pad)
        window.geometry(f"{width}x{height}+{x}+{y}")
        window.deiconify()
        window.bind("<Key>", menu.press)
        self.canvas.bind("<Motion>", self._point)
        self.canvas.bind("<Leave>", lambda _: self.mark(self.opened))
        # customtkinter would focus the panel, and the menu would close while the focus moves.
        self.canvas.bind("<Button-1>", lambda _: "break")
        self.canvas.bind("<ButtonRelease-1>", self._release)

    @property
    def marked_row(self) -> _Row:
        return None if self.marked is None else self._rows[self.marked]

    def mark(self, index: int | None) -> None:
        if index != self.marked:
            self.marked = index
            self.redraw()

    def step(self, direction: int, letter: str = "") -> None:
        """Mark the next row that can be chosen and that begins with `letter`, wrapping around."""
        count = len(self._rows)
        start = self.marked if self.marked is not None else -1 if direction > 0 else count
        for distance in range(1, count + 1):
            row = self._rows[index := (start + direction * distance) % count]
            if row and _is_enabled(row) and row.title.lower().startswith(letter.lower()):
                self.mark(index)
                if self.height > 1:
                    self.keep_in_view(self._tops[index], self._pitch)
                return

    def beside(self, index: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Return where the submenu of a row goes."""
        window = self.winfo_toplevel()
        left, top = window.winfo_rootx(), self.winfo_rooty() + self._tops[index] - self.top
        across = left + window.winfo_width() - look.xs, left + look.xs
        return across, (top - self._pad - 1, top + self._pitch + self._pad + 1)

    def draw(self) -> None:
        self.set_extent(self.width, self._tops[-1])
        for index, row in enumerate(self._rows):
            if not -self._pitch < (top := self._tops[index] - self.top) < self.height:
                continue
            if row is None:
                self.block(0, top + look.xs, self.width, top + look.xs + 1, look.colours.line)
                continue
            if index == self.marked:
                self.highlight(top, self._pitch, look.colours.raised)
            self._draw_row(row, top + self._pitch // 2)

    def _draw_row(self, row: Item | Submenu, middle: int) -> None:
        colours, right = look.colours, self.width - look.s
        is_checked = isinstance(row, Item) and row.is_checked
        ink = colours.accent_text if is_checked else colours.text
        ink = ink if _is_enabled(row) else colours.faint
        if icon := _icon_of(row):
            picture = look.icon(icon, colours.muted if ink == colours.text else ink, 16)
            self.canvas.create_image(look.px(10), middle, image=picture, anchor="w")
        if isinstance(row, Submenu):
            self.canvas.create_image(right, middle, image=look.icon("right", ink, 16), anchor="e")
        elif row.keys:
            self.write(right, middle, row.keys, anchor="e")
        room = self.width - self._indent - _tail_of(row)
        self.write(self._indent, middle, row.title, "body", room, anchor="w", fill=ink)

    def _widest_row(self) -> int:
        rows = filter(None, self._rows)
        widths = (look.width_of(row.title[:400], "body") + _tail_of(row) for row in rows)
        return max(look.px(140), self._indent + max(widths, default=0) + look.m)

    def _point(self, event: tk.Event) -> None:
        y, is_inside = event.y + self.top, 0 <= event.x < self.width and 0 <= event.y < self.height
        rows = (i for i, row in enumerate(self._rows) if row and _is_enabled(row))
        index = next((i for i in rows if self._tops[i] <= y < self._tops[i + 1]), None)
        self._menu.point(self, index if is_inside else None)

    def _release(self, event: tk.Event) -> None:
        self._point(event)
        self._menu.choose(self)


def _rows_of(items: MenuItems) -> list[_Row]:
    """Turn plain pairs into items, and drop the separators that separate nothing."""
    rows: list[_Row] = []
    for item in items:
        if item is not None:
            rows.append(item if isinstance(item, Item | Submenu) else Item(*item))
        elif rows and rows[-1]:
            rows.append(None)
    return rows[:-1] if rows and rows[-1] is None else rows


def _is_enabled(row: Item | Submenu) -> bool:
    return row.is_enabled if isinstance(row, Item) else any(row.items)


def _icon_of(row: _Row) -> str:
    return "check" if isinstance(row, Item) and row.is_checked else row.icon if row else ""


def _tail_of(row: Item | Submenu) -> int:
    """Return the width to the right of a row's title."""
    if isinstance(row, Submenu):
        return look.px(32)
    return look.width_of(row.keys, "small") + look.xl if row.keys else look.s
