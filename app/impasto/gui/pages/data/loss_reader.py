"""Keeps the Data page's losses up to date, in the background."""

import tkinter as tk
from collections.abc import Callable, Collection

from impasto.gui.jobs import SingleJob
from impasto.gui.state.losses import Candidates, Losses, read_losses, runs_on
from impasto.gui.worker import call_in_worker
from impasto_system.progress import Reporter


class LossReader:
    def __init__(self, owner: tk.Misc, changed: Callable[[], None]) -> None:
        self._job, self._changed = SingleJob(owner), changed
        self._candidates: Candidates = ()
        self.losses = Losses()

    def look_for(self, roots: Collection[str]) -> None:
        """Read the losses again if a run on these folders has trained since the last time."""

        def read(reporter: Reporter) -> tuple[Candidates, Losses]:
            if (runs := runs_on(roots)) == self._candidates:
                return runs, self.losses
            return runs, call_in_worker(read_losses, (runs,), reporter) if runs else Losses()

        self._job.run(read, self._arrived)

    def _arrived(self, found: tuple[Candidates, Losses]) -> None:
        before, (self._candidates, self.losses) = self.losses, found
        if self.losses is not before:
            self._changed()
