"""The one import of customtkinter, made without harm to the windows that are open already.

On Linux its import copies its fonts over those in ~/.fonts. An open window has them mapped, and
dies of a bus error if it reads one while that is cut short.
"""

import shutil
import tkinter as tk
from pathlib import Path

from impasto_system.files import write_atomically

__all__ = ["ctk", "new_root"]


def _install_font(font: str, folder: str) -> None:
    content, installed = Path(font).read_bytes(), Path(folder, Path(font).name)
    if not installed.is_file() or installed.read_bytes() != content:
        write_atomically(installed, content)


# Its font manager has run by the time that it can be reached, so what it calls is changed.
_copy, vars(shutil)["copy"] = shutil.copy, _install_font
try:
    import customtkinter as ctk
finally:
    shutil.copy = _copy


def new_root() -> tk.Tk:
    """Make the top-level window, with customtkinter's polling turned off."""
    # On Linux it would start a process 30 times a second to ask for the desktop's theme.
    ctk.deactivate_automatic_dpi_awareness()
    ctk.set_appearance_mode("dark")
    ctk.AppearanceModeTracker.update_loop_running = True
    ctk.ScalingTracker.update_loop_running = True
    root: tk.Tk = ctk.CTk(className="impasto")
    return root
