"""The dialog that makes a sweep of the Train page's settings."""

from functools import partial
from pathlib import Path
from typing import Literal

from impasto.gui import words
from impasto.gui.jobs import SingleJob, Timer
from impasto.gui.shell import Shell
from impasto.gui.style import look
from impasto.gui.widgets.controls import Field
from impasto.gui.widgets.dialogs import Dialog
from impasto.gui.widgets.layout import Box, in_grid, stack
from impasto.gui.widgets.scrolling import ScrollArea
from impasto.gui.widgets.setting_rows import SettingRows
from impasto.gui.widgets.text import Problem, Text, hint
from impasto.gui.worker import call_in_worker
from impasto.runs.folder import file_name, unused_folder
from impasto.runs.phrases import duration
from impasto.runs.processes import queue
from impasto.runs.starting.start import suggested_name
from impasto.runs.starting.sweep import Sweep, SweepOutlook, parse_values, preview_sweep
from impasto.runs.starting.timetable import (
    clock_time,
    last_done,
    seconds_needed,
    seconds_until_done,
)
from impasto.settings.fields import offered_fields
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter

_ABOUT = (
    "Give a setting several values, with commas between them. Each combination becomes a run, "
    "and all else is as on the Train page."
)
_EXAMPLES = {
    "train.learning_rate": "5e-5, 1e-4, 2e-4",
    "adapter.rank": "8, 16, 32",
    "train.steps": "800, 1600",
    "data.resolution": "768, 1024",
    "train.batch_size": "1, 2, 4",
    "train.seed": "1, 2, 3",
}
_CHECK_AFTER_MS = 600


def ask_for_sweep(shell: Shell) -> Sweep | None:
    """Return the sweep that the user has set up, all of whose runs have passed their checks."""
    dialog = _SweepDialog(shell)
    return dialog.wait({"Queue the runs": dialog.take})


class _SweepDialog(Dialog):
    def __init__(self, shell: Shell) -> None:
        super().__init__(shell.root, "Sweep: try several values", _ABOUT)
        self._overrides, self._parent = shell.form.overrides(), shell.runs_folder
        self._pause, self._checking = Timer(self, self._check), SingleJob(self)
        self._checked: Sweep | None = None
        self._is_asked_to_start = False
        naming = stack(Box(self.body), look.s, look.s)
        naming.columnconfigure(0, minsize=look.px(190))
        naming.columnconfigure(1, weight=1)
        in_grid(Text(naming, "Name of the batch"), 0)
        self._batch = in_grid(Field(naming, "", lambda _: self._edited()), 0, 1, padx=(0, look.m))
        name = f"{suggested_name(self._overrides, shell.project_name)}-sweep"
        self._batch.show(unused_folder(self._parent, name).path.name)
        self._batch_problem = in_grid(Problem(naming), 1, 1)
        area = stack(ScrollArea(self.body, width=look.px(580), height=look.px(220)))
        self._rows = stack(SettingRows(area.body, _example, self._edited, without=["save.name"]))
        for key in ("train.learning_rate", "adapter.rank"):
            self._rows.add(key)
        self._figure = stack(Text(self.body, "No runs yet", "strong", fit="shorten"), look.m)
        self._detail = stack(hint(self.body, fit="shorten"), look.xs)

    def take(self) -> Sweep | Literal[False]:
        """Return the sweep if it is checked. Otherwise answer again once it is."""
        if self._checked:
            return self._checked
        self._is_asked_to_start = True
        if not self._checking.is_running:
            self._check()
        return False

    def _edited(self) -> None:
        self._checked, self._is_asked_to_start = None, False
        self._checking.cancel()
        self._pause.restart(_CHECK_AFTER_MS)

    def _check(self) -> None:
        self._pause.cancel()
        self._refused(None)
        if not (folder := self._folder()) or not (self._rows.texts() or self._is_asked_to_start):
            return
        try:
            values = {key: parse_values(key, text) for key, text in self._rows.texts().items()}
            sweep = Sweep(folder, self._overrides, values)
            self._figure.set(f"{len(sweep.variants())} runs")
        except ImpastoError as error:
            self._refused(error)
            return
        self._checking.run(
            partial(call_in_worker, _look_ahead, (sweep,)),
            partial(self._passed, sweep),
            failed=self._refused,
            progress=lambda *report: self._detail.set(words.progress(*report)),
        )

    def _folder(self) -> Path | None:
        name, problem = self._batch.get().strip(), None
        if name != file_name(name):
            problem = "That cannot be a folder's name. Use letters, digits and spaces."
        elif unused_folder(self._parent, name).path.name != name:
            problem = "A run or a batch has that name. Choose another."
        self._batch_problem.set(problem)
        return None if problem else self._parent / name

    def _refused(self, error: ImpastoError | None) -> None:
        self._rows.show_problem(error)
        self._figure.set("No runs yet")
        self._detail.set("")

    def _passed(self, sweep: Sweep, found: tuple[SweepOutlook, float | None]) -> None:
        self._checked, (ahead, wait) = sweep, found
        end = "" if wait is None else f", until {clock_time(wait + ahead.seconds)}"
        self._figure.set(f"{len(ahead.runs)} runs: about {duration(ahead.seconds)}{end}")
        if ahead.too_large:
            names = ", ".join(run.path.name for run in ahead.too_large)
            self._detail.set(f"{len(ahead.too_large)} may not fit: {names}", look.colours.bad)
        else:
            self._detail.set(f"From {ahead.runs[0].path.name} to {ahead.runs[-1].path.name}")
            if self._is_asked_to_start:
                self.answer(self.take)


def _example(key: str) -> str:
    example = _EXAMPLES.get(key) or ", ".join(offered_fields()[key].choices[:3])
    return f"such as {example}" if example else "first, second"


def _look_ahead(sweep: Sweep, reporter: Reporter) -> tuple[SweepOutlook, float | None]:
    """Check a sweep. Also return the seconds until the runs before it are done, if known."""
    ahead, line = preview_sweep(sweep, reporter), [p for p in queue.places() if not p.is_held]
    done = seconds_until_done(line, seconds_needed((place.run for place in line), reporter))
    return ahead, last_done(done, done) if line else 0
