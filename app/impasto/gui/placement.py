"""The window's size and place on the screen, and the page that it opens on."""

import math
import re
import sys
import tkinter as tk

from impasto.gui import desktop
from impasto.gui.jobs import Timer
from impasto.gui.state.screens import Area
from impasto.gui.state.window_state import save_window_state, window_state
from impasto.gui.style import look

# At a scale of 100 %.
_USUAL_WIDTH, _USUAL_HEIGHT = 1366, 860
_SETTLE_MS = 300
_TAG = "Placement"


class Placement:
    def __init__(self, root: tk.Tk) -> None:
        self._root, self._state, self._is_open = root, window_state(), False
        self.last_page = self._state.page
        # A window hears of its new size before it hears that it is maximised.
        settling = Timer(root, self._note_frame)
        # A binding of the root itself would be called for every widget in it.
        root.bindtags((_TAG, *root.bindtags()))
        root.bind_class(_TAG, "<Configure>", lambda _: settling.restart(_SETTLE_MS))
        root.bind_class(_TAG, "<Map>", self._mapped)

    def apply(self) -> int:
        """Size the window for the screen and the present scale, and return its width."""
        root, state = self._root, self._state
        across, down = root.winfo_screenwidth(), root.winfo_screenheight()
        least_height = min(down, look.px(desktop.LEAST_HEIGHT))
        root.minsize(min(across, look.px(desktop.LEAST_WIDTH)), least_height)
        if self._is_open and self._is_maximised():
            return root.winfo_width()
        # Tk derives the scale from whole millimetres, so it varies a little with the monitor.
        is_same_scale = math.isclose(state.scale, look.scale, rel_tol=0.02)
        if not self._is_open and is_same_scale and (frame := self._usable_frame()):
            root.wm_geometry(f"{frame.width}x{frame.height}+{frame.left}+{frame.top}")
            return frame.width
        width = min(look.px(_USUAL_WIDTH), across)
        # The title bar and the task bar need room too.
        height = max(least_height, min(look.px(_USUAL_HEIGHT), down - look.px(72)))
        root.geometry(f"{width}x{height}")
        return width

    def remember(self, page: str) -> None:
        """Store how the window stands as it closes."""
        self._note_frame()
        self._state.page = page
        save_window_state(self._state)

    def _usable_frame(self) -> Area | None:
        if (frame := self._state.frame) is None or not frame.is_plausible:
            return None
        return frame.shown_in(desktop.work_area(self._root, *frame.handle))

    def _mapped(self, _: object) -> None:
        # customtkinter hides and shows the window as it starts, which would undo an earlier zoom.
        if not self._is_open and self._state.is_maximised:
            self._root.after_idle(self._maximise)
        self._is_open = True

    def _maximise(self) -> None:
        if sys.platform == "linux":
            self._root.attributes("-zoomed", True)
        else:
            self._root.state("zoomed")

    def _is_maximised(self) -> bool:
        if sys.platform == "linux":
            return bool(self._root.attributes("-zoomed"))
        return self._root.state() == "zoomed"

    def _note_frame(self) -> None:
        if not self._is_open or self._root.state() in ("iconic", "withdrawn"):
            return
        self._state.is_maximised = self._is_maximised()
        if not self._state.is_maximised:
            width, height, left, top = map(int, re.findall(r"-?\d+", self._root.wm_geometry()))
            self._state.frame, self._state.scale = Area(left, top, width, height), look.scale
