"""Checks paths that users type, and quotes paths for the commands that messages suggest."""

import contextlib
import errno
import os
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TypeGuard

from impasto_system.errors import ImpastoError, Refused

_LONGEST_NAME = 255
_LONGEST_PATH = {"win32": 32_000, "linux": 4000}.get(sys.platform, 1000)
_FAULTS_OF_THE_PATH = (errno.EACCES, errno.EINVAL, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTDIR)


def can_be_path(text: object) -> TypeGuard[str]:
    if not isinstance(text, str) or "\0" in text:
        return False
    try:
        path = Path(text).expanduser()
        longest_name = max(map(_length, path.parts), default=0)
    except (RuntimeError, UnicodeError):  # As for ~name, where there is no such user.
        return False
    return longest_name <= _LONGEST_NAME and _length(str(path)) <= _LONGEST_PATH


@contextlib.contextmanager
def explaining_paths() -> Iterator[None]:
    """Even `Path.exists` raises, as for a name that is too long or a folder that is forbidden."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        kind = Refused if error.errno in _FAULTS_OF_THE_PATH else ImpastoError
        remedy = "Check the path, that its drive is connected, and that you may use it."
        raise kind(f"Cannot use {error.filename}: {error.strerror}.", remedy) from error
    except RuntimeError as error:
        # pathlib has no class of its own for these two.
        if str(error).startswith("Could not determine home"):
            raise Refused("A path begins with ~, and names no user.", "Write it out.") from error
        if str(error).startswith("Symlink loop"):
            raise Refused(f"{error}.", "Mend or remove that link.") from error
        raise


def _length(text: str) -> int:
    """Linux counts bytes, and the others letters."""
    encoded = os.fsencode(text)
    return len(encoded if sys.platform == "linux" else text)


def quoted(path: Path) -> str:
    """So that the user's shell takes it as it is."""
    text = str(path)
    if sys.platform != "win32" and re.search(r'[$`"\\!]', text):
        return shlex.quote(text)
    return f'"{text}"'


def quoted_if_need_be(path: Path) -> str:
    return str(path) if re.fullmatch(r"/[\w./+-]*", str(path)) else quoted(path)
