"""Remembers which files an unfinished job has written, so that the same job goes on from there."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from impasto.captioning.request import Request
from impasto_system.errors import Refused
from impasto_system.files import WriteFailed
from impasto_system.home import data_folder

# Part of the file's name. A job that another format began starts afresh.
FORMAT = 1


class Ledger:
    """A line is added before each write, with a digest of what the file held until then.

    So a file that differs from its line is done, however the job ended, and one that was put back
    by an undo is not.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._before: dict[str, str | None] = {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with contextlib.suppress(ValueError):  # A crash tore it, so its write never began.
                name, digest = json.loads(line)
                self._before[name] = digest

    def is_done(self, file: Path) -> bool:
        return str(file) in self._before and self._before[str(file)] != digest_of(file)

    def will_write(self, file: Path) -> None:
        try:
            with self._path.open("a", encoding="ascii") as lines:
                lines.write(f"\n{json.dumps([str(file), digest_of(file)])}")
                lines.flush()
                os.fsync(lines.fileno())
        except OSError as error:
            raise WriteFailed(self._path, error) from error


@contextlib.contextmanager
def open_ledger(root: Path, request: Request) -> Iterator[Ledger]:
    """One job of a kind at a time for each folder. Ending without an error closes the account."""
    noun = "mask" if request.kind == "mask" else "caption"
    folder = data_folder() / "captioning" / f"{noun}-{_digest(os.fsencode(root))}"
    what = request.model_dump(exclude={"folder", "backend", "gpu", "cpu"})
    path = folder / f"ledger{FORMAT}-{_digest(json.dumps(what, default=str).encode())}.jsonl"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = FileLock(folder / "job.lock").acquire(timeout=2)
    except Timeout:
        cause = f"Another job is writing {noun}s in {root}."
        raise Refused(cause, "Wait for it to end, or cancel it.") from None
    except OSError as error:
        raise WriteFailed(folder, error) from error
    with held:
        # Another job is about to change the files that those speak of.
        for other in set(folder.glob("ledger*.jsonl")) - {path}:
            other.unlink()
        yield Ledger(path)
        path.unlink(missing_ok=True)


def digest_of(file: Path) -> str | None:
    try:
        return _digest(file.read_bytes()) if file.is_file() else None
    except OSError:
        return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
