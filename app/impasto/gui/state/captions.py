"""Holds typed captions until they are saved, and resolves conflicts with outside edits."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from impasto.dataset.editing.save_caption import CaptionChanged, save_caption, tidy
from impasto.gui.state.gallery import Entry
from impasto_system.errors import ImpastoError

# Given the user's text and another program's change, returns the text to keep, or None.
Settle = Callable[[str, CaptionChanged], str | None]


class Edit(NamedTuple):
    # The entry as it was when the typing began.
    entry: Entry
    text: str


class CaptionEdits:
    """The captions that have been typed. Each is kept until it has been saved successfully."""

    def __init__(self) -> None:
        self.unsaved: dict[Path, Edit] = {}
        # The edits saved since the last rescan began, which that rescan may have missed.
        self.saved: list[Edit] = []

    def text_of(self, entry: Entry) -> str:
        edit = self.unsaved.get(entry.caption_file)
        return edit.text if edit else entry.caption

    def type(self, entry: Entry, text: str) -> None:
        begun = self.unsaved.get(entry.caption_file)
        self.unsaved[entry.caption_file] = Edit(begun.entry if begun else entry, text)

    def save(self, settle: Settle, failed: Callable[[ImpastoError], None]) -> list[Edit]:
        """Save the pending captions that can be saved, and return those that changed."""
        # `unsaved` is emptied first: a dialog in `settle` moves the focus, which saves again.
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
