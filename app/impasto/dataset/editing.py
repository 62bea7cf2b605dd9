"""Saves a caption without losing what anyone else wrote."""

import contextlib
import errno
import os
import shutil
import time
from pathlib import Path

from impasto.dataset.captions import MAX_CAPTION_BYTES, UnusableCaption, read_caption
from impasto.dataset.journal import require_folder_of
from impasto_common.errors import Refused
from impasto_common.files import WriteFailed, write_atomically


class CaptionChanged(Refused):
    """The file no longer holds what the editor was showing."""

    def __init__(self, path: Path, theirs: str) -> None:
        super().__init__(f"{path.name} was changed by another program.", "Choose which to keep.")
        self.theirs = theirs


def tidy(text: str) -> str:
    """As the file will be read back."""
    lines = (line.strip() for line in text.replace("\N{NO-BREAK SPACE}", " ").splitlines())
    return "\n".join(line for line in lines if line)


def save_caption(path: Path, text: str, *, was: str) -> None:
    """Write `text` as UTF-8, provided that the file is missing or still holds `was`.

    Emptying a caption that came from elsewhere makes an empty file, which counts in its place.
    """
    text = tidy(text)
    content = f"{text}\n".encode(errors="replace")
    if len(content) > MAX_CAPTION_BYTES:
        raise Refused(f"That caption is over {MAX_CAPTION_BYTES // 1024} KiB.", "Shorten it.")
    try:
        _save(path, content, text, was)
    except OSError as error:
        raise WriteFailed(path, error) from error


def _save(path: Path, content: bytes, text: str, was: str) -> None:
    # A link stays a link.
    target = path.resolve()
    require_folder_of(target)
    if not target.exists():
        if text or was:
            write_atomically(target, content)
        return
    try:
        stored = read_caption(target)
        theirs, was_understood = "\n".join(stored.lines), stored.guessed_encoding is None
    except UnusableCaption:
        theirs, was_understood = was, False
    if theirs not in (was, text):
        raise CaptionChanged(path, theirs)
    mode = target.stat().st_mode
    # Renaming over a file would get past its being read-only.
    if not mode & 0o222 or not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "it is read-only")
    if not was_understood:
        shutil.copyfile(target, target.with_name(f"{target.name}.{int(time.time())}.original"))
    write_atomically(target, content)
    with contextlib.suppress(OSError):
        target.chmod(mode)
