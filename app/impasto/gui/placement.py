"""The window's size and place on the screen, and the page that it opens on."""

import tkinter as tk

from impasto.gui import desktop
from impasto.gui.style import look

# At a scale of 100 %.
_USUAL_WIDTH, _USUAL_HEIGHT = 1366, 860


class Placement:
    def __init__(self, root: tk.Tk) -> None:
        self._root = root
        self.last_page: str | None = None

    def apply(self) -> int:
        """Size the window for the screen and the present scale, and return its width."""
        across, down = self._root.winfo_screenwidth(), self._root.winfo_screenheight()
        least_height = min(down, look.px(desktop.LEAST_HEIGHT))
        self._root.minsize(min(across, look.px(desktop.LEAST_WIDTH)), least_height)
        width = min(look.px(_USUAL_WIDTH), across)
        # The title bar and the task bar need room too.
        height = max(least_height, min(look.px(_USUAL_HEIGHT), down - look.px(72)))
        self._root.geometry(f"{width}x{height}")
        return width

    def remember(self, page: str) -> None:
        """Note how the window stands as it closes."""
        self.last_page = page
