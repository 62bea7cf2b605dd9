"""The interface between the window (`Shell`) and its pages (`Page`)."""

import tkinter as tk
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple

from impasto.gui import words
from impasto.gui.jobs import SingleJob, Timer, explained, jobs
from impasto.gui.state.preferences import Theme
from impasto.gui.state.tools import Work
from impasto.gui.state.workspace import Workspace
from impasto.gui.widgets.controls import Buttons, Command
from impasto.gui.widgets.layout import Box
from impasto.gui.widgets.text import Tone
from impasto.machine.full_check import is_part_of_a_check
from impasto.projects.project import Project, owner_of
from impasto.runs import history
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.reworking import Source
from impasto.runs.summary import RunSummary, summarise_runs
from impasto.runs.testbench.form import BenchForm
from impasto.settings.form import SettingsForm
from impasto_system.actions import Kind
from impasto_system.errors import ImpastoError

_SAVE_AFTER_MS = 1000
_NEWS_OF_RUNS: dict[str, Tone] = {"finished": "note", "failed": "bad"}


class Shell(ABC):
    """What all pages share: the open project, the known runs, messages, and the other pages."""

    def __init__(self, root: tk.Tk, workspace: Workspace) -> None:
        self.root, self.workspace, self.preferences = root, workspace, workspace.preferences
        self.page_name = "data" if self.preferences.welcomed else "setup"
        # The runs of every project. This is None until they have first been read.
        self.all_runs: dict[RunFolder, RunSummary] | None = None
        # The project of each of those that has one.
        self.owners: dict[RunFolder, Project] = {}
        self.shows_all_runs = False
        self.chosen_run: RunFolder | None = None
        self.asks_for_long_clips = False
        # What the Tools page takes up when it is next shown.
        self.for_tools: Source | Work | None = None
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
    def open_project(
        self, project: Project | None, instead_of: Project | None = None, page: str = ""
    ) -> None:
        """Change to a project, or the default one. `instead_of` is where it was before a move."""

    @abstractmethod
    def withdraw(self, headline: str) -> None:
        """Take back the message with this headline, if it is still shown."""

    @abstractmethod
    def _not_saved(self, error: ImpastoError) -> None:
        """Say that the project or the preferences could not be saved."""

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
        return self.workspace.work.train

    @property
    def bench(self) -> BenchForm:
        """What is asked of the test bench."""
        return self.workspace.work.bench

    @property
    def runs_folder(self) -> Path:
        """Where new runs go."""
        return self.workspace.runs_folder

    @property
    def project_name(self) -> str | None:
        return self.project.name if self.project else None

    @property
    def project(self) -> Project | None:
        """The open project. None is the default one."""
        return self.workspace.project

    @property
    def own_runs(self) -> list[RunFolder]:
        return [run for run in self.all_runs or () if self.is_own(run)]

    @property
    def runs(self) -> dict[RunFolder, RunSummary] | None:
        """The project's runs and the chosen one, or all if the user asked for that."""
        if self.all_runs is None or self.shows_all_runs:
            return self.all_runs
        return {r: s for r, s in self.all_runs.items() if self.is_own(r) or r == self.chosen_run}

    def is_own(self, run: RunFolder) -> bool:
        return self.owners.get(run) == self.project

    def title_of(self, run: RunFolder) -> str:
        """Name a run, and its project if that is not the open one."""
        owner = self.owners.get(run)
        return (
            f"{run.path.name} ({owner.name})" if owner and owner != self.project else run.path.name
        )

    def open_folder(self, folder: Path) -> bool:
        """Open the folder of a project or of a run. Return False if it is neither."""
        if (project := Project.at(folder)).exists():
            self.open_project(project)
        elif (run := RunFolder.at(folder)).exists():
            jobs.run(self.root, lambda _: history.remember(run), lambda _: self.show_run(run))
        else:
            return False
        return True

    def form_changed(self) -> None:
        self.remember()
        self.refresh_page()

    def replace_form(self, form: SettingsForm) -> None:
        """Replace the Train page's settings, and offer Undo."""

        def use(chosen: SettingsForm) -> None:
            self.workspace.work.train = chosen
            self.remember()
            self.show("train")

        undo = partial(use, self.form)
        use(form)
        self.tell("The settings were replaced.", tone="note", buttons={"Undo": undo})

    def remember(self) -> None:
        """Save the preferences and the project soon."""
        self._save_timer.ensure(_SAVE_AFTER_MS)

    def _save(self) -> None:
        if self._saving.is_running:
            self.remember()
        else:
            save = self.workspace.saver()
            self._saving.run(lambda _: save(), failed=self._not_saved)

    def show_run(self, run: RunFolder) -> None:
        self.chosen_run = run
        self.show("runs")

    def show_long_clips(self) -> None:
        self.asks_for_long_clips = True
        self.show("data")

    def test_run(self, run: RunFolder) -> None:
        """Open the test bench with this run on it, beside whatever is there."""
        self.bench.add(run.path)
        self.remember()
        self.show("test")

    def show_tools(self, request: Source | Work) -> None:
        """Open the Tools page with an adapter chosen, or with work to begin."""
        self.for_tools = request
        self.show("tools")

    def forget_run(self, run: RunFolder) -> None:
        history.forget(run)
        self._reading_runs.cancel()
        (self.all_runs or {}).pop(run, None)
        self.chosen_run = None

    def _read_runs(self) -> None:
        if not self._reading_runs.is_running:
            self._reading_runs.run(lambda _: _runs_and_owners(), self._take_runs)

    def _take_runs(self, found: tuple[list[RunSummary], dict[RunFolder, Project]]) -> None:
        before, (summaries, self.owners) = self.all_runs, found
        self.all_runs = runs = {e.run: e for e in summaries if not is_part_of_a_check(e.run)}
        if before is None:
            if self.page_name == "data" and any(runs[run].is_active for run in self.own_runs):
                self.show("runs")
            return
        if self.chosen_run in before.keys() - runs.keys():
            self.chosen_run = None
        for run, summary in runs.items():
            is_in_view = self.page_name == "runs" and run == self.chosen_run
            tone = _NEWS_OF_RUNS.get(summary.state.status)
            if tone and run in before and before[run].is_active and not is_in_view:
                show = {"Show": partial(self.show_run, run)}
                self.tell(f"{self.title_of(run)} has {summary.state.status}.", "", tone, show)


def _runs_and_owners() -> tuple[list[RunSummary], dict[RunFolder, Project]]:
    summaries = summarise_runs()
    return summaries, {each.run: owner for each in summaries if (owner := owner_of(each.run))}


class Task(NamedTuple):
    """A page's long-running job, as the sidebar shows it."""

    title: str
    detail: str
    done: int
    total: int | None
    page: str


class Page(Box):
    """A page is built when it is first shown, and kept until the look or the project changes."""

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

    def footer(self) -> tk.Widget | None:
        """Return the widget at the bottom of the page that no message may cover."""
        return None

    def may_close(self) -> bool:
        """Save pending changes or ask the user. Return False to keep the window open."""
        return True
