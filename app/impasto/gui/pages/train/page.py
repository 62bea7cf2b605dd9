"""The Train page."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from impasto.gui import words
from impasto.gui.jobs import SingleJob, Timer, jobs
from impasto.gui.pages.train.advanced import Advanced
from impasto.gui.pages.train.basics import Basics
from impasto.gui.pages.train.presets import ask_to_import, preset_items
from impasto.gui.pages.train.summary import Summary
from impasto.gui.pages.train.sweep import ask_for_sweep
from impasto.gui.shell import Page
from impasto.gui.state.estimate import Estimate, check_model, estimate
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, MenuButton, Tabs
from impasto.gui.widgets.layout import Box, at_left, fill, in_grid, show_if
from impasto.gui.widgets.scrolling import reveal
from impasto.gui.widgets.text import Header
from impasto.gui.worker import call_in_worker
from impasto.runs.folder import RunFolder, unused_folder
from impasto.runs.starting.start import start_training, suggested_name
from impasto.runs.starting.sweep import start_sweep
from impasto.settings.fields import offered_fields
from impasto.settings.form import FOLDERS
from impasto.settings.overrides import BadSetting, Overrides
from impasto_installers.engines import NotSetUp
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter

_ESTIMATE_AFTER_MS = 500
_TABS = {"basics": "Basics", "advanced": "Advanced"}


class TrainPage(Page):
    icon = "train"

    def build(self) -> None:
        shell, actions = self.shell, Header(self, "Train").actions
        self._tabs = at_left(Tabs(actions, _TABS, "basics", self._switch), look.s)
        at_left(Button(actions, "Sweep…", self._sweep), look.s)
        at_left(Button(actions, "Import…", partial(ask_to_import, shell)), look.s)
        at_left(MenuButton(actions, "Presets", partial(preset_items, shell)), look.s)
        columns = fill(Box(self))
        columns.share_width(7, 3)
        columns.rowconfigure(0, weight=1)
        self._basics = in_grid(Basics(columns, shell), 0, padx=(0, look.l))
        self._advanced = in_grid(Advanced(columns, shell), 0, padx=(0, look.l))
        show_if(self._advanced, False)
        self._summary = in_grid(Summary(columns, self._start), 0, 1)
        self._problems: dict[str, BadSetting] = {}
        # The value that the latest estimate resolved for each setting, by key.
        self._chosen: dict[str, str] = {}
        self._pause, self._estimating = Timer(self, self._estimate), SingleJob(self)

    def shown(self) -> None:
        form = self.shell.form
        self.shell.remember()
        self._stop_estimating()
        self._basics.show_choice(None)
        self._problems = form.problems()
        if self._problems:
            self._show_no_estimate(next(iter(self._problems.values())))
        elif form.folders and form.get("model.source"):
            self._show_form()
            self._summary.say("Working out the figures…")
            self._pause.restart(_ESTIMATE_AFTER_MS)
        else:
            self._show_no_estimate("Choose your pictures and a model, and the figures appear here.")

    def _switch(self, tab: str) -> None:
        show_if(self._basics, tab == "basics")
        show_if(self._advanced, tab == "advanced")
        if tab == "advanced":
            self._advanced.list_rows()
        self._show_form()

    def _show_form(self) -> None:
        if self._tabs.chosen == "advanced":
            self._advanced.refresh(self._problems, self._chosen)
        else:
            self._basics.refresh(self._problems)

    def _show_no_estimate(self, why: str | ImpastoError) -> None:
        self._chosen = {}
        self._show_form()
        self._summary.show(None)
        self._summary.say(why, is_bad=bool(self._problems) or isinstance(why, ImpastoError))

    def _stop_estimating(self) -> None:
        self._pause.cancel()
        self._estimating.cancel()

    def _estimate(self) -> None:
        work = partial(call_in_worker, estimate, (self.shell.form.overrides(),))
        self._estimating.run(work, self._estimated, failed=self._refused, progress=self._progress)

    def _estimated(self, expected: Estimate) -> None:
        self._summary.show(expected)
        self._basics.fit_to(expected)
        self._basics.show_choice(expected)
        self._chosen = expected.chosen()
        self._show_form()

    def _progress(self, stage: str, done: int, total: int | None) -> None:
        self._summary.say(words.progress(stage, done, total))

    def _refused(self, error: ImpastoError) -> None:
        key = ""
        if isinstance(error, BadSetting):
            key = FOLDERS if error.key.startswith(FOLDERS) else error.key
            self._problems = {key: error}
        attention = "One thing needs your attention first."
        self._show_no_estimate(attention if self._is_in_view(key) else error)

    def _is_in_view(self, key: str) -> bool:
        return self._tabs.chosen == "basics" and key in self._basics.problems

    def _go_to_problem(self) -> None:
        key = next(iter(self._problems), "")
        if self._is_in_view(key):
            reveal(self._basics.problems[key])
        elif key in offered_fields():
            self._tabs.choose("advanced")
            self._advanced.go_to(key)

    def _start(self) -> None:
        if self._is_form_sound():
            parent = self.shell.runs_folder
            self._launch(partial(_start_run, self.shell.form.overrides(), parent))

    def _sweep(self) -> None:
        if self._is_form_sound() and (sweep := ask_for_sweep(self.shell)):
            self._launch(lambda reporter: start_sweep(sweep, reporter).runs[0])

    def _is_form_sound(self) -> bool:
        if problems := self.shell.form.problems():
            self._problems = problems
            self._go_to_problem()
        return not problems

    def _launch(self, start: Callable[[Reporter], RunFolder]) -> None:
        self._stop_estimating()
        self._summary.show_starting(True)
        jobs.run(
            self,
            start,
            self._started,
            failed=self._not_started,
            progress=self._progress,
            must_finish=True,
        )

    def _started(self, run: RunFolder) -> None:
        self._summary.show_starting(False)
        self.shell.show_run(run)

    def _not_started(self, error: ImpastoError) -> None:
        self._summary.show_starting(False)
        if isinstance(error, NotSetUp):
            self.shell.show("setup")
            self.shell.tell(error.cause, "Your choices on the Train page are kept.", "note")
        elif self.shell.page_name != "train":
            self.shell.show_error(error)
        else:
            self._refused(error)
            self._go_to_problem()


def _start_run(overrides: Overrides, parent: Path, reporter: Reporter) -> RunFolder:
    run = unused_folder(parent, suggested_name(overrides))
    check_model(overrides)
    return start_training(run, overrides, reporter=reporter).run
