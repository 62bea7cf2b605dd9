"""Dialogs to rename a run, write notes on it, change it as it goes, and delete it."""

import tkinter as tk
from collections.abc import Callable
from functools import partial
from typing import Literal

from impasto.gui import words
from impasto.gui.jobs import SingleJob, jobs
from impasto.gui.shell import Shell
from impasto.gui.style import look
from impasto.gui.widgets.controls import Field, Lines
from impasto.gui.widgets.dialogs import Dialog
from impasto.gui.widgets.layout import Box, at_left, stack
from impasto.gui.widgets.text import Problem, Text, hint
from impasto.runs.description import setting_texts, title_of
from impasto.runs.folder import RunFolder
from impasto.runs.housekeeping import Deletion, delete_run, plan_deletion, rename_run
from impasto.runs.notes import read_notes, write_notes
from impasto.runs.starting.adjusting import ADJUSTABLE, check_adjustment
from impasto.settings.fields import with_labels
from impasto.settings.overrides import BadSetting, Overrides, from_keys, split_entries
from impasto.settings.resolved import ResolvedSettings
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter

_PROMPTS = "sample.prompts"
_UNITS = {
    "sample.every": "steps; 0 is never",
    "save.every": "steps; 0 is only at the end",
    "validation.every": "steps; 0 is only at the end",
    "train.learning_rate": "at the top of its schedule",
}


class _WorkingDialog(Dialog):
    """A dialog whose answer is carried out in the background. It stays open if that fails."""

    def __init__(self, parent: tk.Misc, title: str, text: str = "") -> None:
        super().__init__(parent, title, text)
        self._job = SingleJob(self)

    def carry_out(self, work: Callable[[Reporter], object]) -> Literal[False]:
        """Start `work`, whose outcome `wait` then returns."""
        if not self._job.is_running:
            self.configure(cursor="watch")
            self._job.run(work, self._succeeded, failed=self._failed, must_finish=True)
        return False

    def show_problem(self, error: ImpastoError) -> None:
        self._problem.set(error)

    def _succeeded(self, outcome: object) -> None:
        self.answer(lambda: outcome)

    def _failed(self, error: ImpastoError) -> None:
        self.configure(cursor="")
        self.show_problem(error)


def ask_to_rename(shell: Shell, run: RunFolder) -> None:
    about = "Its folder is renamed. The LoRA's file keeps its name."
    dialog = _WorkingDialog(shell.root, "Rename this run", about)
    field = stack(Field(dialog.body), look.s)
    field.show(run.path.name)
    field.select_range(0, "end")

    def rename() -> Literal[False]:
        name = field.get()
        return dialog.carry_out(lambda _: rename_run(run, name))

    renamed: RunFolder | None = dialog.wait({"Rename": rename}, field)
    if renamed:
        shell.bench.replace(run.path, renamed.path)
        shell.remember()
        shell.show_run(renamed)


def ask_for_notes(shell: Shell, run: RunFolder) -> None:
    def ask(notes: str) -> None:
        about = "They stay in the run's folder, and the search finds them."
        dialog = _WorkingDialog(shell.root, f"Notes on {run.path.name}", about)
        lines = stack(Lines(dialog.body, 8, lambda _: None), look.s)
        lines.show(notes)

        def save() -> Literal[False]:
            text = lines.get()
            return dialog.carry_out(lambda _: write_notes(run, text))

        dialog.wait({"Save": save}, lines.text)

    jobs.run(shell.root, lambda _: read_notes(run), ask)


def ask_to_delete(shell: Shell, run: RunFolder) -> None:
    def ask(deletion: Deletion) -> None:
        about = f"These go from {words.place(run.path)} for good, not to the bin:"
        dialog = Dialog(shell.root, f"Delete {run.path.name}?", about)
        listing = stack(Lines(dialog.body, min(8, len(deletion.lines()) + 1)), below=look.s)
        listing.show("\n".join(deletion.lines()))
        listing.text.yview_moveto(0)
        stack(hint(dialog.body, deletion.what_stays()))
        settings = summary.settings if (summary := (shell.all_runs or {}).get(run)) else None
        result = words.result_of(settings.train.method if settings else "lora")
        keeping = [f"Keep only the {result}"] if deletion.results else []
        if answer := dialog.choose(*keeping, "Delete it all"):
            with_results = answer not in keeping
            done = partial(deleted, bool(deletion.results) and not with_results, result)
            jobs.run(
                shell.root, lambda _: delete_run(deletion, with_results), done, must_finish=True
            )

    def deleted(has_kept: bool, result: str, _: None) -> None:
        shell.forget_run(run)
        shell.bench.replace(run.path, None)
        shell.remember()
        kept = f"Its {result} is still in {words.place(run.path)}." if has_kept else ""
        shell.tell(f"Deleted {run.path.name}.", kept)

    jobs.run(shell.root, lambda _: plan_deletion(run), ask)


class ChangeDialog(_WorkingDialog):
    """Asks for new prompts, intervals and a new rate, and checks them. It changes nothing."""

    def __init__(
        self, parent: tk.Misc, run: RunFolder, settings: ResolvedSettings, is_training: bool
    ) -> None:
        goes_on = "It saves, loads its model again and goes on, with no step lost."
        super().__init__(
            parent,
            "Change this run",
            goes_on if is_training else "The changes apply when it trains again.",
        )
        self._run, self._before = run, setting_texts(settings)
        self._editors: dict[str, Field | Lines] = {}
        self._problems: dict[str, Problem] = {}
        for key in ADJUSTABLE:
            if key != _PROMPTS:
                row = stack(Box(self.body), look.s)
                at_left(Text(row, title_of(key))).configure(width=14)
                self._editors[key] = at_left(Field(row, width=110), after=look.s)
                at_left(hint(row, _UNITS[key], fit="whole"))
            elif settings.sample.prompts is not None:
                stack(Text(self.body, "Sample prompts, one on each line"), look.s, look.xs)
                self._editors[key] = stack(Lines(self.body, 4, lambda _: None))
            else:
                continue
            self._editors[key].show(self._before[key])
            self._problems[key] = stack(Problem(self.body))

    def ask(self) -> Overrides | None:
        return self.wait({"Apply": self._check})

    def show_problem(self, error: ImpastoError) -> None:
        at_fault = self._problems.get(error.key) if isinstance(error, BadSetting) else None
        text = with_labels(words.message(error))
        for problem in (*self._problems.values(), self._problem):
            problem.set(text if problem is (at_fault or self._problem) else None)

    def _check(self) -> Literal[False]:
        typed = {key: editor.get().strip() for key, editor in self._editors.items()}
        changes = from_keys(
            {
                key: split_entries(key, text) if key == _PROMPTS else text
                for key, text in typed.items()
                if text != self._before[key].strip()
            }
        )

        def check(reporter: Reporter) -> Overrides:
            if changes:
                check_adjustment(self._run, changes, reporter)
            return changes

        return self.carry_out(check)
