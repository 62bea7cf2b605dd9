"""Imports customtkinter without crashing windows that are already open.

On Linux the import overwrites its fonts in ~/.fonts. An open window has them memory-mapped, and
dies of a bus error if it reads one while the file is truncated.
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


# The font manager runs during the import, too early to patch, so `shutil.copy` is patched instead.
_copy, vars(shutil)["copy"] = shutil.copy, _install_font
try:
    import customtkinter as ctk
finally:
    shutil.copy = _copy


def new_root() -> tk.Tk:
    """Make the top-level window, with customtkinter's polling turned off."""
    # On Linux, customtkinter would start a process 30 times a second to poll the desktop's theme.
    ctk.deactivate_automatic_dpi_awareness()
    ctk.set_appearance_mode("dark")
    ctk.AppearanceModeTracker.update_loop_running = True
    ctk.ScalingTracker.update_loop_running = True
    root: tk.Tk = ctk.CTk(className="impasto")
    return root
