"""A small list in the data folder that several processes edit."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from impasto_system.files import WriteFailed
from impasto_system.home import data_folder
from impasto_system.store import DamagedStore, Store


@dataclass(frozen=True)
class SharedList:
    name: str
    # An entry that fails this is dropped, and the others are kept.
    is_sound: Callable[[Any], bool]

    def read(self) -> list[Any]:
        """Return the entries. It takes no lock and writes nothing, so it works on a full drive."""
        stored, _ = self._read()
        return list(filter(self.is_sound, stored))

    @contextlib.contextmanager
    def editing(self) -> Iterator[list[Any]]:
        """Yield the entries to be changed in place, and store them afterwards."""
        with self._store.locked():
            stored, failure = self._read()
            entries = list(filter(self.is_sound, stored))
            yield entries
            if entries == stored:
                return
            if failure:  # A write would lose the entries that could not be read.
                raise WriteFailed(self._store.path, failure) from failure
            self._store.write({"entries": entries})

    @property
    def _store(self) -> Store:
        return Store(data_folder() / f"{self.name}.json")

    def _read(self) -> tuple[list[Any], OSError | None]:
        try:
            return self._store.read(lambda content: list(content["entries"])) or [], None
        except DamagedStore:
            return [], None
        except OSError as error:  # For example, while a backup program holds the file.
            return [], error
