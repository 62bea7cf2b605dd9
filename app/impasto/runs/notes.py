"""The user's own notes on a run."""

from pydantic import TypeAdapter

from impasto.runs.folder import RunFolder
from impasto_system.store import Store
from impasto_system.text import valid_unicode

_TEXT = TypeAdapter(str)


def read_notes(run: RunFolder) -> str:
    return Store(run.notes).read_or_refuse(lambda it: _TEXT.validate_python(it["text"])) or ""


def write_notes(run: RunFolder, text: str) -> None:
    """Replace the notes, unless those that are there cannot be read."""
    # A write would make the folder again, if it has been moved.
    RunFolder.open(run.path)
    read_notes(run)
    Store(run.notes).write({"text": valid_unicode(text).strip()})
