"""Saves a caption without losing what anyone else wrote."""

import errno
import shutil
import time
from pathlib import Path

from impasto.dataset.captions.text import (
    UnusableCaption,
    file_content,
    lines_of,
    read_caption,
    require_length,
)
from impasto.dataset.editing.journal import is_read_only, put_file, require_folder, writing
from impasto.dataset.editing.locks import file_lock
from impasto_system.errors import Refused


class CaptionChanged(Refused):
    """The file no longer holds what the editor was showing."""

    def __init__(self, path: Path, theirs: str) -> None:
        super().__init__(f"{path.name} was changed by another program.", "Choose which to keep.")
        self.theirs = theirs


def tidy(text: str) -> str:
    """Return the text as its file will be read back."""
    return "\n".join(lines_of(text))


def save_caption(path: Path, text: str, *, was: str) -> None:
    """Write `text` as UTF-8, provided that the file is missing or still holds `was`.

    If the caption came from metadata or a folder's name, clearing it writes an empty file.
    """
    text = tidy(text)
    require_length(text, "That caption")
    with writing(path), file_lock(path):
        target = path.resolve()  # Write through a symlink.
        require_folder(target.parent)
        if target.exists():
            _prepare_to_replace(target, expected=(was, text))
        elif not text and not was:
            return
        put_file(target, file_content(text))


def _prepare_to_replace(file: Path, expected: tuple[str, str]) -> None:
    """Refuse a file whose text is not `expected`. Back up one that may have been misread."""
    try:
        stored = read_caption(file)
    except UnusableCaption:
        stored = None
    if stored and stored.as_written not in expected:
        raise CaptionChanged(file, stored.as_written)
    if is_read_only(file):
        raise PermissionError(errno.EACCES, "it is read-only")
    if stored is None or stored.guessed_encoding:
        shutil.copyfile(file, file.with_name(f"{file.name}.{int(time.time())}.original"))
