"""The one import of customtkinter, made without harm to the windows that are open already.

On Linux its import copies its fonts over those in ~/.fonts. An open window has them mapped, and
dies of a bus error if it reads one while that is cut short.
"""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from impasto_system.files import write_atomically

__all__ = ["ctk"]


def _install_font(font: str, folder: str) -> None:
    content, installed = Path(font).read_bytes(), Path(folder, Path(font).name)
    if not installed.is_file() or installed.read_bytes() != content:
        write_atomically(installed, content)


@contextlib.contextmanager
def _fonts_replaced_whole() -> Iterator[None]:
    # Its font manager has run by the time that it can be reached, so what it calls is changed.
    copy = shutil.copy
    vars(shutil)["copy"] = _install_font
    try:
        yield
    finally:
        shutil.copy = copy


with _fonts_replaced_whole():
    import customtkinter as ctk
