"""Puts Impasto in a Linux desktop's menu, by freedesktop.org's Desktop Entry specification."""

import os
import re
import sys
from pathlib import Path

from impasto_resources import RESOURCES
from impasto_system.children import own_python
from impasto_system.errors import Refused
from impasto_system.files import WriteFailed, write_atomically
from impasto_system.home import data_folder

_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", "\t": r"\t", "\r": r"\r"})


def has_desktop() -> bool:
    has_screen = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    return sys.platform == "linux" and bool(has_screen)


def entry_file() -> Path:
    chosen = Path(os.environ.get("XDG_DATA_HOME", ""))
    shared = chosen if chosen.is_absolute() else Path.home() / ".local/share"
    return shared / "applications" / "impasto.desktop"


def add() -> None:
    if sys.platform != "linux":
        raise Refused("Desktop entries are for Linux.", "Make a shortcut in this system's own way.")
    keys = {
        "Type": "Application",
        "Name": "Impasto",
        "GenericName": "LoRA trainer",
        "Comment": "Teach an image model a subject or a style from your pictures",
        "Exec": " ".join(map(_quoted, _command())),
        "Icon": str(_icon_file()),
        "Terminal": "false",
        "Categories": "Graphics;2DGraphics;",
        "Keywords": "LoRA;diffusion;training;",
        # This lets the dock match the window to this entry.
        "StartupWMClass": "Impasto",
    }
    text = "".join(f"{key}={value.translate(_ESCAPES)}\n" for key, value in keys.items())
    if re.search(r"[\x00-\x09\x0b-\x1f\x7f\ud800-\udfff]", text):
        raise Refused(
            "A desktop entry cannot hold Impasto's path, which is not plain UTF-8 text.",
            "Move Impasto, or rename the folders that it lies in.",
        )
    # The icon is copied, since its installed path changes with the version of Python.
    write_atomically(_icon_file(), (RESOURCES / "icon.png").read_bytes())
    write_atomically(entry_file(), f"[Desktop Entry]\n{text}")


def remove() -> None:
    for file in (entry_file(), _icon_file()):
        try:
            file.unlink(missing_ok=True)
        except OSError as error:
            raise WriteFailed(file, error) from error


def _icon_file() -> Path:
    return entry_file().parents[1] / "icons" / "impasto.png"


def _command() -> list[str]:
    """Return the command that starts Impasto as it was started now."""
    if script := os.environ.get("IMPASTO_START_SCRIPT"):
        # The start script installs an update's new packages, which running Python would skip.
        command = ["/bin/sh", script]
    elif python := own_python():
        command = [str(python), "-P", "-m", "impasto"]
    else:
        command = [sys.executable]
    # The program's path may not contain `=`, and GLib looks it up before unescaping `%%`.
    if re.search("[=%]", command[0]):
        command = ["/bin/sh", "-c", 'exec "$0" "$@"', *command]
    if os.environ.get("IMPASTO_HOME"):
        # A menu launcher does not see the variables that a shell's profile sets.
        command = ["env", f"IMPASTO_HOME={data_folder()}", *command]
    return command


def _quoted(argument: str) -> str:
    if re.fullmatch(r"[\w/.-]+", argument, re.ASCII):
        return argument
    return '"' + re.sub(r'["`$\\]', r"\\\g<0>", argument).replace("%", "%%") + '"'
