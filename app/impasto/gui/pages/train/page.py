"""The Train page."""

from functools import partial
from pathlib import Path

from impasto.gui import words
from impasto.gui.jobs import Job
from impasto.gui.pages.base import Header, Page
from impasto.gui.pages.train.advanced import Advanced
from impasto.gui.pages.train.basics import Basics
from impasto.gui.pages.train.importing import ask_to_import
from impasto.gui.pages.train.summary import Summary
from impasto.gui.state.estimate import Estimate, check_model, estimate
from impasto.gui.state.form import FOLDERS, SettingsForm
from impasto.gui.style import look
from impasto.gui.widgets import dialogs
from impasto.gui.widgets.controls import Button, MenuButton, MenuItems, Tabs
from impasto.gui.widgets.scrolling import reveal
from impasto.gui.widgets.text import Box
from impasto.gui.worker import call_in_worker
from impasto.runs.folder import RunFolder, file_name, unused_folder
from impasto.runs.starting.start import start_training, suggested_name
from impasto.settings.config_file import read_config
from impasto.settings.fields import form_fields
from impasto.settings.overrides import BadSetting, Overrides
from impasto.settings.presets import presets_folder, saved_presets, write_preset
from impasto_installers.engines import NotSetUp
from impasto_system.errors import ImpastoError, Refused
from impasto_system.progress import Reporter

_ESTIMATE_AFTER_MS = 500


class TrainPage(Page):
    def build(self) -> None:
        header = Header(self, "Train")
        titles = {"basics": "Basics", "advanced": "Advanced"}
        self._tabs = Tabs(header.actions, titles, "basics", self._switch)
        self._tabs.pack(side="left", padx=look.s)
        importing = partial(ask_to_import, self, self.window)
        Button(header.actions, "Import…", importing).pack(side="left", padx=(0, look.s))
        MenuButton(header.actions, "Presets", self._preset_menu).pack(side="left")
        self._columns = columns = Box(self)
        columns.pack(fill="both", expand=True)
        columns.columnconfigure(0, weight=7, uniform="part")
        columns.columnconfigure(1, weight=3, uniform="part")
        columns.rowconfigure(0, weight=1)
        self._basics = Basics(columns, self.window, self._changed)
        self._basics.grid(row=0, column=0, sticky="nsew", padx=(0, look.l))
        self._advanced: Advanced | None = None
        self._summary = Summary(columns, self._start)
        self._summary.grid(row=0, column=1, sticky="nsew")
        self._problems: dict[str, BadSetting] = {}
        self._chosen: dict[str, str] = {}
        self._timer: str | None = None
        self._estimating: Job | None = None

    def shown(self) -> None:
        self._changed()

    def destroy(self) -> None:
        self._stop_estimating()
        super().destroy()

    def _switch(self, tab: str) -> None:
        if tab == "advanced":
            self._advanced = self._advanced or Advanced(self._columns, self.window, self._changed)
            self._advanced.grid(row=0, column=0, sticky="nsew", padx=(0, look.l))
            self._advanced.lower(self._summary)
            self._advanced.list_rows()
            self._basics.grid_remove()
        elif self._advanced is not None:
            self._advanced.grid_remove()
            self._basics.grid()
        self._show_form()

    def _changed(self) -> None:
        draft = self.window.draft
        self.window.remember()
        self._stop_estimating()
        self._problems = draft.problems()
        is_complete = bool(draft.folders and draft.get("model.source"))
        if self._problems or not is_complete:
            self._chosen = {}
        self._show_form()
        if self._problems:
            self._summary.show(None)
            self._summary.say(next(iter(self._problems.values())), is_bad=True)
        elif not is_complete:
            self._summary.show(None)
            self._summary.say("Choose your pictures and a model, and the figures appear here.")
        else:
            self._summary.say("Working out the figures…")
            self._timer = self.after(_ESTIMATE_AFTER_MS, self._estimate)

    def _show_form(self) -> None:
        if self._tabs.chosen == "advanced" and self._advanced is not None:
            self._advanced.refresh(self._problems, self._chosen)
            return
        self._basics.refresh()
        for key, place in self._basics.problems.items():
            place.set(self._problems.get(key))

    def _stop_estimating(self) -> None:
        if self._timer:
            self.after_cancel(self._timer)
        if self._estimating:
            self._estimating.cancel()
        self._timer = None

    def _estimate(self) -> None:
        work = partial(call_in_worker, estimate, (self.window.draft.layer(),))
        self._estimating = self.window.jobs.run(
            self, work, self._estimated, failed=self._refused, progress=self._show_progress
        )

    def _estimated(self, expected: Estimate) -> None:
        self._summary.show(expected)
        self._basics.fit_to(expected)
        self._chosen = expected.chosen()
        self._show_form()

    def _show_progress(self, stage: str, done: int, total: int | None) -> None:
        self._summary.say(words.progress(stage, done, total))

    def _refused(self, error: ImpastoError) -> None:
        self._summary.show(None)
        self._chosen, is_in_view = {}, False
        if isinstance(error, BadSetting):
            key = FOLDERS if error.key.startswith(FOLDERS) else error.key
            self._problems = {key: error}
            is_in_view = key in self._basics.problems and self._tabs.chosen == "basics"
        self._show_form()
        attention = "One thing needs your attention first."
        self._summary.say(attention if is_in_view else error, is_bad=True)

    def _go_to_problem(self) -> None:
        key = next(iter(self._problems), "")
        if key in self._basics.problems and self._tabs.chosen == "basics":
            reveal(self._basics.problems[key])
        elif key in form_fields():
            self._tabs.choose("advanced")
            if self._advanced is not None:
                self._advanced.go_to(key)

    def _start(self) -> None:
        if problems := self.window.draft.problems():
            self._problems = problems
            self._go_to_problem()
            return
        self._stop_estimating()
        self._summary.show_starting(True)
        work = partial(_start, self.window.draft.layer(), self.window.preferences.folder_for_runs())
        self.window.jobs.run(
            self,
            work,
            self._started,
            failed=self._not_started,
            progress=self._show_progress,
            must_finish=True,
        )

    def _started(self, run: RunFolder) -> None:
        self._summary.show_starting(False)
        self.window.show_run(run)

    def _not_started(self, error: ImpastoError) -> None:
        self._summary.show_starting(False)
        if isinstance(error, NotSetUp):
            self.window.show("setup")
            self.window.tell(error.cause, "Your choices on the Train page are kept.", "note")
        elif self.window.page_name != "train":
            self.window.complain(error)
        else:
            self._refused(error)
            self._go_to_problem()

    def _preset_menu(self) -> MenuItems:
        saved = [(path.stem, partial(self._load, path)) for path in saved_presets()]
        return [
            *saved,
            *([None] if saved else []),
            ("Save these settings…", self._save_preset),
            ("Open a TOML file…", self._open_file),
            ("Write a TOML file…", self._write_file),
            None,
            ("Start afresh", lambda: self.window.take_draft(SettingsForm())),
        ]

    def _load(self, path: Path) -> None:
        self.window.take_draft(SettingsForm.of(read_config(path)))

    def _open_file(self) -> None:
        if path := dialogs.ask_file(self, "Open settings", ".toml"):
            self._load(path)

    def _write_file(self) -> None:
        if path := dialogs.ask_new_file(self, "Write settings", "settings.toml"):
            self._write(path)

    def _save_preset(self) -> None:
        names = []

        def take(name: str) -> None:
            if name != file_name(name):
                raise Refused("That cannot be a file's name.", "Use letters, digits and spaces.")
            names.append(name)

        how = "A preset is a TOML file, which the command line takes too."
        dialogs.ask_text(self, "Name this preset", how, "Save", take)
        for path in (presets_folder() / f"{name}.toml" for name in names):
            question = f"Replace {path.stem}?", "A preset of that name exists.", "Replace"
            if not path.exists() or dialogs.confirm(self, *question):
                self._write(path)

    def _write(self, path: Path) -> None:
        write_preset(path, self.window.draft.layer())
        self.window.tell("Your settings are saved.", str(path))


def _start(layer: Overrides, parent: Path, reporter: Reporter) -> RunFolder:
    run = unused_folder(parent, suggested_name(layer))
    check_model(layer)
    return start_training(run, layer, reporter=reporter).run
