"""A caption's length, as the chosen model counts it."""

import tkinter as tk

from impasto.gui.jobs import Job, Jobs
from impasto.gui.style import look
from impasto.gui.widgets.text import Text


class TokenLabel(Text):
    def __init__(self, parent: tk.Misc, jobs: Jobs) -> None:
        super().__init__(parent, "", "small", look.colours.muted)
        self._jobs = jobs
        self._wanted: tuple[str, str] | None = None
        self._job: Job | None = None

    def count(self, caption: str, family: str | None) -> None:
        self._wanted = (caption, family) if family else None
        if self._wanted is None:
            self.set("")
        # One at a time, so that typing does not pile up work.
        elif not (self._job and self._job.is_going):
            asked = self._wanted
            self._job = self._jobs.run(
                self, lambda _: _described(*asked), lambda found: self._arrived(asked, *found)
            )

    def _arrived(self, asked: tuple[str, str], text: str, is_cut: bool) -> None:
        if asked == self._wanted:
            self.set(text, look.colours.bad if is_cut else look.colours.muted)
        elif self._wanted:
            self.count(*self._wanted)


def _described(caption: str, family: str) -> tuple[str, bool]:
    from impasto.dataset.captions.tokens import count_tokens  # The window starts without it.

    if (count := count_tokens(caption, family)) is None:
        return "", False
    text = f"{count.tokens:,} of {count.limit} tokens"
    if count.cut:
        return f"{text}, {count.cut:,} cut off", True
    return f"{text}, in {count.chunks} chunks" if count.chunks > 1 else text, False
