"""Captions between the keyboard and their files."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from impasto.dataset.editing.save_caption import CaptionChanged, save_caption, tidy
from impasto.gui.state.gallery import Entry
from impasto_system.errors import ImpastoError

# Given the user's text and another program's change, returns the text to keep, if it is decided.
Settle = Callable[[str, CaptionChanged], str | None]


class Edit(NamedTuple):
    # As it was when the typing began.
    entry: Entry
    text: str


class CaptionEdits:
    """What has been typed. It is kept until it is in its file, however often saving fails."""

    def __init__(self) -> None:
        self.unsaved: dict[Path, Edit] = {}
        # Since the last reading of the folders began, which may therefore have missed them.
        self.saved: list[Edit] = []

    def text_of(self, entry: Entry) -> str:
        edit = self.unsaved.get(entry.caption_file)
        return edit.text if edit else entry.caption

    def type(self, entry: Entry, text: str) -> None:
        begun = self.unsaved.get(entry.caption_file)
        self.unsaved[entry.caption_file] = Edit(begun.entry if begun else entry, text)

    def save(self, settle: Settle, failed: Callable[[ImpastoError], None]) -> list[Edit]:
        """Write what can be written, and return the captions that have changed."""
        # Taken out first: a question in `settle` takes the focus, which asks for a save again.
        waiting, self.unsaved, changed = self.unsaved, {}, []
        try:
            for file, (entry, text) in list(waiting.items()):
                try:
                    kept = _write(entry, tidy(text), settle)
                except ImpastoError as error:
                    failed(error)
                    continue
                if kept is not None:
                    del waiting[file]
                    changed += [Edit(entry, kept)] if kept != entry.caption else []
        finally:
            self.unsaved = waiting | self.unsaved
            self.saved += changed
        return changed


def _write(entry: Entry, text: str, settle: Settle) -> str | None:
    """Return the caption that the picture now has, or None if the user has not decided."""
    if text == entry.caption:
        return text
    try:
        save_caption(entry.caption_file, text, was=entry.caption)
    except CaptionChanged as change:
        if (kept := settle(text, change)) != text:
            return kept
        save_caption(entry.caption_file, text, was=change.theirs)
    return text
