"""A JSON file with a format version: the one way in which Impasto stores small state."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from impasto_system.documents import load_json
from impasto_system.errors import Refused, require_known_format
from impasto_system.files import WriteFailed, retry_if_locked, write_atomically

T = TypeVar("T")


class DamagedStore(Refused):
    """The file is there, but is not what Impasto wrote."""


@dataclass(frozen=True)
class Store:
    path: Path
    format: int = 1

    def read(self, parse: Callable[[dict[str, Any]], T]) -> T | None:
        """Return what `parse` makes of the content, or None if there is no file.

        Raises DamagedStore, Refused for a later release's file, and OSError for an unreadable one.
        """
        try:
            content = load_json(retry_if_locked(self.path.read_bytes))
            require_known_format(int(content.pop("format")), self.format, self.path)
            return parse(content)
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
            raise DamagedStore(f"{self.path} is damaged.", "Mend it or delete it.") from error

    def read_or_refuse(self, parse: Callable[[dict[str, Any]], T]) -> T | None:
        """Read as `read` does, but raise Refused for an unreadable file too."""
        try:
            return self.read(parse)
        except OSError as error:
            cause = f"Could not read {self.path}: {error.strerror}."
            raise Refused(cause, "Close any program that has it open.") from error

    def write(self, content: Mapping[str, Any]) -> None:
        write_atomically(self.path, json.dumps({"format": self.format, **content}, indent=1))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes from editing the file between a read and a write."""
        # The start scripts use stores before any library is installed.
        from filelock import FileLock

        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            held = FileLock(self.path.with_suffix(".lock")).acquire(poll_interval=0.01)
        except OSError as error:
            raise WriteFailed(self.path, error) from error
        with held:
            yield
