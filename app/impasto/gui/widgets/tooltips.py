"""Tooltips: a few words about a control, shown once the pointer rests on it."""

import tkinter as tk
from collections.abc import Callable

from impasto.gui import desktop
from impasto.gui.jobs import Timer
from impasto.gui.style import look
from impasto_system.text import valid_unicode

_AFTER_MS = 600


class Tooltip:
    """Gives a widget a tooltip. A function is asked each time, and "" shows none."""

    def __init__(self, widget: tk.Misc, text: str | Callable[[], str]) -> None:
        self._widget, self._text, self._timer = widget, text, Timer(widget, self._show)
        self._window: tk.Toplevel | None = None
        widget.bind("<Enter>", lambda _: self._timer.restart(_AFTER_MS), add=True)
        for event in ("<Leave>", "<Button-1>", "<<ContextMenu>>"):
            widget.bind(event, self._hide, add=True)

    def _show(self) -> None:
        widget, colours = self._widget, look.colours
        text = self._text if isinstance(self._text, str) else self._text()
        if self._window or not (text and widget.winfo_viewable()):
            return
        self._window = window = desktop.floating_window(widget, "Tooltip", colours.hover)
        label = tk.Label(window, text=valid_unicode(text), font=look.font("small"), justify="left")
        label.configure(bg=colours.raised, fg=colours.text, padx=look.s, pady=look.xs, bd=0)
        label.configure(wraplength=look.px(320))
        label.pack(padx=1, pady=1)
        x, top = widget.winfo_pointerx(), widget.winfo_rooty()
        down = top + widget.winfo_height() + look.xs, top - look.xs
        size = label.winfo_reqwidth() + 2, label.winfo_reqheight() + 2
        x, y = desktop.work_area(widget, x, top).fitted((x - look.m, x + look.m), down, *size)
        window.geometry(f"+{x}+{y}")
        window.deiconify()
        self._hide_with_widget()

    def _hide_with_widget(self) -> None:
        # A key can change the page under a resting pointer.
        if self._window and self._widget.winfo_viewable():
            Timer(self._window, self._hide_with_widget).ensure(_AFTER_MS // 4)
        else:
            self._hide()

    def _hide(self, _: object = None) -> None:
        self._timer.cancel()
        if self._window:
            self._window.destroy()
        self._window = None
