"""What the cache holds, and clearing it.

The cache folder is Impasto's alone, wherever `IMPASTO_HOME` is, so each part is deleted whole.
"""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from impasto.machine.folder_users import require_no_user
from impasto.runs import history
from impasto_installers.environments import lock_file
from impasto_system.errors import ImpastoError, Refused
from impasto_system.files import PARTIAL_PATTERN, partial_beside
from impasto_system.home import cache_folder


@dataclass(frozen=True)
class Part:
    holds: str
    # The names of this part's files and folders in the cache folder.
    names: tuple[str, ...]

    def size(self) -> int:
        return sum(folder_bytes(cache_folder() / name) for name in self.names)


PARTS = {
    "encoded": Part("Cached latents and text embeddings", ("encoded",)),
    "scans": Part("Sizes and checksums of your pictures", ("scans",)),
    "models": Part(
        "Converted captioners, and models' configs",
        ("captioning", "digests", "blueprints", "vocabularies"),
    ),
    "kernels": Part(
        "Compiled code, and what works on the GPU",
        ("compiled", "miopen", "workarounds.json", "probe", "speeds"),
    ),
    "bench": Part("The photos and random models of benchmarks", ("bench",)),
    "packages": Part("Packages that set-up downloaded", ("uv",)),
}
# These record their own paths, so after a move they are made again.
UNMOVABLE = ("compiled", "uv")


def folder_bytes(path: Path) -> int:
    """Return the size of a folder or a file. Links are not followed, so a model counts once."""
    files = (Path(parent, name) for parent, _, names in os.walk(path) for name in names)
    total = 0
    for file in files if path.is_dir() else [path]:
        with contextlib.suppress(OSError):
            total += file.lstat().st_size
    return total


def cache_bytes() -> int:
    return sum(part.size() for part in PARTS.values())


def clear_cache(parts: Iterable[str] = PARTS) -> None:
    if any(run.is_alive() for run in history.known_runs()):
        raise Refused("A run is using the cache.", "Clear it when no run is going or waiting.")
    require_no_user("the cache")
    folder = cache_folder()
    try:
        with no_set_up():
            delete_parts(folder, parts)
    except OSError as failure:
        raise ImpastoError(
            f"Not all of the cache in {folder} could be deleted: {failure.strerror or failure}.",
            "Close any program that uses it, then try again.",
        ) from failure


def delete_parts(folder: Path, parts: Iterable[str]) -> None:
    """Delete all that can be deleted of these parts, and then raise any OSError."""
    entries, failure = [folder / name for part in parts for name in PARTS[part].names], None
    # Also delete the leftovers of an interrupted clearing.
    for entry in [*entries, *folder.glob(PARTIAL_PATTERN)]:
        try:
            _delete(entry)
        except OSError as error:
            failure = error
    if failure:
        raise failure


@contextlib.contextmanager
def no_set_up() -> Iterator[None]:
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(FileLock(lock_file(), timeout=0))
        except Timeout:
            raise Refused("A set-up is using the cache.", "Wait until that has ended.") from None
        except OSError:  # For example a full drive, on which no set-up can be running either.
            pass
        yield


def _delete(entry: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        if entry.is_symlink() or not entry.is_dir():
            entry.unlink()
        else:
            # Rename first, so that a half-deleted folder is never taken for a whole one.
            shutil.rmtree(entry.rename(partial_beside(entry)))
