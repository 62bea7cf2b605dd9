"""The Health tab's search for pictures that do not belong."""

import tkinter as tk
from collections.abc import Callable
from functools import partial
from operator import attrgetter

from impasto.dataset.folders.health import Finding
from impasto.gui import words
from impasto.gui.jobs import SingleJob
from impasto.gui.shell import Shell
from impasto.gui.state.gallery import Entry, Gallery
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button
from impasto.gui.widgets.layout import Box, show_if, stack
from impasto.gui.widgets.text import hint
from impasto.settings.fields import with_labels
from impasto.settings.schema import JudgeSettings
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter

_TITLE = "Find pictures that do not belong"
_ABOUT = "It uses the model that judges likeness, which is downloaded once."
# A folder that was checked before is checked again unasked, with up to this many new pictures.
_MOST_UNASKED = 200
_identity = attrgetter("path", "digest", "part")


class OutlierCheck(Box):
    """A button and a status line. `found` is called when the gallery's concerns have changed."""

    def __init__(self, parent: tk.Misc, shell: Shell, found: Callable[[], None]) -> None:
        super().__init__(parent)
        self._shell, self._found, self._job = shell, found, SingleJob(self)
        self._gallery = Gallery()
        self._usable: list[Entry] = []
        self._finding: Finding | None = None
        self._is_asked = False
        self._button = stack(Button(self, _TITLE, self._pressed), wide=False)
        self._status = stack(hint(self, _ABOUT), look.xs)

    def follow(self, gallery: Gallery) -> None:
        """Carry the finding over to a rescanned gallery, and check again if its pictures differ."""
        before, self._gallery = self._usable, gallery
        self._usable = [entry for entry in gallery.entries if not entry.problem]
        if self._finding:
            gallery.set_outliers(self._finding)
        if not self._usable:
            self._job.cancel()
            self._rest(_ABOUT)
        elif list(map(_identity, before)) != list(map(_identity, self._usable)):
            self._start(self._is_asked)

    def _pressed(self) -> None:
        if self._is_asked:
            self._job.cancel()
            self._rest("Stopped. It will go on from there.")
        else:
            self._start(is_asked=True)

    def _start(self, is_asked: bool) -> None:
        model = self._shell.form.get("judge.model") or JudgeSettings().model
        self._rest(_ABOUT)
        if is_asked:
            self._show_progress("Starting", 0, None)
        work = partial(_check, self._usable, model, is_asked)
        self._job.run(work, self._ended, failed=self._failed, progress=self._show_progress)

    def _show_progress(self, stage: str, done: int, total: int | None) -> None:
        self._is_asked = True
        self._button.set("Stop looking")
        self._status.set(words.progress(stage, done, total))

    def _rest(self, status: str, is_bad: bool = False) -> None:
        self._is_asked = False
        show_if(self._button, True)
        self._button.set(_TITLE)
        self._status.set(status, look.colours.bad if is_bad else None)

    def _failed(self, error: ImpastoError) -> None:
        self._rest(with_labels(words.message(error)), is_bad=True)

    def _ended(self, finding: Finding | None) -> None:
        if finding:
            self._rest("" if finding.files else "No picture stands out from the others.")
            show_if(self._button, False)
            self._finding = finding
            self._gallery.set_outliers(finding)
            self._found()


def _check(entries: list[Entry], model: str, is_asked: bool, reporter: Reporter) -> Finding | None:
    from impasto.machine import likeness  # Lazy, for a fast start.

    left = 0 if is_asked else likeness.left_to_describe(entries, model)
    if left is None or left > _MOST_UNASKED:
        return None
    return likeness.check_likeness(entries, model, reporter)
