"""A batch is the folder that holds a sweep's runs. Its name is the batch's."""

from pathlib import Path

from impasto.runs.folder import RunFolder
from impasto_system.store import Store

_MARK = "sweep.json"


def mark_batch(folder: Path) -> None:
    """Make a folder a batch."""
    Store(folder / _MARK).write({})


def is_batch(folder: Path) -> bool:
    return (folder / _MARK).is_file()


def batch_of(run: RunFolder) -> str | None:
    """Return the name of the batch that a run belongs to."""
    return run.path.parent.name if is_batch(run.path.parent) else None
