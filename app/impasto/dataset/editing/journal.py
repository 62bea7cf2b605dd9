"""Makes every bulk change to a data set one that can be undone, whenever it was cut short.

A record is on the disk before its write begins, so a torn last line of a log means no write.
"""

import base64
import contextlib
import errno
import json
import os
import shutil
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import filelock

from impasto.dataset.editing.change_logs import (
    FORMAT,
    Log,
    Record,
    digest,
    history_folder,
    landmarks_near,
    logs_of,
    place_file,
    remember_moves,
    renamed_folders,
    unreadable,
)
from impasto.dataset.editing.change_logs import histories_folder as histories_folder
from impasto.dataset.editing.locks import file_lock
from impasto_system.errors import Refused
from impasto_system.files import WriteFailed, write_atomically


class ReadOnly(Refused):
    def __init__(self, path: Path) -> None:
        what = "folder" if path.is_dir() else "file"
        super().__init__(
            f"The {what} {path} is read-only.",
            "Make it writable, or work on a copy of the data set in a folder of your own.",
        )


@dataclass(frozen=True, slots=True)
class PastChange:
    label: str
    time: float  # Seconds since 1970.
    files: int
    folder: Path  # That it was made on, which can be a subfolder or a parent of the one asked for.


@dataclass(frozen=True, slots=True)
class Undone:
    label: str
    restored: tuple[Path, ...]
    edited_since: tuple[Path, ...]  # Left as they are.
    earlier_versions: Path | None  # A folder with what those held before the change.
    taken_back: Path | None  # A folder with what the restored ones held until the undo.


class Change:
    """Writes that `undo(root)` takes back together. One that alters nothing leaves no trace.

    An error does not roll it back: what was written stays, and can be undone.
    """

    def __init__(self, root: Path, label: str) -> None:
        self.root = Path(root).expanduser().resolve()
        self.label = label
        self._log: Path | None = None
        self._held = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def write(self, path: Path, content: bytes | None) -> None:
        """Replace, create or, with None, delete a file. A relative path is below the root."""
        path = self.root / path
        # A link is written through, so that it stays a link; deleting it spares its target.
        path = path.parent.resolve() / path.name if content is None else path.resolve()
        with file_lock(path):
            old = _content(path)
            if old == content:
                return
            require_folder_of(path)
            require_writable(path)
            name = path.relative_to(self.root) if path.is_relative_to(self.root) else path
            encoded = None if old is None else base64.b64encode(old).decode()
            log = self._log = self._log or self._begin(path)
            with _recorded(log, {"path": name.as_posix(), "old": encoded, "new": digest(content)}):
                _put(path, content)

    def _begin(self, first: Path) -> Path:
        folder = history_folder(self.root)
        remember_moves(self.root)
        header: Record = {"format": FORMAT, "root": str(self.root), "label": self.label}
        header["landmarks"] = landmarks_near(first, self.root)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder / "history.lock"):
                # Numbered, since the clock can be set back.
                taken = (int(file.stem) for file in folder.iterdir() if file.stem.isdecimal())
                log = folder / f"{max(taken, default=0) + 1:08d}.jsonl"
                self._held.enter_context(_lock(log))
                write_atomically(log, json.dumps(header | {"time": time.time()}))
        except OSError as error:
            raise WriteFailed(folder, error) from error
        return log


@contextlib.contextmanager
def _recorded(log: Path, record: Record) -> Iterator[None]:
    """Add the record before a write, and take it off again if the write fails."""
    length = None
    try:
        try:
            with log.open("ab") as file:
                length = file.tell()
                # The line break comes first, so that a torn record cannot spoil the next.
                file.write(b"\n" + json.dumps(record).encode())
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise WriteFailed(log, error) from error
        yield
    except WriteFailed:
        if length is not None:
            with contextlib.suppress(OSError):
                os.truncate(log, length)
        raise


def changes(root: Path) -> list[PastChange]:
    """List what can be undone in a folder, whichever folder it was done on, the newest first."""
    return [change for _, change in _past(Path(root).expanduser().resolve())]


def undo(root: Path) -> Undone:
    """Take back the newest change. If this is itself cut short, calling it again finishes it.

    Of a change that was made on a parent folder, the files outside `root` stay as they are, and
    can be undone there.
    """
    root = Path(root).expanduser().resolve()
    log, change = next(_past(root), (None, None))
    if log is None or change is None:
        raise Refused(
            f"There is nothing to undo in {root}.", "Give the folder that the change was made on."
        )
    if not root.is_dir():  # Or every file in it would count as deleted since.
        raise Refused(f"The folder {root} is not there.", "Connect its drive, or move it back.")
    remember_moves(root)
    try:
        with _lock(log.file):
            undone = _take_back(log, root)
            _drop_records(log, root)
    except filelock.Timeout as error:
        cause = f'The change "{change.label}" is still being made.'
        raise Refused(cause, "Wait for it to end, or cancel it.") from error
    except OSError as error:
        raise WriteFailed(log.file, error) from error
    return undone


def forget_changes() -> None:
    """Of every folder, with what undoing kept. A change that is under way stays."""
    for folder in histories_folder().glob("[0-9a-f]" * 32):
        try:
            with filelock.FileLock(folder / "history.lock"):
                for number in {file.name[:8] for file in folder.glob("[0-9]" * 8 + ".*")}:
                    _forget(folder / f"{number}.jsonl")
        except OSError as error:
            raise WriteFailed(folder, error) from error


def _forget(log: Path) -> None:
    with contextlib.suppress(filelock.Timeout), _lock(log):
        log.unlink(missing_ok=True)
        place_file(log).unlink(missing_ok=True)
        for kept in filter(Path.exists, _kept_folders(log)):
            shutil.rmtree(kept)


def _kept_folders(log: Path) -> tuple[Path, Path]:
    return log.with_suffix(".earlier"), log.with_suffix(".undone")


def require_folder_of(path: Path) -> None:
    """Writing would make a moved folder anew, and the file would lie there without its picture."""
    if not path.parent.is_dir():
        raise Refused(
            f"The folder {path.parent} is not there.", "Connect its drive, or move it back."
        )


def require_writable(path: Path) -> None:
    """Refuse a file that `Change.write` could not write, so that a long job fails at its start."""
    target = path.resolve()
    folder = next(parent for parent in target.parents if parent.exists())
    # Windows sets the read-only flag of a folder to mean something else.
    if not os.access(folder, os.W_OK) or (os.name != "nt" and _is_marked_read_only(folder)):
        raise ReadOnly(folder)
    if target.exists() and is_read_only(target):
        raise ReadOnly(target)


def is_read_only(file: Path) -> bool:
    """It has to be asked, since renaming over a file would get past that."""
    return not os.access(file, os.W_OK) or _is_marked_read_only(file)


def _is_marked_read_only(path: Path) -> bool:
    return not path.stat().st_mode & 0o222


def _take_back(log: Log, folder: Path) -> Undone:
    before: dict[str, str | None] = {}
    written: dict[str, set[str | None]] = {}
    for record in log.records():
        if not log.concerns(record, folder):
            continue
        name, old = record["path"], _decoded(record["old"])
        if name not in before or digest(old) not in written[name]:
            # Someone's edit between two of the change's own writes is the version to go back to.
            before[name], written[name] = record["old"], set()
        written[name].add(record["new"])

    restored, edited = [], []
    earlier, taken = _kept_folders(log.file)
    renamed = renamed_folders(log.root, written)
    for number, name in enumerate(before, start=1):
        path, old = log.root / name, _decoded(before[name])
        path = renamed.get(path.parent, path.parent) / path.name
        spare_name = f"{number}-{path.name}" if Path(name).is_absolute() else name
        with file_lock(path):
            now = _content(path)
            if now == old:
                continue
            if digest(now) in written[name] and path.parent.is_dir():
                require_writable(path)
                if now is not None:  # It may be an hour's painting.
                    write_atomically(taken / spare_name, now)
                _put(path, old)
                restored.append(path)
                continue
        edited.append(path)
        if old is not None:
            write_atomically(earlier / spare_name, old)
    kept = (each if each.exists() else None for each in (earlier, taken))
    return Undone(log.label, tuple(restored), tuple(edited), *kept)


def _drop_records(log: Log, folder: Path) -> None:
    rest = [json.dumps(each).encode() for each in log.records() if not log.concerns(each, folder)]
    if rest:
        with log.file.open("rb") as lines:
            header = lines.readline()
        write_atomically(log.file, header + b"\n".join(rest))
    else:
        log.file.unlink()
        place_file(log.file).unlink(missing_ok=True)


def _past(root: Path) -> Iterator[tuple[Log, PastChange]]:
    for log in logs_of(root):
        try:
            files = len({each["path"] for each in log.records() if log.concerns(each, root)})
        except FileNotFoundError:  # Undone in this very moment.
            continue
        except (OSError, KeyError, TypeError) as error:
            raise unreadable(log.file) from error
        if files:
            yield log, PastChange(log.label, log.time, files, log.root)


def _lock(log: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(log.with_name(f"{log.name}.lock"), timeout=0, thread_local=False)


def _decoded(old: str | None) -> bytes | None:
    return None if old is None else base64.b64decode(old)


def _content(path: Path) -> bytes | None:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise OSError(errno.EINVAL, "it is not an ordinary file")
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise WriteFailed(path, error) from error


def _put(path: Path, content: bytes | None) -> None:
    try:
        if content is None:
            path.unlink()
        else:
            write_keeping_mode(path, content)
    except OSError as error:
        raise WriteFailed(path, error) from error


def write_keeping_mode(path: Path, content: bytes) -> None:
    mode = path.stat().st_mode if path.exists() else None
    write_atomically(path, content)
    if mode is not None:
        with contextlib.suppress(OSError):
            path.chmod(mode)
