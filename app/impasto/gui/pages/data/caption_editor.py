"""The caption editor, with the caption's token count for the chosen model."""

import tkinter as tk
from collections.abc import Callable, Iterator

from impasto.dataset.captions.text import with_trigger
from impasto.dataset.editing.save_caption import CaptionChanged, tidy
from impasto.dataset.editing.tags import tag_counts
from impasto.gui.jobs import SingleJob
from impasto.gui.pages.data.completion import Completion, Tag
from impasto.gui.shell import Shell
from impasto.gui.state.captions import CaptionEdits, Edit
from impasto.gui.state.gallery import Entry, Gallery
from impasto.gui.style import look
from impasto.gui.widgets.controls import Lines
from impasto.gui.widgets.dialogs import Dialog
from impasto.gui.widgets.layout import Box, at_right, has_focus, stack
from impasto.gui.widgets.text import hint

_LATEST_CAPTIONS, _COMMON_TAGS = 20, 1000


class CaptionEditor(Box):
    def __init__(self, parent: tk.Misc, shell: Shell, saved: Callable[[Edit], None]) -> None:
        super().__init__(parent)
        self._shell, self._saved, self._counting = shell, saved, SingleJob(self)
        self.edits, self._gallery = CaptionEdits(), Gallery()
        self.entry: Entry | None = None
        self._fields: dict[Lines, Completion] = {}
        self.lines, below = stack(self.another_field(self)), stack(Box(self), look.xs)
        self._tokens = at_right(hint(below, fit="whole"), look.s)
        self.status = stack(hint(below, fit="shorten"))

    @property
    def is_in_use(self) -> bool:
        return any(map(has_focus, self._fields))

    def another_field(self, parent: tk.Misc, changed: Callable[[], None] = lambda: None) -> Lines:
        """Make a field that holds the current caption, in step with the other fields."""

        def typed(text: str) -> None:
            self._typed(text)
            self._fields[lines].offer()
            changed()

        lines = Lines(parent, 3, typed)
        self._fields[lines] = Completion(lines, self._tags)
        for event in ("<FocusOut>", "<Control-s>"):
            lines.text.bind(event, lambda _: self.save_current(), add=True)
        return lines

    def flush(self) -> None:
        for lines in self._fields:
            lines.flush()

    def show(self, gallery: Gallery, entry: Entry | None) -> None:
        self.flush()
        if not (entry and self.entry and entry.key == self.entry.key):
            for completion in self._fields.values():
                completion.close()
        self._gallery, self.entry = gallery, entry
        if entry and not entry.problem:
            self._show_text(text := self.edits.text_of(entry))
            self.status.set("Enter saves and goes on." if text else _advice(entry))
            self._count_tokens()

    def save_current(self) -> bool:
        """Save all edited captions, and return whether the one on screen is now saved."""
        self.flush()
        had_changes = bool(self.edits.unsaved)
        self.save_all()
        if self.entry and self.entry.caption_file in self.edits.unsaved:
            self.status.set("Not saved. Your text is kept here.", look.colours.bad)
            return False
        if had_changes:
            self.status.set("Saved.", look.colours.good)
        return True

    def save_all(self) -> None:
        self.flush()
        for edit in self.edits.save(self._settle, self._shell.show_error):
            self._saved(edit)
            if self.entry and self.entry.caption_file == edit.entry.caption_file:
                self.entry = self.entry.with_saved_caption(edit.text)
                if edit.text != tidy(self.lines.get()):
                    self._show_text(edit.text)

    def _show_text(self, text: str) -> None:
        for lines in self._fields:
            lines.show(text)

    def _tags(self) -> Iterator[Tag]:
        """Yield the data set's tags, with those of the latest edits, which no scan has counted."""
        counted = self._gallery.tags
        latest = tag_counts(edit.text for edit in self.edits.saved[-_LATEST_CAPTIONS:])
        yield from counted[:_COMMON_TAGS]
        yield from latest
        yield from counted[_COMMON_TAGS:]

    def _settle(self, mine: str, change: CaptionChanged) -> str | None:
        both = f"It now says:\n{change.theirs[:400]}\n\nYou wrote:\n{mine[:400]}"
        answers = {"Keep mine": lambda: mine, "Keep theirs": lambda: change.theirs}
        return Dialog(self, change.cause, both).wait(answers)

    def _typed(self, text: str) -> None:
        if self.entry and not self.entry.problem:
            self.edits.type(self.entry, text)
            self._show_text(text)
            self.status.set("Enter saves. Shift+Enter: new line.")
            self._count_tokens()

    def _to_count(self) -> tuple[str, str | None]:
        trigger = self._gallery.triggers.get(self.entry.root, "") if self.entry else ""
        return with_trigger(self.lines.get(), trigger), self._gallery.family

    def _count_tokens(self) -> None:
        def show(length: tuple[str, bool]) -> None:
            text, is_cut = length
            self._tokens.set(text, look.colours.bad if is_cut else None)
            if self._to_count() != asked:
                self._count_tokens()

        # Only one count runs at a time, so that typing does not pile up work.
        if not self._counting.is_running:
            asked = self._to_count()
            self._counting.run(lambda _: _describe_length(*asked), show)


def _advice(entry: Entry) -> str:
    if entry.before:
        return "Write the edit as an instruction."
    return "Say what happens in the clip." if entry.timing else "Say what is in the picture."


def _describe_length(caption: str, family: str | None) -> tuple[str, bool]:
    """Return a label for a caption's token count, and whether the caption is truncated."""
    if family is None:
        return "", False
    from impasto.dataset.captions.tokens import count_tokens  # Lazy, for a fast start.

    if (count := count_tokens(caption, family)) is None:
        return "", False
    text = f"{count.tokens:,} of {count.limit} tokens"
    if count.cut:
        return f"{text}, {count.cut:,} cut off", True
    return f"{text}, in {count.chunks} chunks" if count.chunks > 1 else text, False
