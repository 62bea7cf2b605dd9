"""Remembers which files decoded, so that the next scan of a folder reads only what changed."""

import base64
import contextlib
import hashlib
import json
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

from impasto.dataset.media.appearance import LIKENESS_BYTES, Appearance
from impasto.dataset.media.pictures import READER_VERSION
from impasto.dataset.media.timing import Timing
from impasto_system.files import WriteFailed, replacing
from impasto_system.home import cache_folder

_HEADER = {"format": 4, "reader": READER_VERSION}
_SECOND = 10**9


class Measured(NamedTuple):
    stamp: str | None  # Changes whenever the file does; None where that is not certain.
    width: int
    height: int
    digest: str
    appearance: Appearance
    timing: Timing | None = None  # Of a clip, or of an animation that was scanned as one.


def stamp_of(status: os.stat_result) -> str | None:
    # A second write within one tick of the file system's clock would leave the stamp as it is.
    # FAT, which memory cards have, ticks every two seconds.
    tick = 2 * _SECOND if status.st_mtime_ns % (_SECOND // 100) == 0 else _SECOND // 50
    if abs(time.time_ns() - status.st_mtime_ns) < tick:
        return None
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def load_index(root: Path) -> dict[str, Measured]:
    """By path below the root. An index that is damaged, or of another release, counts as empty."""
    try:
        with _index_file(root).open("rb") as file:
            if json.loads(file.readline()) != _HEADER:
                return {}
            return dict(_from_row(json.loads(line)) for line in file)
    except (OSError, ValueError, TypeError):
        return {}


def save_index(root: Path, index: dict[str, Measured]) -> None:
    # A full or read-only cache costs time at the next scan, and is no reason to fail this one.
    with contextlib.suppress(WriteFailed), replacing(_index_file(root), durable=False) as file:
        file.write(json.dumps(_HEADER).encode() + b"\n")
        for path, measured in index.items():
            file.write(json.dumps(_as_row(path, measured)).encode() + b"\n")


def _as_row(path: str, measured: Measured) -> list[Any]:
    stamp, width, height, digest, (likeness, *rest), timing = measured
    looks = [base64.b64encode(likeness).decode(), *rest]
    return [path, stamp, width, height, digest, *looks, *(timing or ())]


def _from_row(row: list[Any]) -> tuple[str, Measured]:
    (
        path,
        stamp,
        width,
        height,
        digest,
        likeness,
        edge_width,
        transparent,
        animated,
        suspect,
        *clip,
    ) = row
    flags = map(bool, (transparent, animated, suspect))
    appearance = Appearance(base64.b64decode(likeness), float(edge_width), *flags)
    if len(appearance.likeness) != LIKENESS_BYTES:
        raise ValueError("damaged likeness")
    timing = Timing(*clip) if clip else None
    return path, Measured(stamp, int(width), int(height), digest, appearance, timing)


def _index_file(root: Path) -> Path:
    name = hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:32]
    return cache_folder() / "scans" / f"{name}.jsonl"
