"""A project's folder, its `project.json`, and the list of recent projects."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from impasto.projects.work import Work
from impasto.runs import history
from impasto.runs.folder import RunFolder
from impasto.runs.shared_list import SharedList
from impasto.settings.project_paths import PROJECT_FILE, RUNS, anchored, portable, project_of
from impasto_system.errors import Refused
from impasto_system.home import places
from impasto_system.paths import can_be_path
from impasto_system.store import DamagedStore, Store

# The folders of projects, the one last opened first, including those that are gone.
_RECENT = SharedList("projects", lambda path: can_be_path(path) and Path(path).is_absolute())


class ProjectMissing(Refused):
    def __init__(self, folder: Path) -> None:
        super().__init__(
            f"There is no project in {folder}.",
            "Connect its drive, or open it where it is now. "
            f"A project's folder holds a {PROJECT_FILE}.",
        )


@dataclass(frozen=True)
class Project:
    folder: Path

    @classmethod
    def at(cls, path: Path) -> Self:
        """Return the project of this folder, or of this `project.json`."""
        path = path.expanduser().resolve()
        return cls(path.parent if path.name == PROJECT_FILE else path)

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def file(self) -> Path:
        return self.folder / PROJECT_FILE

    @property
    def runs_folder(self) -> Path:
        return self.folder / RUNS

    def exists(self) -> bool:
        # Unlike pathlib, this raises nothing on a drive that is locked or does not answer.
        return os.path.isfile(self.file)  # noqa: PTH113

    def read(self) -> Work:
        try:
            work = Store(self.file).read_or_refuse(Work.model_validate) if self.exists() else None
        except DamagedStore as error:
            raise Refused(
                f"{self.file} is damaged, or is another program's. Nothing was changed.",
                "Restore it from a backup. Or move it away, and make a new project in that "
                "folder: its pictures and its runs stay.",
            ) from error
        if work is None:
            raise ProjectMissing(self.folder)
        work = work.with_paths(lambda path: places().followed(anchored(path, self.folder)))
        for pictures in work.train.folders:
            # As in a config, a relative path that was written by hand begins at the file's folder.
            if can_be_path(pictures.path):
                pictures.path = str(self.folder / Path(pictures.path).expanduser())
        return work

    def save(self, work: Work) -> None:
        """Store changes. A folder that has moved away is not made again."""
        if not self.exists():
            raise ProjectMissing(self.folder)
        self.write(work)

    def write(self, work: Work) -> None:
        stored = work.with_paths(lambda path: portable(path, self.folder))
        Store(self.file).write(stored.model_dump(mode="json"))

    def remember(self) -> None:
        """Put it first among the recent projects, and list its runs, wherever it came from."""
        with _RECENT.editing() as folders:
            folders[:] = dict.fromkeys([str(self.folder), *folders])
        history.add_runs_in(self.runs_folder, forgotten_too=False)

    def forget(self) -> None:
        """Take it off the list of recent projects. Its folder is not touched."""
        with _RECENT.editing() as folders:
            folders[:] = [folder for folder in folders if folder != str(self.folder)]


def recent_projects() -> list[Project]:
    return [Project(Path(folder)) for folder in _RECENT.read()]


def find_project(given: Path) -> Project:
    """Find a project by its folder, or by its name if only one recent project has that."""
    project = Project.at(given)
    named = [] if project.exists() else [p for p in recent_projects() if p.name == str(given)]
    match [each for each in named if each.exists()] or named[:1]:
        case [first, second, *_]:
            cause = f"Several projects are called {given}: {first.folder} and {second.folder}."
            raise Refused(cause, "Name its folder.")
        case found:
            return next(iter(found), project)


def owner_of(run: RunFolder) -> Project | None:
    """Return the project that a run lies in. None stands for the default project."""
    return Project(folder) if (folder := project_of(run.path)) else None


def runs_of(project: Project | None) -> list[RunFolder]:
    return [run for run in history.known_runs() if owner_of(run) == project]
