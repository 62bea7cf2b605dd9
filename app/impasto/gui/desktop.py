"""Desktop integration for each OS: DPI scale, monitors, theme, and opening a folder or a clip."""

import _tkinter
import contextlib
import ctypes
import os
import re
import sys
import tkinter as tk
from ctypes import wintypes
from pathlib import Path
from typing import Literal

import darkdetect

from impasto.gui.state.screens import Area
from impasto_system.children import start_child
from impasto_system.errors import ImpastoError, Refused
from impasto_system.text import valid_unicode

# Every control can be reached in a window of this size, at a scale of 100 %.
LEAST_WIDTH, LEAST_HEIGHT = 900, 500
_MONITOR_DEFAULTTONEAREST = 2


class _MonitorInfo(ctypes.Structure):
    _fields_ = (
        ("size", wintypes.DWORD),
        ("whole", wintypes.RECT),
        ("work", wintypes.RECT),
        ("flags", wintypes.DWORD),
    )


def claim_real_pixels() -> None:
    """Declare DPI awareness, so that Windows does not blur the window. Call it before Tk starts."""
    if sys.platform == "win32":
        with contextlib.suppress(OSError, AttributeError):
            ctypes.windll.shcore.SetProcessDpiAwareness(1)


def desktop_scale(root: tk.Misc) -> float:
    if sys.platform == "darwin":
        return 1
    if sys.platform == "win32":
        return root.winfo_fpixels("1i") / 96
    # Tk reports the monitor's physical DPI, which is not the scale that the user chose.
    if dpi := re.search(r"^Xft\.dpi:\s*(\d+)", _x_resources(), re.MULTILINE):
        return max(1, int(dpi[1]) / 96)
    for name in ("GDK_SCALE", "QT_SCALE_FACTOR"):
        if re.fullmatch(r"[1-4](\.\d+)?", os.environ.get(name, "")):
            return float(os.environ[name])
    return 2 if root.winfo_screenheight() >= 2000 else 1


def largest_scale(root: tk.Misc) -> float:
    width, height = root.winfo_screenwidth(), root.winfo_screenheight()
    return max(1, min(width / LEAST_WIDTH, height / LEAST_HEIGHT))


def work_area(widget: tk.Misc, x: int, y: int) -> Area:
    """Return the room for windows on the monitor that is nearest to a point."""
    if sys.platform == "win32":
        # Tk knows only the main monitor and the box around all of them, and no task bar.
        user32, info = ctypes.WinDLL("user32"), _MonitorInfo(ctypes.sizeof(_MonitorInfo))
        user32.MonitorFromPoint.restype = wintypes.HMONITOR
        monitor = user32.MonitorFromPoint(wintypes.POINT(x, y), _MONITOR_DEFAULTTONEAREST)
        user32.GetMonitorInfoW(wintypes.HMONITOR(monitor), ctypes.byref(info))
        work = info.work
        return Area(work.left, work.top, work.right - work.left, work.bottom - work.top)
    corner = widget.winfo_vrootx(), widget.winfo_vrooty()
    return Area(*corner, widget.winfo_vrootwidth(), widget.winfo_vrootheight())


def floating_window(parent: tk.Misc, kind: str, colour: str) -> tk.Toplevel:
    """Make a hidden window with no frame that lies above all others, for a menu or a tooltip."""
    window = tk.Toplevel(parent, class_=kind, bg=colour)
    window.withdraw()
    window.overrideredirect(True)
    if sys.platform != "linux":
        window.attributes("-topmost", True)
    return window


def can_load_x11_extensions() -> bool:
    """Return False if Tk holds a private copy of Xlib, as in uv's builds of Python for Linux.

    An extension would call the system's Xlib on Tk's connection, which aborts the process.
    """
    library = getattr(_tkinter, "__file__", None)
    return sys.platform != "linux" or hasattr(ctypes.CDLL(library), "XOpenDisplay")


def prefers_light() -> bool:
    return bool(darkdetect.theme() == "Light")


def show_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _open(folder, "explore")
    except OSError as error:
        raise ImpastoError(
            f"Could not open a file manager: {error.strerror}.", f"The folder is {folder}."
        ) from error


def show_file(file: Path) -> None:
    """Open the folder that holds a file."""
    if not os.path.lexists(file):
        raise Refused(f"{file} is no longer there.", "It was moved or deleted.")
    show_folder(file.parent)


def copy_text(widget: tk.Misc, text: str) -> None:
    widget.clipboard_clear()
    widget.clipboard_append(valid_unicode(text))


def play_clip(file: Path) -> None:
    # The name comes from a run's event log, and the desktop would run an executable if given one.
    if file.suffix not in (".mp4", ".png"):
        raise Refused(f"{file} is not a sample.", "Draw the samples again.")
    try:
        file.stat()
        _open(file, "open")
    except OSError as error:
        raise ImpastoError(
            f"Could not open the clip in a player: {error.strerror}.", f"The file is {file}."
        ) from error


def _open(path: Path, verb: Literal["open", "explore"]) -> None:
    # An absolute path cannot be mistaken for an option or a URL.
    path = path.absolute()
    if sys.platform == "win32":
        # Asked to "open" a folder, Windows may prefer a program of that name beside it.
        os.startfile(path, verb)
        return
    opener = ["xdg-open"]
    if sys.platform == "darwin":
        # A folder with an extension may be an application, so it is revealed and not opened.
        opener = ["open", "-R"] if verb == "explore" and path.suffix else ["open"]
    start_child([*opener, path], detached=True)


def _x_resources() -> str:
    """Read the X resources through Xlib, since many desktops come without xrdb."""
    try:
        xlib = ctypes.CDLL("libX11.so.6")
    except OSError:
        return ""
    xlib.XOpenDisplay.restype = ctypes.c_void_p
    xlib.XResourceManagerString.restype = ctypes.c_char_p
    if not (display := ctypes.c_void_p(xlib.XOpenDisplay(None))):
        return ""
    resources: bytes = xlib.XResourceManagerString(display) or b""
    xlib.XCloseDisplay(display)
    return resources.decode("latin-1")
