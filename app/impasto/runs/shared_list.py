"""A small list in the data folder that several processes edit."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from impasto_system.documents import load_json
from impasto_system.errors import require_known_format
from impasto_system.files import WriteFailed, retry_if_locked, write_atomically
from impasto_system.home import data_folder

FORMAT = 1


def read_list(name: str, is_sound: Callable[[Any], bool]) -> list[Any]:
    """Return the sound entries. It takes no lock and writes nothing, so a full drive will do."""
    with contextlib.suppress(OSError):
        return list(filter(is_sound, _read(data_folder() / f"{name}.json")))
    return []


@contextlib.contextmanager
def editing(name: str, is_sound: Callable[[Any], bool] = bool) -> Iterator[list[Any]]:
    """Entries that are not sound are dropped, and the others kept."""
    path = data_folder() / f"{name}.json"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(path.with_suffix(".lock")).acquire(poll_interval=0.01)
    except OSError as error:
        raise WriteFailed(path, error) from error
    with held:
        unreadable = None
        try:
            before = _read(path)
        except OSError as error:  # As while a backup program holds it.
            before, unreadable = [], error
        entries = list(filter(is_sound, before))
        yield entries
        if entries != before:
            if unreadable:  # A write would lose its entries.
                raise WriteFailed(path, unreadable) from unreadable
            write_atomically(path, json.dumps({"format": FORMAT, "entries": entries}, indent=1))


def _read(path: Path) -> list[Any]:
    try:
        stored = load_json(retry_if_locked(path.read_bytes))
        require_known_format(stored["format"], FORMAT, path)
        return list(stored["entries"])
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        return []
