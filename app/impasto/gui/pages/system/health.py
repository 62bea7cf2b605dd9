"""Whether this computer can train: the doctor's findings, its report, and the full check."""

import tkinter as tk
from functools import partial
from pathlib import Path

from impasto.gui import words
from impasto.gui.jobs import SingleJob, jobs
from impasto.gui.shell import Shell, Task
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button
from impasto.gui.widgets.dialogs import ask_new_file, confirm
from impasto.gui.widgets.layout import Box, at_left, show_if, stack
from impasto.gui.widgets.text import Card, Problem, Text, hint
from impasto.machine import doctor
from impasto.machine.full_check import FullCheck, run_full_check
from impasto_backends.host import Host
from impasto_backends.registry import get_backend
from impasto_system.actions import Kind
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter

_CHECK, _CANCEL = "Full check", "Cancel the check"
_ABOUT_CHECK = (
    "It tests the GPU afresh, then times a short training of each kind of model, on random "
    "weights. That takes some minutes, and downloads nothing. First choose where its report goes."
)
_AT_HAND: dict[Kind, str] = {"setup": "use the first button here", "doctor": "look here"}


class Health(Card):
    def __init__(self, parent: tk.Misc, shell: Shell) -> None:
        super().__init__(parent, "Training")
        self._shell, self._check, body = shell, SingleJob(self), self.body
        # The full check's progress, while it runs.
        self.task: Task | None = None
        self._verdict = stack(Text(body, "Checking…", "strong", fit="wrap"))
        self._findings, self._problems = stack(hint(body), look.xs), stack(Problem(body))
        row = stack(Box(body), look.m)
        self._set_up = at_left(Button(row, "Switch or repair", partial(shell.show, "setup")))
        at_left(Button(row, "Save a report", self._save_report), look.s)
        self._check_button = at_left(Button(row, _CHECK, self._start_or_cancel), look.s)
        self._outcome = stack(Text(body, "", "strong", fit="wrap"), look.m)
        self._status = stack(hint(body), look.s)
        self._say("")

    def examine(self) -> None:
        jobs.run(self, lambda _: doctor.examine(Host()), self._examined)

    def may_close(self) -> bool:
        if not self._check.is_running:
            return True
        if is_sure := confirm(self, "Cancel the full check?", "It writes no report then.", _CANCEL):
            self._cancel()
        return is_sure

    def _examined(self, findings: doctor.Findings) -> None:
        if findings.engine:
            title = get_backend(findings.engine.backend).title
            self._verdict.set(f"Ready to train: {title}", look.colours.good)
            self._set_up.set("Switch or repair", "plain")
        else:
            self._verdict.set("Not ready to train yet", look.colours.bad)
            self._set_up.set("Set up", "primary")
        gpus = [
            ", ".join(filter(None, [label, gpu.arch, gpu.driver and f"driver {gpu.driver}"]))
            for label, gpu in zip(findings.labels, findings.gpus, strict=True)
        ]
        lines = [findings.system, *(gpus or ["No graphics card was found."])]
        lines += [f"{each.backend}: PyTorch {each.torch_version}" for each in findings.environments]
        self._findings.set("\n".join([*lines, *findings.notes]))
        self._problems.set("\n".join(words.message(each, _AT_HAND) for each in findings.problems))

    def _save_report(self) -> None:
        if path := ask_new_file(self, "Save a report", doctor.REPORT_NAME):
            host, advice = Host(), "It has no user names and no token. Read it before you post it."
            jobs.run(
                self,
                lambda _: doctor.write_report(host, doctor.examine(host), path, overwrite=True),
                lambda _: self._shell.tell(f"Saved {path}.", advice),
                must_finish=True,
            )

    def _start_or_cancel(self) -> None:
        if self._check.is_running:
            self._cancel()
        elif confirm(self, "Run the full check?", _ABOUT_CHECK, "Go on") and (
            path := ask_new_file(self, "Save the check's report", doctor.REPORT_NAME)
        ):
            self._check_button.set(_CANCEL)
            self._say("Starting…")
            # Even a cancelled check must stop its engine and delete its runs.
            self._check.run(
                partial(_check_and_report, path),
                partial(self._checked, path),
                failed=self._failed,
                progress=self._show_progress,
                must_finish=True,
            )

    def _show_progress(self, stage: str, done: int, total: int | None) -> None:
        self.task = Task(_CHECK, stage, done, total, "system")
        self._say(words.progress(stage, done, total))

    def _cancel(self) -> None:
        self._check.cancel()
        self._check_button.set("Cancelling…", enabled=False)
        # Another check would be refused until this one's engine has left the GPU.
        ended = partial(self._rest, "The full check was cancelled.")
        jobs.run(self, lambda _: self._check.join(), lambda _: ended())

    def _checked(self, path: Path, found: FullCheck) -> None:
        saved = f"Saved {path}, without user names or tokens. Nothing was sent."
        self._rest(
            "\n".join([*found.lines(lambda problem: words.message(problem, _AT_HAND)), saved]),
            found.verdict,
            bool(found.problems),
        )

    def _failed(self, error: ImpastoError) -> None:
        self._rest(words.advice(error, _AT_HAND), error.cause, is_bad=True)

    def _rest(self, status: str, outcome: str = "", is_bad: bool = False) -> None:
        self.task = None
        self._check_button.set(_CHECK, enabled=True)
        self._say(status, outcome, is_bad)
        if outcome:
            self._shell.announce("system", "The full check has ended.", "note")

    def _say(self, status: str, outcome: str = "", is_bad: bool = False) -> None:
        self._outcome.set(outcome, look.colours.bad if is_bad else look.colours.good)
        self._status.set(status)
        show_if(self._outcome, outcome)
        show_if(self._status, status)


def _check_and_report(path: Path, reporter: Reporter) -> FullCheck:
    host, found = Host(), run_full_check(reporter)
    # This call raises if the check was cancelled in its last stage, so no report is written.
    reporter.progress("Writing the report")
    doctor.write_report(host, doctor.examine(host), path, True, found.as_json())
    return found
