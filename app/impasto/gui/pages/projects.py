"""The project menu, and its dialogs."""

import os
from functools import partial
from pathlib import Path
from typing import Literal, NoReturn

from platformdirs import user_documents_path

from impasto.dataset.folders.archives import is_zip, unpacked
from impasto.gui import desktop, words
from impasto.gui.jobs import SingleJob, jobs
from impasto.gui.shell import Shell
from impasto.gui.state.workspace import DEFAULT_NAME
from impasto.gui.style import look
from impasto.gui.widgets.controls import Bar, Button, Checkbox, Field
from impasto.gui.widgets.dialogs import Dialog, ask_file, ask_folder
from impasto.gui.widgets.layout import Box, at_left, show_if, stack, stretch
from impasto.gui.widgets.menus import Item, MenuItems
from impasto.gui.widgets.questions import Questions
from impasto.gui.widgets.text import hint
from impasto.projects.creating import PICTURES, create_project, named_project
from impasto.projects.editing import relink_runs
from impasto.projects.project import Project, ProjectMissing, recent_projects, runs_of
from impasto.projects.work import Work
from impasto.settings.overrides import BadSetting
from impasto_system.errors import ImpastoError
from impasto_system.paths import can_be_path
from impasto_system.progress import Reporter
from impasto_system.text import counted

_MOST_RECENT = 8
_ABOUT = "A project is a movable folder with its own settings and runs."


def project_menu(shell: Shell) -> MenuItems:
    current, recent = shell.project, recent_projects()[:_MOST_RECENT]
    names = [each.name for each in recent]

    def line(project: Project | None) -> Item:
        title = project.name if project else DEFAULT_NAME
        if project and names.count(title) > 1:
            title += f"{words.DOT}{words.place(project.folder.parent)}"
        return Item(title, partial(shell.open_project, project), is_checked=project == current)

    return [
        Item("New project…", partial(ask_for_new, shell), "plus", keys="Ctrl+N"),
        Item("Open a project…", partial(ask_to_open, shell), "folder", keys="Ctrl+O"),
        Item("Save as a project…", partial(_Creation, shell, is_copy=True), "save"),
        Item("Show in folder", partial(_show, shell), "external"),
        None,
        *map(line, [*recent, None]),
    ]


def ask_for_new(shell: Shell) -> None:
    _Creation(shell, is_copy=False)


def ask_to_open(shell: Shell) -> None:
    if folder := ask_folder(shell.root, "Choose the project's folder", _usual_place()):
        shell.open_project(Project.at(folder))


def explain_failure(shell: Shell, project: Project | None, error: ImpastoError) -> None:
    """Say why a project could not be opened or saved, and offer to look for one that is gone."""
    if not (project and isinstance(error, ProjectMissing) and project in recent_projects()):
        shell.show_error(error)
        return
    is_open = project == shell.project

    def locate() -> None:
        if folder := ask_folder(shell.root, f"Where is {project.name}?", project.folder.parent):
            shell.open_project(Project.at(folder), instead_of=project)

    buttons = {"Locate…": locate} | ({} if is_open else {"Forget it": project.forget})
    advice = "Your changes are saved once it is found." if is_open else "Nothing was changed."
    cause = f"The project {project.name} is no longer in {words.place(project.folder.parent)}."
    shell.tell(cause, f"Connect its drive, or locate it. {advice}", "bad", buttons)


def offer_to_locate_pictures(shell: Shell) -> None:
    """Look for the project's folders of pictures, and offer to locate the first that is gone."""

    def locate(project: Project | None, old: Path) -> None:
        if new := ask_folder(shell.root, f"Where is {old.name}?", old.parent):
            shell.form.folders = shell.workspace.work.rebased(old, new).train.folders
            shell.form_changed()
            jobs.run(shell.root, lambda _: relink_runs(project, str(old), new), must_finish=True)
            offer_to_locate_pictures(shell)

    def offer(gone: list[Path]) -> None:
        if gone:
            cause = f"The pictures are no longer in {words.place(gone[0])}."
            buttons = {"Locate folder…": partial(locate, shell.project, gone[0])}
            shell.tell(cause, "Connect their drive, or locate them.", "bad", buttons)

    folders = [Path(each.path) for each in shell.form.folders if can_be_path(each.path)]
    jobs.run(shell.root, lambda _: [each for each in folders if not os.path.isdir(each)], offer)  # noqa: PTH112


def _show(shell: Shell) -> None:
    project = shell.project
    # `desktop.show_folder` would make a missing folder again.
    if project and not project.exists():
        explain_failure(shell, project, ProjectMissing(project.folder))
    else:
        desktop.show_folder(project.folder if project else shell.runs_folder)


def _usual_place() -> Path:
    recent = recent_projects()
    return recent[0].folder.parent if recent else user_documents_path() / "Impasto"


class _Creation:
    """The dialog that makes a new project, or with `is_copy` one from the present work."""

    def __init__(self, shell: Shell, is_copy: bool) -> None:
        self._shell, self._is_copy = shell, is_copy
        title = "Save as a project" if is_copy else "New project"
        stays = f" {shell.workspace.name} stays as it is." if is_copy else ""
        self._dialog = dialog = Dialog(shell.root, title, _ABOUT + stays)
        self._rows = rows = stack(Questions(dialog.body), look.s)
        self._name = rows.ask_text("name", "Name", placeholder="Such as Mara, or Ink style")
        self._place = self._ask_folder("place", "Place", "")
        self._place.show(words.place(_usual_place()))
        self._pictures = (
            None if is_copy else self._ask_folder(PICTURES, "Pictures", "Now, or later")
        )
        self._copies_pictures = rows.add("", Checkbox(rows, "Copy the pictures into it"), False)
        self._copies_pictures.show(True)
        rows.explain("Then they move with it, and your originals stay untouched.")
        self._copies_runs = None
        if is_copy and (count := len(shell.own_runs)):
            box = Checkbox(rows, f"Copy the {counted(count, 'run')} into it")
            self._copies_runs = rows.add("", box, wide=False)
            box.show(True)
        self._progress = stack(Box(dialog.body), look.s)
        self._bar, self._status = stack(Bar(self._progress)), stack(hint(self._progress), look.xs)
        show_if(self._progress, False)
        self._job = SingleJob(dialog)
        project = dialog.wait({"Save" if is_copy else "Create": self._start}, self._name)
        self._job.cancel()
        if project:
            shell.open_project(project, page="data")

    def _ask_folder(self, key: str, label: str, placeholder: str) -> Field:
        def browse() -> None:
            typed = Path(text).expanduser() if can_be_path(text := field.get()) and text else None
            if chosen := ask_folder(field, "Choose a folder", typed):
                field.show(str(chosen))

        def browse_for_zip() -> None:
            if chosen := ask_file(field, "Choose a zip of pictures", ".zip"):
                field.show(str(chosen))

        line = self._rows.ask(key, label, Box(self._rows))
        field = stretch(Field(line, placeholder))
        at_left(Button(line, "Choose…", browse), look.s)
        if key == PICTURES:
            at_left(Button(line, "Zip…", browse_for_zip), look.xs)
        return field

    def _read(self) -> tuple[Project, Work, Path | None]:
        project = named_project(self._name.get(), self._place.get())
        work = self._shell.workspace.work.model_copy(deep=True) if self._is_copy else Work()
        if not (self._pictures and (typed := self._pictures.get().strip().strip('"'))):
            return project, work, None
        path = Path(typed).expanduser() if can_be_path(typed) else None
        if not (path and (os.path.isdir(path) or is_zip(path))):  # noqa: PTH112
            raise BadSetting(PICTURES, f"There is no folder or zip {typed}.", "Choose one.")
        return project, work, path

    def _start(self) -> Project | Literal[False]:
        """Begin the work. The dialog stays until that has ended."""

        def create(reporter: Reporter) -> None:
            if pictures:
                work.train.add_folder(unpacked(pictures, reporter))
            runs = runs_of(original) if copies_runs else []
            create_project(project, work, copies_pictures, runs, reporter)

        if self._job.is_running or not (asked := self._rows.checked(self._read)):
            return False
        (project, work, pictures), original = asked, self._shell.project
        copies_pictures = self._copies_pictures.is_ticked
        copies_runs = bool(self._copies_runs and self._copies_runs.is_ticked)
        self._job.run(
            create,
            lambda _: self._dialog.answer(lambda: project),
            failed=self._failed,
            progress=self._show_progress,
            must_finish=True,
        )
        return False

    def _show_progress(self, stage: str, done: int, total: int | None) -> None:
        show_if(self._progress, True)
        self._bar.show(done, total)
        self._status.set(words.progress(stage, done, total))

    def _failed(self, error: ImpastoError) -> None:
        def refuse() -> NoReturn:
            raise error

        show_if(self._progress, False)
        self._dialog.answer(partial(self._rows.checked, refuse))
