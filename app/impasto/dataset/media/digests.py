"""File digests, and a guard that a file still has the digest that its results are cached under."""

import contextlib
import functools
import hashlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from impasto_system.errors import ImpastoError

# A long clip is read once for each of its cuts, and hashing it every time would take hours.
_LARGE_BYTES = 32 * 2**20
# A file system's clock may tick this slowly, and hide a second write within the tick.
_SETTLED_NS = 2 * 10**9


class _Identity(NamedTuple):
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


class PictureChanged(ImpastoError):
    """A picture, clip or mask was saved, replaced or removed after it was scanned."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} was changed or removed while it was being read.",
            "Finish saving or copying it, then try again.",
        )
        self.path = path


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_if_readable(path: Path) -> str | None:
    """Return `file_digest`, or None unless it is an ordinary file that can be read."""
    try:
        return file_digest(path) if path.is_file() else None
    except OSError:
        return None


@contextlib.contextmanager
def unchanged(path: Path, digest: str | None) -> Iterator[None]:
    """Raise PictureChanged unless the file has this digest for the whole of the block.

    A clip is too large to decode from a copy in memory. So the file is hashed before and after
    the block, and its timestamps reveal a write that was reverted in between.
    """
    before = _identity(path)
    _require(path, digest, before)
    try:
        yield
    except ImpastoError:  # A file that is half saved does not decode.
        _require(path, digest, before)
        raise
    _require(path, digest, before)


def _require(path: Path, digest: str | None, identity: _Identity) -> None:
    is_settled = time.time_ns() - max(identity.modified_ns, identity.changed_ns) > _SETTLED_NS
    try:
        is_hashed_once = is_settled and identity.size > _LARGE_BYTES
        found = _remembered_digest(path, identity) if is_hashed_once else file_digest(path)
        if found != digest or _identity(path) != identity:
            raise PictureChanged(path)
    except OSError as error:
        raise PictureChanged(path) from error


@functools.lru_cache(maxsize=256)
def _remembered_digest(path: Path, _: _Identity) -> str:
    return file_digest(path)


def _identity(path: Path) -> _Identity:
    try:
        status = path.stat()
    except OSError as error:
        raise PictureChanged(path) from error
    return _Identity(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
