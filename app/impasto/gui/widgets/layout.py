"""Frames, and helpers around `pack` and `grid` that return the widget that they place."""

import tkinter as tk
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from impasto.gui.jobs import Timer
from impasto.gui.style import background

W = TypeVar("W", bound=tk.Widget)

# How each widget that `show_if` has hidden was packed.
_packings: WeakKeyDictionary[tk.Widget, dict[str, Any]] = WeakKeyDictionary()


class Box(tk.Frame):
    """A plain frame in its parent's colour."""

    def __init__(self, parent: tk.Misc, colour: str | None = None, **options: Any) -> None:
        super().__init__(parent, bg=colour or background(parent), **options)

    def clear(self) -> None:
        for child in self.winfo_children():
            self.tk.call("pack", "forget", child)
            self.tk.call("grid", "forget", child)
            # Destruction is deferred, since the child may be a button that is handling a click.
            Timer(child, child.destroy).ensure("idle")
        # An emptied frame would keep its size.
        self.configure(width=1, height=1)

    def share_width(self, *weights: int) -> None:
        """Divide the width among the columns of the grid in these proportions."""
        for column, weight in enumerate(weights):
            self.columnconfigure(column, weight=weight, uniform="share" if weight else "")


class Slot(Box):
    """A box whose contents are rebuilt only when the data that they show changes."""

    _subject: object = None

    def renew(self, subject: object) -> bool:
        """Empty the box if `subject` differs from the last one, and return whether it did."""
        if is_new := subject != self._subject:
            self._subject = subject
            self.clear()
        return is_new


def stack(widget: W, above: int = 0, below: int = 0, wide: bool = True) -> W:
    widget.pack(fill="x" if wide else "none", anchor="w", pady=(above, below))
    return widget


def at_bottom(widget: W, above: int = 0, below: int = 0) -> W:
    widget.pack(side="bottom", fill="x", pady=(above, below))
    return widget


def at_left(widget: W, before: int = 0, after: int = 0) -> W:
    widget.pack(side="left", padx=(before, after))
    return widget


def at_right(widget: W, before: int = 0, after: int = 0) -> W:
    widget.pack(side="right", padx=(before, after))
    return widget


def stretch(widget: W, before: int = 0, after: int = 0) -> W:
    """Pack a widget to fill the rest of its row."""
    widget.pack(side="left", fill="x", expand=True, padx=(before, after))
    return widget


def fill(widget: W, **options: Any) -> W:
    """Pack a widget to fill all the remaining space."""
    widget.pack(fill="both", expand=True, **options)
    return widget


def in_grid(widget: W, row: int, column: int = 0, sticky: str = "nsew", **options: Any) -> W:
    widget.grid(row=row, column=column, sticky=sticky, **options)
    return widget


def show_if(widget: tk.Widget, condition: object) -> None:
    """Show or hide a widget. Packed siblings must have been packed in creation order."""
    manager = widget.winfo_manager()
    if bool(condition) == bool(manager):
        return
    if manager == "pack":
        _packings[widget] = dict(widget.pack_info())
        widget.pack_forget()
    elif manager == "grid":
        widget.grid_remove()
    elif widget in _packings:
        siblings = list(widget.master.children.values())
        later = (s for s in siblings[siblings.index(widget) :] if s.winfo_manager() == "pack")
        tk.Pack.pack_configure(widget, _packings.pop(widget) | {"before": next(later, None)})
    else:
        tk.Grid.grid_configure(widget)


def on_key(widget: tk.Misc, event: str, command: Callable[[], Any]) -> None:
    """Bind an event to a command that takes no arguments."""
    widget.bind(event, lambda _: command())


def pass_focus(cover: tk.Misc, target: tk.Misc) -> None:
    """Make a click on `cover`, such as a text box's margin, focus `target`."""

    def focus() -> str:
        target.focus_set()
        # customtkinter would go on to focus whatever was clicked.
        return "break"

    on_key(cover, "<Button-1>", focus)


def has_focus(widget: tk.Misc) -> bool:
    """Return whether this widget or one of its descendants has the keyboard focus."""
    return f"{widget.tk.call('focus')}.".startswith(f"{widget}.")
