"""A batch is the folder that holds a sweep's runs. Its name is the batch's."""

import contextlib
from pathlib import Path

from impasto.runs.folder import RunFolder
from impasto_system.store import Store

_MARK = "sweep.json"


def mark_batch(folder: Path) -> None:
    """Make a folder a batch."""
    Store(folder / _MARK).write({})


def remove_if_empty(folder: Path) -> None:
    """Remove a batch whose runs are all deleted, so that its name is free again."""
    with contextlib.suppress(OSError):
        if list(folder.iterdir()) == [folder / _MARK]:
            (folder / _MARK).unlink()
            folder.rmdir()


def is_batch(folder: Path) -> bool:
    return (folder / _MARK).is_file()


def batch_of(run: RunFolder) -> str | None:
    """Return the name of the batch that a run belongs to."""
    return run.path.parent.name if is_batch(run.path.parent) else None
