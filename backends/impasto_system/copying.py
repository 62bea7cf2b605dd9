"""Copies many files, with progress and a check for room. Each appears whole or not at all."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from impasto_system.errors import Refused
from impasto_system.files import PARTIAL_PATTERN, explaining_paths, free_bytes, replacing
from impasto_system.progress import Reporter

_CHUNK_BYTES = 8 * 2**20


def files_at(path: Path, _above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield a file, or all that a folder holds. Links are followed, but not in circles."""
    if path.is_file() and not path.match(PARTIAL_PATTERN):
        yield path
    elif path.is_dir() and (real := path.resolve()) not in _above:
        for child in sorted(path.iterdir()):
            yield from files_at(child, (*_above, real))


def require_room(folder: Path, needed: int) -> None:
    if needed > (free := free_bytes(folder)):
        raise Refused(
            f"That needs {needed / 2**20:,.0f} MiB in {folder}, and {free / 2**20:,.0f} are free.",
            "Free some space on that drive, or choose another.",
        )


def copy_files(
    copies: Mapping[Path, Path], reporter: Reporter, stage: str, may_link: bool = False
) -> None:
    """Make each key a copy of its value. `may_link` allows hard links, which take no time."""
    with explaining_paths():
        sizes = {copy: source.stat().st_size for copy, source in copies.items()}
        done, total = 0, sum(sizes.values())
        for copy, source in copies.items():
            reporter.progress(stage, done, total)
            if not (may_link and _link(source, copy)):
                with source.open("rb") as original, replacing(copy) as file:
                    while chunk := original.read(_CHUNK_BYTES):
                        file.write(chunk)
                        reporter.progress(stage, done + file.tell(), total)
                # Runs are listed by their files' times. Some network drives cannot set them.
                with contextlib.suppress(OSError):
                    stat = source.stat()
                    os.utime(copy, ns=(stat.st_atime_ns, stat.st_mtime_ns))
            done += sizes[copy]


def _link(source: Path, copy: Path) -> bool:
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.hardlink_to(source.resolve())
    except OSError:  # It is on another drive, or on one that has no links.
        return False
    return True
