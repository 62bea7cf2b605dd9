"""Caches what a scan measured of each file, so that the next scan decodes only changed files."""

import contextlib
import hashlib
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ConfigDict, TypeAdapter

from impasto.dataset.media.appearance import Appearance
from impasto.dataset.media.pictures import READER_VERSION, Size
from impasto.dataset.media.timing import Timing
from impasto_system.errors import Refused
from impasto_system.files import WriteFailed
from impasto_system.home import cache_folder
from impasto_system.store import Store

_SECOND = 10**9


class Measured(NamedTuple):
    stamp: str | None  # Changes whenever the file does. None if the file is too recent to be sure.
    size: Size
    digest: str
    appearance: Appearance
    timing: Timing | None  # Of a clip, or of an animation that was scanned as one.
    parts: dict[str, Appearance]  # Of its crops or cuts, by the digest of their content.


_ROW = TypeAdapter(Measured, config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64"))


def stamp_of(status: os.stat_result) -> str | None:
    # A second write within one tick of the file system's clock would leave the stamp as it is.
    # FAT, which memory cards have, ticks every two seconds.
    tick = 2 * _SECOND if status.st_mtime_ns % (_SECOND // 100) == 0 else _SECOND // 50
    if abs(time.time_ns() - status.st_mtime_ns) < tick:
        return None
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def load_index(root: Path) -> dict[str, Measured]:
    """Read a folder's index, by path. Return {} if it is damaged or of another READER_VERSION."""

    def parse(stored: dict[str, Any]) -> dict[str, Measured]:
        files = stored["files"] if stored["reader"] == READER_VERSION else {}
        return {path: _ROW.validate_python(row) for path, row in files.items()}

    try:
        return _store(root).read(parse) or {}
    except (Refused, OSError):
        return {}


def save_index(root: Path, index: dict[str, Measured]) -> None:
    files = {path: _ROW.dump_python(measured, mode="json") for path, measured in index.items()}
    # A full or read-only cache costs time at the next scan, and is no reason to fail this one.
    with contextlib.suppress(WriteFailed):
        _store(root).write({"reader": READER_VERSION, "files": files})


def _store(root: Path) -> Store:
    name = hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:32]
    return Store(cache_folder() / "scans" / f"{name}.json")
