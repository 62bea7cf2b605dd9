"""Checks paths that users type, and quotes paths for the commands that messages suggest."""

import os
import re
import shlex
import sys
from pathlib import Path
from typing import TypeGuard

_LONGEST_NAME = 255
_LONGEST_PATH = {"win32": 32_000, "linux": 4000}.get(sys.platform, 1000)


def can_be_path(text: object) -> TypeGuard[str]:
    if not isinstance(text, str) or "\0" in text:
        return False
    try:
        path = Path(text).expanduser()
        longest_name = max(map(_length, path.parts), default=0)
    except (RuntimeError, UnicodeError):  # As for ~name, where there is no such user.
        return False
    return longest_name <= _LONGEST_NAME and _length(str(path)) <= _LONGEST_PATH


def _length(text: str) -> int:
    """Measure a name as the system does: in bytes on Linux, and elsewhere in characters."""
    encoded = os.fsencode(text)
    return len(encoded if sys.platform == "linux" else text)


def quoted(path: Path | str) -> str:
    """Quote a path so that the user's shell takes it as it is."""
    text = str(path)
    if sys.platform != "win32" and re.search(r'[$`"\\!]', text):
        return shlex.quote(text)
    return f'"{text}"'


def quoted_if_need_be(path: Path | str) -> str:
    return str(path) if re.fullmatch(r"[\w./+=-]+", str(path)) else quoted(path)
