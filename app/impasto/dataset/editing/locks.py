"""Locks that keep concurrent edits of a dataset, from any process, from overwriting each other.

The locks live in Impasto's data folder and are keyed by file, not by the folder that a command was
given, so they also hold between a folder and its parent. They are reentrant.
"""

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from impasto_system.home import data_folder
from impasto_system.progress import SILENT, Reporter

# Files hash onto this many locks, so the editor seldom waits for a job that writes other files.
_FILE_LOCKS = 64


def file_lock(path: Path) -> contextlib.AbstractContextManager[None]:
    """Lock a caption, mask or list file. Hold it from reading the file until writing it."""
    target = path.resolve()
    # cat.txt, cat.caption and cat.jpg.txt can caption the same picture, so they share a lock.
    name = str(target.parent / target.name.partition(".")[0]).casefold()
    return _holding(f"file-{zlib.crc32(os.fsencode(name)) % _FILE_LOCKS}", SILENT)


def bulk_lock(reporter: Reporter) -> contextlib.AbstractContextManager[None]:
    """Lock out other bulk edits, from reading many captions until all are saved."""
    return _holding("bulk", reporter)


@contextlib.contextmanager
def _holding(name: str, reporter: Reporter) -> Iterator[None]:
    file = data_folder() / "locks" / f"{name}.lock"
    with contextlib.ExitStack() as held:
        while True:
            try:
                file.parent.mkdir(parents=True, exist_ok=True)
                lock = FileLock(file, is_singleton=True)
                held.enter_context(lock.acquire(timeout=0.5, poll_interval=0.005))
            except Timeout:
                reporter.progress("Waiting for another edit to end")
                continue
            except OSError:
                # Go on unlocked: a typed caption must still save, and bulk edits cannot log anyway.
                pass
            break
        yield
