"""What the cache holds, and clearing it.

`IMPASTO_HOME` may be a folder that already had a `cache` of its owner's. So only what has the very
names that Impasto gives is counted or deleted.
"""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from impasto.runs import history
from impasto_installers.environments import lock_file
from impasto_system.errors import ImpastoError, Refused
from impasto_system.files import PARTIAL_PATTERN, partial_beside
from impasto_system.home import cache_folder


@dataclass(frozen=True)
class Part:
    holds: str
    # Of its files and whole folders, below the cache folder.
    patterns: tuple[str, ...]

    def entries(self) -> Iterator[Path]:
        for pattern in self.patterns:
            yield from cache_folder().glob(pattern)

    def size(self) -> int:
        return sum(map(folder_bytes, self.entries()))


def _hex(digits: int) -> str:
    return "[0-9a-f]" * digits


def _within(folder: str, *names: str) -> tuple[str, ...]:
    """With what a killed writer, or a killed clearing, left there."""
    return tuple(f"{folder}/{name}" for name in (*names, PARTIAL_PATTERN))


PARTS = {
    "encoded": Part("Encoded pictures and captions", _within(f"encoded/*/{_hex(2)}", _hex(38))),
    "scans": Part("What scans found", _within("scans", f"{_hex(32)}.jsonl")),
    "models": Part(
        "Converted captioners; models' digests, configs and vocabularies",
        (
            *_within("captioning", f"onnx[0-9]-{_hex(16)}"),
            *_within("digests", _hex(64)),
            *_within("blueprints", "*-*-[0-9]*.[0-9]*.[0-9]*"),
            *_within("vocabularies", _hex(16)),
        ),
    ),
    "kernels": Part(
        "Compiled code, and what works on the card",
        (
            *_within(".", "compiled", "miopen", "workarounds.json"),
            *_within("probe", _hex(20)),
        ),
    ),
    "packages": Part("Packages that set-up downloaded", ("uv",)),
}


def folder_bytes(folder: Path) -> int:
    """Or a file's. Links are not followed, so a cached model counts once."""
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    total = 0
    for file in files if folder.is_dir() else [folder]:
        with contextlib.suppress(OSError):
            total += file.lstat().st_size
    return total


def cache_bytes() -> int:
    return sum(part.size() for part in PARTS.values())


def clear_cache(parts: Iterable[str] = PARTS) -> None:
    if any(run.is_alive() for run in history.known_runs()):
        raise Refused("A run is using the cache.", "Clear it when no run is going or waiting.")
    failure = None
    with _no_set_up():
        for entry in [entry for name in parts for entry in PARTS[name].entries()]:
            try:
                _delete(entry)
            except OSError as error:
                failure = error
    if failure:
        raise ImpastoError(
            f"Not all of the cache in {cache_folder()} could be deleted: "
            f"{failure.strerror or failure}.",
            "Close any program that uses it, then try again.",
        ) from failure


@contextlib.contextmanager
def _no_set_up() -> Iterator[None]:
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(FileLock(lock_file(), timeout=0))
        except Timeout:
            raise Refused("A set-up is using the cache.", "Clear it when that has ended.") from None
        except OSError:  # As on a full drive, where no set-up gets far either.
            pass
        yield


def _delete(entry: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        if entry.is_symlink() or not entry.is_dir():
            entry.unlink()
        else:
            # Half a folder would be taken for a whole one.
            shutil.rmtree(entry.rename(partial_beside(entry)))
