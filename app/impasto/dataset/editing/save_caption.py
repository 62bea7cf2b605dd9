"""Saves a caption without losing what anyone else wrote."""

import errno
import shutil
import time
from pathlib import Path

from impasto.dataset.captions.text import (
    MAX_CAPTION_BYTES,
    UnusableCaption,
    file_content,
    lines_of,
    read_caption,
)
from impasto.dataset.editing.journal import is_read_only, require_folder_of, write_keeping_mode
from impasto.dataset.editing.locks import file_lock
from impasto_system.errors import Refused
from impasto_system.files import WriteFailed


class CaptionChanged(Refused):
    """The file no longer holds what the editor was showing."""

    def __init__(self, path: Path, theirs: str) -> None:
        super().__init__(f"{path.name} was changed by another program.", "Choose which to keep.")
        self.theirs = theirs


def tidy(text: str) -> str:
    """As the file will be read back."""
    return "\n".join(lines_of(text))


def save_caption(path: Path, text: str, *, was: str) -> None:
    """Write `text` as UTF-8, provided that the file is missing or still holds `was`.

    Emptying a caption that came from elsewhere makes an empty file, which counts in its place.
    """
    text = tidy(text)
    content = file_content(text)
    if len(content) > MAX_CAPTION_BYTES:
        raise Refused(f"That caption is over {MAX_CAPTION_BYTES // 1024} KiB.", "Shorten it.")
    try:
        with file_lock(path):
            _save(path, content, text, was)
    except OSError as error:
        raise WriteFailed(path, error) from error


def _save(path: Path, content: bytes, text: str, was: str) -> None:
    # A link stays a link.
    target = path.resolve()
    require_folder_of(target)
    if not target.exists():
        if text or was:
            write_keeping_mode(target, content)
        return
    try:
        stored = read_caption(target)
        theirs, was_understood = "\n".join(stored.lines), stored.guessed_encoding is None
    except UnusableCaption:
        theirs, was_understood = was, False
    if theirs not in (was, text):
        raise CaptionChanged(path, theirs)
    if is_read_only(target):
        raise PermissionError(errno.EACCES, "it is read-only")
    if not was_understood:
        shutil.copyfile(target, target.with_name(f"{target.name}.{int(time.time())}.original"))
    write_keeping_mode(target, content)
