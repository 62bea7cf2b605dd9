"""Reads the logs of changes, and finds those of a folder even after it has moved.

A log is a file of JSON lines in Impasto's data folder: a header, then a record for each write.
Nothing is put into a data set to mark it. One that has moved is known by what is in it.
"""

import contextlib
import functools
import hashlib
import heapq
import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from impasto_system.errors import Refused, require_known_format
from impasto_system.files import write_atomically
from impasto_system.home import data_folder

FORMAT = 1
Record = dict[str, Any]
_Places = Callable[[], list[Path]]
_LANDMARKS = 8
_SIDE_FILES = (".txt", ".caption", ".json", ".jsonl", ".csv", "-masklabel.png")
# How much is compared to recognise a folder: the first records of the newest logs.
_SAMPLED_LOGS, _SAMPLED_RECORDS = 3, 16


@dataclass(frozen=True)
class Log:
    file: Path
    label: str
    time: float
    # Where the folder that the change was made on is now.
    root: Path
    # Some of its pictures, with their sizes in bytes. The logs of 0.1.0 have none.
    landmarks: dict[str, int]
    # Whether `root` has just been found, and is not stored yet.
    has_moved: bool = False

    def records(self) -> Iterator[Record]:
        with self.file.open("rb") as lines:
            lines.readline()
            for line in lines:
                # A torn record's write never began.
                with contextlib.suppress(ValueError):
                    yield json.loads(line)

    def concerns(self, record: Record, folder: Path) -> bool:
        """Of a change that was made on a parent of `folder`, only the files in `folder` count."""
        file: Path = self.root / record["path"]
        return self.root.is_relative_to(folder) or file.is_relative_to(folder)


def histories_folder() -> Path:
    return data_folder() / "history"


def history_folder(root: Path) -> Path:
    return histories_folder() / hashlib.sha256(os.fsencode(root)).hexdigest()[:32]


def place_file(log: Path) -> Path:
    """Name the file that says where a log's folder has moved to."""
    return log.with_suffix(".place")


def logs_of(folder: Path) -> Iterator[Log]:
    """List the changes that were made on a folder, inside it or above it, the newest first."""
    own, places = history_folder(folder), functools.cache(lambda: _places_around(folder))
    histories = []
    for history in histories_folder().glob("[0-9a-f]" * 32):
        logs = _relocated(list(_read_history(history, is_asked_for=history == own)), places)
        histories.append([log for log in logs if _is_related(log.root, folder)])
    # Within one history the numbers decide, since the clock can be set back.
    return iter(heapq.merge(*histories, key=lambda log: log.time, reverse=True))


def remember_moves(folder: Path) -> None:
    """Call this before changing a folder, which can then no longer be known by its captions."""
    with contextlib.suppress(Refused):
        for log in logs_of(folder):
            if log.has_moved:
                write_atomically(place_file(log.file), json.dumps(str(log.root)))


def landmarks_near(path: Path, root: Path) -> dict[str, int]:
    """Choose some pictures beside a file, by which `root` can be recognised elsewhere."""
    folder = path.parent if path.is_relative_to(root) else root
    with contextlib.suppress(OSError):
        files = (file for file in folder.iterdir() if not file.name.startswith("."))
        pictures = (f for f in files if not f.name.lower().endswith(_SIDE_FILES) and f.is_file())
        chosen = itertools.islice(pictures, _LANDMARKS)
        return {file.relative_to(root).as_posix(): file.stat().st_size for file in chosen}
    return {}


def renamed_folders(root: Path, written: Mapping[str, set[str | None]]) -> dict[Path, Path]:
    """Find where subfolders of a change have gone. `written` has the digests that it wrote."""
    by_folder: dict[Path, dict[str, set[str | None]]] = {}
    for name, digests in written.items():
        by_folder.setdefault((root / name).parent, {})[Path(name).name] = digests
    gone = [folder for folder in by_folder if not folder.is_dir()]
    free = [folder for folder in _folders_in(root) if folder not in by_folder] if gone else []
    found = {}
    for folder in gone:
        sample = dict(itertools.islice(by_folder[folder].items(), _SAMPLED_RECORDS))
        if place := next((each for each in free if _holds_most(each, sample)), None):
            found[folder] = place
            free.remove(place)
    return found


def digest(content: bytes | None) -> str | None:
    return None if content is None else hashlib.sha256(content).hexdigest()


def _places_around(folder: Path) -> list[Path]:
    """List where a folder can have moved to, if its changes are to concern this one."""
    inside = list(_folders_in(folder))
    return [*inside, *folder.parents] if inside else []


def _read_history(history: Path, is_asked_for: bool) -> Iterator[Log]:
    """Read the newest first. A fault in one folder's history does not stop work on another."""
    for file in sorted(history.glob("[0-9]*.jsonl"), reverse=True):
        try:
            with file.open("rb") as lines:
                header = json.loads(lines.readline())
            require_known_format(header["format"], FORMAT, file)
            place = place_file(file)
            root = Path(json.loads(place.read_bytes()) if place.exists() else header["root"])
            landmarks = dict(header.get("landmarks", {}))
            yield Log(file, header["label"], float(header["time"]), root, landmarks)
        except FileNotFoundError:  # Undone in this very moment.
            continue
        except (Refused, OSError, ValueError, KeyError, TypeError) as error:
            if is_asked_for:
                raise error if isinstance(error, Refused) else unreadable(file) from None


def unreadable(log: Path) -> Refused:
    cause = f"The record of a change, {log}, cannot be read."
    return Refused(cause, "Move it away to reach the other changes.")


def _is_related(root: Path, folder: Path) -> bool:
    if root == folder:
        return True
    return (root.is_relative_to(folder) or folder.is_relative_to(root)) and root.is_dir()


def _relocated(logs: list[Log], places: _Places) -> list[Log]:
    """Give a new root to those whose own is gone, or has become another folder."""
    away = [log for log in logs if not _is_in_place(log)]
    found: dict[Path, Log] = {}
    for root in {log.root for log in away}:
        group = [log for log in away if log.root == root]
        if place := _find(group[:_SAMPLED_LOGS], places):
            found |= {log.file: replace(log, root=place, has_moved=True) for log in group}
    return [found.get(log.file, log) for log in logs]


def _is_in_place(log: Log) -> bool:
    with contextlib.suppress(OSError):
        return bool(_landmarks_in(log.root, log)) if log.landmarks else log.root.is_dir()
    return False


def _find(logs: list[Log], places: _Places) -> Path | None:
    written: dict[str, set[str | None]] = {}
    with contextlib.suppress(OSError, KeyError, TypeError):
        for log in logs:
            for record in itertools.islice(log.records(), _SAMPLED_RECORDS):
                if not Path(record["path"]).is_absolute():
                    written.setdefault(record["path"], set()).add(record["new"])
    if marked := [log for log in logs if log.landmarks]:
        # Another data set can have the same captions, and a copy of the pictures other ones.
        fitting = (
            place
            for place in places()
            if any(2 * _landmarks_in(place, log) > len(log.landmarks) for log in marked)
            and any(_digest_of(place / name) in digests for name, digests in written.items())
        )
    else:
        fitting = (place for place in places() if _holds_most(place, written))
    return next(fitting, None)


def _landmarks_in(folder: Path, log: Log) -> int:
    count = 0
    for name, size in log.landmarks.items():
        with contextlib.suppress(OSError):
            count += (folder / name).stat().st_size == size
    return count


def _holds_most(folder: Path, written: Mapping[str, set[str | None]]) -> bool:
    """Tell whether at least half of the files are as written. Deleted ones say nothing."""
    files = {name: digests - {None} for name, digests in written.items() if digests != {None}}
    same = sum(_digest_of(folder / name) in digests for name, digests in files.items())
    return 2 * same >= len(files) > 0


def _digest_of(file: Path) -> str | None:
    with contextlib.suppress(OSError):
        return digest(file.read_bytes()) if file.is_file() else None
    return None


def _folders_in(root: Path) -> Iterator[Path]:
    """List `root` and all the folders below it that are not hidden."""
    for folder, below, _ in os.walk(root):
        below[:] = sorted(name for name in below if not name.startswith("."))
        yield Path(folder)
