"""The interface between the window (`Shell`) and its pages (`Page`)."""

import tkinter as tk
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple

from impasto.gui import words
from impasto.gui.jobs import SingleJob, Timer, explained
from impasto.gui.state.preferences import Preferences, Theme, save_preferences
from impasto.gui.widgets.controls import Buttons, Command
from impasto.gui.widgets.layout import Box
from impasto.gui.widgets.text import Tone
from impasto.machine.full_check import is_part_of_a_check
from impasto.runs import history
from impasto.runs.folder import RunFolder
from impasto.runs.summary import RunSummary, summarise_runs
from impasto.runs.testbench.form import BenchForm
from impasto.settings.form import SettingsForm
from impasto_system.actions import Kind
from impasto_system.errors import ImpastoError

_SAVE_AFTER_MS = 1000
_NEWS_OF_RUNS: dict[str, Tone] = {"finished": "note", "failed": "bad"}


class Shell(ABC):
    """What all pages share: the preferences, the known runs, messages, and the other pages."""

    def __init__(self, root: tk.Tk, preferences: Preferences) -> None:
        self.root, self.preferences = root, preferences
        self.page_name = "data" if preferences.welcomed else "setup"
        # This is None until the runs have first been read.
        self.runs: dict[RunFolder, RunSummary] | None = None
        self.chosen_run: RunFolder | None = None
        self._reading_runs, self._saving = SingleJob(root), SingleJob(root)
        self._save_timer = Timer(root, self._save)

    @abstractmethod
    def show(self, name: str) -> None:
        """Bring a page to the front."""

    @abstractmethod
    def refresh_page(self) -> None:
        """Refresh the current page."""

    @abstractmethod
    def restyle(self, theme: Theme, scale_percent: int | None) -> bool:
        """Save a theme and a scale, and rebuild the pages. Return False if one must stay."""

    @abstractmethod
    def tell(
        self, headline: str, more: str = "", tone: Tone = "good", buttons: Buttons | None = None
    ) -> None:
        """Show a message at the bottom. Only a "good" one without buttons disappears by itself."""

    def show_error(self, error: BaseException) -> None:
        known = explained(error)
        more, buttons = self.remedies(known)
        self.tell(known.cause, more, "bad", buttons)

    def remedies(
        self, error: ImpastoError, own: Mapping[Kind, tuple[str, Command]] | None = None
    ) -> tuple[str, Buttons]:
        """Return an error's advice and buttons for its actions. `own` adds a page's buttons."""
        offered: dict[Kind, tuple[str, Command]] = {
            kind: (way.button, partial(self.show, way.page))
            for kind, way in words.WAYS.items()
            if way.page and way.page != self.page_name
        }
        offered |= own or {}
        kinds = (each.kind for each in error.actions if not words.needs_terminal(each))
        used = {kind: offered[kind] for kind in kinds if kind in offered}
        at_hand = {kind: f"press {title}" for kind, (title, _) in used.items()}
        return words.advice(error, at_hand), dict(used.values())

    def announce(self, page: str, headline: str, tone: Tone) -> None:
        """Show a message with a link to `page`, unless that page is the current one."""
        if self.page_name != page:
            self.tell(headline, tone=tone, buttons={"Show": partial(self.show, page)})

    @property
    def form(self) -> SettingsForm:
        """The settings of the next run."""
        return self.preferences.draft

    @property
    def bench(self) -> BenchForm:
        """What is asked of the test bench."""
        return self.preferences.bench

    @property
    def runs_folder(self) -> Path:
        """Where new runs go."""
        return self.preferences.folder_for_runs()

    @property
    def all_runs(self) -> dict[RunFolder, RunSummary] | None:
        """The runs of every project."""
        return self.runs

    def form_changed(self) -> None:
        self.remember()
        self.refresh_page()

    def replace_form(self, form: SettingsForm) -> None:
        """Replace the Train page's settings, and offer Undo."""

        def use(chosen: SettingsForm) -> None:
            self.preferences.draft = chosen
            self.show("train")

        undo = partial(use, self.form)
        use(form)
        self.tell("The settings were replaced.", tone="note", buttons={"Undo": undo})

    def remember(self) -> None:
        """Save the preferences soon."""
        self._save_timer.ensure(_SAVE_AFTER_MS)

    def _save(self) -> None:
        copy = self.preferences.model_copy(deep=True)
        if self._saving.is_running:
            self.remember()
        else:
            self._saving.run(lambda _: save_preferences(copy))

    def show_run(self, run: RunFolder) -> None:
        self.chosen_run = run
        self.show("runs")

    def test_run(self, run: RunFolder) -> None:
        """Open the test bench with this run on it, beside whatever is there."""
        self.preferences.bench.add(run.path)
        self.remember()
        self.show("test")

    def forget_run(self, run: RunFolder) -> None:
        history.forget(run)
        self._reading_runs.cancel()
        (self.runs or {}).pop(run, None)
        self.chosen_run = None

    def _read_runs(self) -> None:
        if not self._reading_runs.is_running:
            self._reading_runs.run(lambda _: summarise_runs(), self._take_runs)

    def _take_runs(self, summaries: list[RunSummary]) -> None:
        before = self.runs
        self.runs = runs = {e.run: e for e in summaries if not is_part_of_a_check(e.run)}
        if before is None:
            if self.page_name == "data" and any(each.is_active for each in runs.values()):
                self.show("runs")
            return
        if self.chosen_run in before.keys() - runs.keys():
            self.chosen_run = None
        for run, summary in runs.items():
            is_in_view = self.page_name == "runs" and run == self.chosen_run
            tone = _NEWS_OF_RUNS.get(summary.state.status)
            if tone and run in before and before[run].is_active and not is_in_view:
                show = {"Show": partial(self.show_run, run)}
                self.tell(f"{run.path.name} has {summary.state.status}.", "", tone, show)


class Task(NamedTuple):
    """A page's long-running job, as the sidebar shows it."""

    title: str
    detail: str
    done: int
    total: int | None
    page: str


class Page(Box):
    """A page is built when it is first shown, and kept until the theme or the scale changes."""

    # The name of an icon in theme.toml. A page without one is not in the sidebar.
    icon: ClassVar[str] = ""

    def __init__(self, parent: tk.Misc, shell: Shell) -> None:
        super().__init__(parent)
        self.shell = shell
        self.build()

    def build(self) -> None:
        raise NotImplementedError

    def shown(self) -> None:
        """Refresh the page. Called when it is shown, and when the form changes."""

    def tick(self) -> None:
        """Poll for changes. Called twice a second while the page is shown."""

    def current_task(self) -> Task | None:
        """Return the work that the sidebar should show while the page is not in front."""
        return None

    def may_close(self) -> bool:
        """Save pending changes or ask the user. Return False to keep the window open."""
        return True
