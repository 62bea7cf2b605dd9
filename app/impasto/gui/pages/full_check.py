"""The button that runs the doctor's full check, and what it shows meanwhile."""

from __future__ import annotations

import tkinter as tk
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from impasto.gui import words
from impasto.gui.jobs import Job
from impasto.gui.sidebar import Work
from impasto.gui.style import look
from impasto.gui.widgets import dialogs
from impasto.gui.widgets.controls import Button
from impasto.gui.widgets.text import Box, Text, hint
from impasto.machine import doctor
from impasto.machine.full_check import FullCheck, run_full_check
from impasto_backends.host import Host
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter

if TYPE_CHECKING:
    from impasto.gui.window import Window

_TITLE = "Full check"
_ABOUT = (
    "It tests the card afresh, then times a short training of each kind of model, on random "
    "weights. That takes some minutes, and downloads nothing. First choose where its report goes."
)


class FullCheckButton(Button):
    def __init__(self, parent: tk.Misc, window: Window, status: Box) -> None:
        super().__init__(parent, _TITLE, self._press)
        self._window, self._status = window, status
        self._job: Job | None = None
        self.work: Work | None = None

    def may_close(self) -> bool:
        if not self._is_checking():
            return True
        lost = "It writes no report then."
        is_sure = dialogs.confirm(self, "Cancel the full check?", lost, "Cancel the check")
        if is_sure:
            self._cancel()
        return is_sure

    def _is_checking(self) -> bool:
        return bool(self._job and self._job.is_going)

    def _press(self) -> None:
        if self._is_checking():
            self._cancel()
        elif dialogs.confirm(self, "Run the full check?", _ABOUT, "Go on") and (
            path := dialogs.ask_new_file(self, "Save the check's report", doctor.REPORT_NAME)
        ):
            self._start(path)

    def _start(self, path: Path) -> None:
        def work(reporter: Reporter) -> FullCheck:
            host, found = Host(), run_full_check(reporter)
            # A check that was cancelled in its last stage ends here.
            reporter.progress("Writing the report")
            doctor.write_report(host, doctor.examine(host), path, True, asdict(found))
            return found

        def done(found: FullCheck) -> None:
            saved = f"Saved {path}, without user names or tokens. Nothing was sent."
            self._conclude(found.verdict, "\n".join([*found.lines(), saved]), bool(found.problems))

        def show(stage: str, done: int, total: int | None) -> None:
            self.work = Work(_TITLE, stage, done, total, "system")
            line.set(words.progress(stage, done, total))

        self.set("Cancel the check")
        self._status.clear()
        line = self._say("Starting…")
        # Even when cancelled, it must end its engine and delete its runs before the program ends.
        self._job = self._window.jobs.run(
            self, work, done, failed=self._failed, progress=show, must_finish=True
        )

    def _cancel(self) -> None:
        """Another check would be refused until this one's engine has left the card."""

        def ended(_: None) -> None:
            self._rest()
            self._say("The full check was cancelled.")

        if (job := self._job) and job.is_going:
            job.cancel()
            self.set("Cancelling…", enabled=False)
            self._window.jobs.run(self, lambda _: job.thread.join(), ended)

    def _failed(self, error: ImpastoError) -> None:
        self._conclude(error.cause, error.remedy, is_bad=True)

    def _conclude(self, headline: str, more: str, is_bad: bool) -> None:
        self._rest()
        colour = look.colours.bad if is_bad else look.colours.good
        verdict = Text(self._status, words.plain(headline), "strong", colour, "wrap")
        verdict.pack(fill="x", pady=(look.m, 0))
        self._say(more)
        if self._window.page_name != "system":
            show = "Show", partial(self._window.show, "system")
            self._window.tell("The full check has ended.", tone="note", action=show)

    def _rest(self) -> None:
        self.work = None
        self.set(_TITLE, enabled=True)
        self._status.clear()

    def _say(self, text: str) -> Text:
        line = hint(self._status, words.plain(text))
        line.pack(fill="x", pady=(look.s, 0))
        return line
