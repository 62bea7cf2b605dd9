"""The Train page."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path

from impasto.gui import words
from impasto.gui.jobs import SingleJob, Timer, jobs
from impasto.gui.pages.train.advanced import Advanced
from impasto.gui.pages.train.basics import Basics
from impasto.gui.pages.train.models import listed_model
from impasto.gui.pages.train.presets import ask_to_import, preset_items
from impasto.gui.pages.train.summary import Summary
from impasto.gui.pages.train.sweep import ask_for_sweep
from impasto.gui.shell import Page
from impasto.gui.state.estimate import Estimate, check_model, estimate, family_of, key_at_fault
from impasto.gui.state.guidance import Guidance, changes
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, MenuButton, Tabs
from impasto.gui.widgets.layout import Box, at_left, fill, in_grid, show_if
from impasto.gui.widgets.scrolling import reveal
from impasto.gui.widgets.text import Header
from impasto.gui.worker import call_in_worker
from impasto.models.specs import FamilySpec, family_spec
from impasto.runs.folder import RunFolder, unused_folder
from impasto.runs.starting.start import start_training, suggested_name
from impasto.runs.starting.sweep import start_sweep
from impasto.settings.fields import offered_fields
from impasto.settings.form import FOLDERS
from impasto.settings.overrides import Overrides
from impasto_installers.engines import NotSetUp
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter

_ESTIMATE_AFTER_MS = 500
_MODEL = "model.source"
_TABS = {"basics": "Basics", "advanced": "Advanced"}


class TrainPage(Page):
    icon = "train"

    def build(self) -> None:
        shell, actions = self.shell, Header(self, "Train").actions
        self._tabs = at_left(Tabs(actions, _TABS, "basics", self._switch), look.s)
        at_left(Button(actions, "Sweep…", self._sweep), look.s)
        at_left(Button(actions, "Import…", partial(ask_to_import, shell)), look.s)
        at_left(MenuButton(actions, "Presets", partial(preset_items, shell)), look.s)
        self._columns = columns = fill(Box(self))
        columns.share_width(7, 3)
        columns.rowconfigure(0, weight=1)
        self._basics = in_grid(Basics(columns, shell), 0, padx=(0, look.l))
        summary = Summary(columns, self._start, self._show_changes, shell.show_long_clips)
        self._summary = in_grid(summary, 0, 1)
        self._problems: Mapping[str, ImpastoError] = {}
        # The latest estimate. It stays in sight until the next, if its `_subject` is the same.
        self._expected: Estimate | None = None
        self._expected_of: object = None
        # The family of each model outside the catalog that was asked about. None until known.
        self._families: dict[str, str | None] = {}
        self._finding = Timer(self, self._find_family)
        self._pause, self._estimating = Timer(self, self._estimate), SingleJob(self)

    @cached_property
    def _advanced(self) -> Advanced:
        """The Advanced tab, which is built when it is first needed."""
        advanced = in_grid(Advanced(self._columns, self.shell), 0, padx=(0, look.l))
        advanced.lower(self._summary)  # The Tab key follows the stacking order.
        return advanced

    def shown(self) -> None:
        form = self.shell.form
        self.shell.remember()
        self._stop_estimating()
        self._problems = form.problems()
        has_ends = form.get("slider.less") and form.get("slider.more")
        if self._problems:
            self._show_no_estimate(next(iter(self._problems.values())))
        elif form.get(_MODEL) and (form.folders or (not form.needs_pictures and has_ends)):
            self._show_form()
            self._summary.show(self._expected)
            self._summary.say("Working out the figures…")
            self._pause.restart(_ESTIMATE_AFTER_MS)
        else:
            what = "your pictures" if form.needs_pictures or form.folders else "the two ends"
            self._show_no_estimate(f"Choose {what} and a model, and the figures appear here.")

    def _switch(self, tab: str) -> None:
        show_if(self._basics, tab == "basics")
        show_if(self._advanced, tab == "advanced")
        self._show_form()

    def _show_changes(self) -> None:
        self._tabs.choose("advanced")
        self._advanced.show_changed()

    def _subject(self) -> object:
        form = self.shell.form
        return id(form), form.get(_MODEL), [folder.path for folder in form.folders]

    def _show_form(self) -> None:
        form = self.shell.form
        if self._expected_of != self._subject():
            self._expected = None
        guidance = Guidance.of(form, self._problems, self._spec(), self._expected)
        (self._advanced if self._tabs.chosen == "advanced" else self._basics).refresh(guidance)
        self._summary.list_changes(changes(form, without=self._basics.keys_shown))

    def _spec(self) -> FamilySpec | None:
        source = self.shell.form.get(_MODEL)
        model = listed_model(source)
        family = model.name if model else self._families.get(source)
        return family_spec(family) if family else None

    def _show_no_estimate(self, why: str | ImpastoError) -> None:
        self._expected = None
        self._show_form()
        self._summary.show(None)
        self._summary.say(why, is_bad=bool(self._problems) or isinstance(why, ImpastoError))
        self._finding.restart(_ESTIMATE_AFTER_MS)

    def _find_family(self) -> None:
        """Read which family the model is of, so that other families' settings can be hidden."""

        def found(family: str) -> None:
            self._families[source] = family
            self._show_form()

        source = self.shell.form.get(_MODEL)
        if source and not self._spec() and source not in self._families:
            self._families[source] = None
            # An estimate, or Start, says what is wrong with a model that cannot be read.
            jobs.run(self, lambda _: family_of(source), found, failed=lambda _: None)

    def _stop_estimating(self) -> None:
        self._pause.cancel()
        self._estimating.cancel()

    def _estimate(self) -> None:
        form = self.shell.form
        work = partial(call_in_worker, estimate, (form.overrides(),))
        done = partial(self._estimated, form.get(_MODEL), self._subject())
        self._estimating.run(work, done, failed=self._refused, progress=self._progress)

    def _estimated(self, source: str, subject: object, expected: Estimate) -> None:
        self._families[source] = expected.family
        self._expected, self._expected_of = expected, subject
        self._summary.show(expected)
        self._show_form()

    def _progress(self, stage: str, done: int, total: int | None) -> None:
        self._summary.say(words.progress(stage, done, total))

    def _refused(self, error: ImpastoError) -> None:
        if key := key_at_fault(error) or "":
            key = FOLDERS if key.startswith(FOLDERS) else key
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
            place = self.shell.runs_folder, self.shell.project_name
            self._launch(partial(_start_run, self.shell.form.overrides(), *place))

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


def _start_run(
    overrides: Overrides, parent: Path, project_name: str | None, reporter: Reporter
) -> RunFolder:
    run = unused_folder(parent, suggested_name(overrides, project_name))
    check_model(overrides)
    return start_training(run, overrides, reporter=reporter).run
