"""Appends events to a run's file, and follows it from another process."""

import contextlib
import os
import threading
from pathlib import Path

from impasto.runs.events import Event, decode, encode


class EventWriter:
    """Only the holder of the run's engine lock may have one."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("a+b", buffering=0)
        self._lock = threading.Lock()
        self._unwritten = b""
        self._drop_unfinished_line()

    def write(self, event: Event) -> None:
        # A full disk must not end the run: the lines wait here until there is room.
        with self._lock, contextlib.suppress(OSError):
            self._unwritten += encode(event)
            while self._unwritten:
                self._unwritten = self._unwritten[self._file.write(self._unwritten) :]

    def close(self) -> None:
        self._file.close()

    def _drop_unfinished_line(self) -> None:
        end = self._file.seek(0, os.SEEK_END)
        while end:
            start = self._file.seek(max(0, end - 4096))
            if (newline := self._file.read(end - start).rfind(b"\n")) >= 0:
                end = start + newline + 1
                break
            end = start
        self._file.truncate(end)


class EventReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self.is_behind = False

    def read(self, most_bytes: int | None = None) -> list[Event]:
        """The whole lines that are new since the last call, or about `most_bytes` of them."""
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                lines = file.readlines(most_bytes or -1)
                self.is_behind = bool(most_bytes and file.read(1))
        except OSError:
            lines, self.is_behind = [], False
        if lines and not lines[-1].endswith(b"\n"):
            lines.pop()
        self._offset += sum(map(len, lines))
        return [event for event in map(decode, lines) if event]
