"""The preferences and the open project of a window, and its right to save them."""

from collections.abc import Callable
from pathlib import Path

from impasto.gui.state.preferences import load_preferences, preferences_file, save_preferences
from impasto.projects.claims import Claim, claim_project
from impasto.projects.project import Project
from impasto.projects.work import Work
from impasto_system.errors import ImpastoError

DEFAULT_NAME = "Default project"


class Workspace:
    """Without a `project`, the work is the default project's, which the preferences hold."""

    def __init__(self) -> None:
        self._home = Claim(preferences_file())
        # Another window was there first, and only that one saves the preferences.
        self.is_second = not self._home.take()
        self.preferences, self.problem = load_preferences()
        self.project: Project | None = None
        self.work = self._default = self.preferences.default_work()
        self._claim: Claim | None = None
        # The project's work as it is on disk.
        self._stored: Work | None = None
        # The project that was open last time, if it cannot be opened now, and why.
        self.failure: tuple[Project, ImpastoError] | None = None
        if (last := self.preferences.project) and not self.is_second:
            try:
                self.open(project := Project(last.absolute()))
            except ImpastoError as error:
                self.failure, self.preferences.project = (project, error), None

    @property
    def name(self) -> str:
        return self.project.name if self.project else DEFAULT_NAME

    @property
    def runs_folder(self) -> Path:
        return self.project.runs_folder if self.project else self.preferences.folder_for_runs()

    def open(self, project: Project | None) -> None:
        """Change to another project, without saving. After an error, the same one is open."""
        claim = claim_project(project) if project else None
        try:
            work = project.read() if project else self._default
        except ImpastoError:
            if claim:
                claim.release()
            raise
        if self._claim:
            self._claim.release()
        self.project, self.work, self._claim = project, work, claim
        self._stored = work.model_copy(deep=True)
        self.preferences.project = project.folder if project else None

    def follow(self, moved: Project) -> None:
        """Go on in the place that the open project has moved to, with its unsaved changes."""
        was, unsaved = self.project, self.work
        self.open(moved)
        if was:
            self.work = unsaved.rebased(was.folder, moved.folder)

    def saver(self) -> Callable[[], None]:
        """Return a function that saves all as it is now, and that another thread may call."""
        self.preferences.draft, self.preferences.bench = self._default.train, self._default.bench
        preferences = self.preferences.model_copy(deep=True)
        project, work = self.project, self.work.model_copy(deep=True)

        def save() -> None:
            try:
                # An unchanged project is not written, so one on a read-only drive can be looked at.
                if project and work != self._stored:
                    project.save(work)
                    self._stored = work
            finally:
                if not self.is_second:
                    save_preferences(preferences)

        return save

    def release(self) -> None:
        for claim in filter(None, (self._claim, self._home)):
            claim.release()
