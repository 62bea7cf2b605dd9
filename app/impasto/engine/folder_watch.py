"""Notices that a run's folder was renamed or deleted under its engine, and finds it a new one."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import BinaryIO

import psutil

from impasto.runs.folder import RESCUED, RunFolder, unused_folder
from impasto_system.files import WriteFailed, write_atomically
from impasto_system.home import data_folder


class FolderWatch:
    """Keeps the events file open: that reveals a rename, and stays readable after a deletion."""

    def __init__(self, run: RunFolder) -> None:
        self._events: BinaryIO = run.events.open("rb")
        self._identity = os.fstat(self._events.fileno())
        self._small_files: dict[str, bytes] = {}
        self.note_files(run)

    def note_files(self, run: RunFolder) -> None:
        """Keep in memory the small files that a resume needs besides a checkpoint."""
        for file in (run.config, run.choices, run.pictures):
            with contextlib.suppress(OSError):
                self._small_files[file.name] = file.read_bytes()

    def is_at(self, run: RunFolder) -> bool:
        # Windows deletes all of a folder but the files that are open.
        if run.config.name in self._small_files and not run.exists():
            return False
        try:
            return os.path.samestat(self._identity, run.events.stat())
        except OSError:
            return False

    def renamed_folder(self) -> RunFolder | None:
        places = (RunFolder(Path(file.path).parent) for file in psutil.Process().open_files())
        return next(filter(self.is_at, places), None)

    def rebuilt_folder(self, lost: RunFolder) -> RunFolder:
        """Write the run's settings and events to a new folder. Raises WriteFailed."""
        name = f"{lost.path.name}{RESCUED}"
        try:
            return self._rebuilt_in(unused_folder(data_folder() / "runs", name))
        except WriteFailed:
            if not lost.path.parent.is_dir():
                raise
            return self._rebuilt_in(unused_folder(lost.path.parent, name))

    def _rebuilt_in(self, run: RunFolder) -> RunFolder:
        history = b""
        with contextlib.suppress(OSError):
            self._events.seek(0)
            history = self._events.read()
        try:
            for file_name, content in (self._small_files | {run.events.name: history}).items():
                write_atomically(run.path / file_name, content)
        except WriteFailed:
            shutil.rmtree(run.path, ignore_errors=True)
            raise
        return run

    def close(self) -> None:
        self._events.close()
