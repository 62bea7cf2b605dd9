"""Atomic file writes, and checks against overwriting a file by accident."""

import contextlib
import errno
import os
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

from impasto_system.actions import action
from impasto_system.errors import ImpastoError, Refused

T = TypeVar("T")
PARTIAL_SUFFIX = ".partial"
PARTIAL_PATTERN = f".{'[0-9a-f]' * 12}{PARTIAL_SUFFIX}"
# Unless long paths are enabled, Windows allows 248 characters for a folder and 260 for a file.
_SAFE_WINDOWS_PATH = 240
_FAULTS_OF_THE_PATH = (errno.EACCES, errno.EINVAL, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTDIR)


class WriteFailed(ImpastoError):
    """A file could not be written; what was there before is untouched."""

    def __init__(self, path: Path, error: OSError | MemoryError) -> None:
        if isinstance(error, MemoryError):
            reason, advice = "out of memory", "Close other programs, then try again."
        else:
            reason, advice = error.strerror or str(error), _advice_for(path, error)
        super().__init__(f"Could not write {path}: {reason}.", advice)


def _advice_for(path: Path, error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "Free some space on that drive, then try again."
    if isinstance(error, PermissionError) or error.errno == errno.EROFS:
        return "Close any program that has it open, or use a folder that you may write to."
    # Windows reports a path that is too long as one that is not there.
    is_long = sys.platform == "win32" and len(str(path)) > _SAFE_WINDOWS_PATH
    if is_long or error.errno == errno.ENAMETOOLONG:
        return "The path may be too long for this system. Use a shorter name or folder."
    return "Check the path and that its drive is connected, then try again."


def refuse_to_replace(
    path: Path, overwrite: bool = False, *, inputs: Iterable[Path] = (), verb: str = "read"
) -> None:
    """Check an output path that the user gave, before the work begins.

    A file that is there needs `overwrite`. A folder, or one of the command's own `inputs`, is
    refused even then. `verb` says what the command does to those.
    """
    if not os.path.lexists(path):
        return
    if path.is_dir():
        raise Refused(f"{path} is a folder.", "Give the name of a file.")
    for each in inputs:
        with contextlib.suppress(OSError):
            if path.samefile(each):
                raise Refused(f"{path} is one of the files to {verb}.", "Choose another name.")
    if not overwrite:
        replace = action("replace it", "option", "--overwrite")
        raise Refused(f"{path} already exists.", "Choose another name.", replace)


def partial_beside(path: Path) -> Path:
    """Return a hidden temporary path beside `path`, to write to and then rename."""
    return path.with_name(f".{uuid.uuid4().hex[:12]}{PARTIAL_SUFFIX}")


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Write a temporary file, then rename it to `path`. `durable=False` skips the fsync."""
    partial = partial_beside(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        rename(partial, path)
        if durable:
            _flush_folder(path.parent)
    except (OSError, MemoryError) as error:
        raise WriteFailed(path, error) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, content: bytes | str, *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def free_bytes(path: Path) -> int:
    """Return the free space on the drive of a path, which need not exist yet."""
    return shutil.disk_usage(next(filter(Path.exists, (path, *path.parents)), path)).free


def remove_partial_files(folder: Path) -> None:
    """Delete what a killed writer left. Only for a folder that nobody is writing to."""
    for partial in folder.glob(PARTIAL_PATTERN):
        # A file that a virus scanner holds open is deleted the next time.
        with contextlib.suppress(OSError):
            partial.unlink()


def rename(source: Path, path: Path) -> None:
    """Rename a file or a folder, replacing any file at `path`. Raises OSError."""
    retry_if_locked(lambda: source.replace(path))


def retry_if_locked(attempt: Callable[[], T]) -> T:
    """Retry for two seconds on Windows, where a virus scanner or a reader locks an open file."""
    for _ in range(40 if sys.platform == "win32" else 0):
        try:
            return attempt()
        except PermissionError:
            time.sleep(0.05)
    return attempt()


def _flush_folder(folder: Path) -> None:
    if sys.platform == "win32":
        return
    # Some network file systems cannot flush a folder; the file itself is already safe.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def explaining_paths() -> Iterator[None]:
    """Turn path errors into ImpastoErrors. Even `Path.exists` raises if a path is too long."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        kind = Refused if error.errno in _FAULTS_OF_THE_PATH else ImpastoError
        advice = "Check the path, that its drive is connected, and that you may use it."
        raise kind(f"Cannot use {error.filename}: {error.strerror}.", advice) from error
    except RuntimeError as error:
        # pathlib raises a plain RuntimeError for these two.
        if str(error).startswith("Could not determine home"):
            raise Refused("A path begins with ~, and names no user.", "Write it out.") from error
        if str(error).startswith("Symlink loop"):
            raise Refused(f"{error}.", "Mend or remove that link.") from error
        raise
