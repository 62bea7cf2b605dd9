"""The `project` command: making, listing and changing projects."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from impasto.cli.options import (
    DataOption,
    JsonFlag,
    ModelOption,
    SetOption,
    TriggerOption,
    argument,
    listing_group,
    option,
)
from impasto.cli.terminal import out, print_json, reporting
from impasto_system.errors import Refused

if TYPE_CHECKING:
    from impasto.projects.project import Project
    from impasto.projects.work import Work
    from impasto.settings.form import SettingsForm

ProjectArgument = Annotated[Path, argument("PROJECT", "The project's folder, or its name.")]
NewArgument = Annotated[Path, argument("DIR", "The new project's folder.")]
CopyPicturesFlag = Annotated[
    bool, option("--copy-pictures", "Copy the pictures into the project, to move with it.")
]


def list_projects(as_json: JsonFlag = False) -> None:
    """List the recent projects."""
    from impasto.projects.project import recent_projects

    found = {each: each.exists() for each in recent_projects()}
    if as_json:
        rows = [{"name": p.name, "folder": p.folder, "exists": e} for p, e in found.items()]
        print_json({"projects": rows})
        return
    if not found:
        out.print("There are no projects yet. `impasto project new DIR` makes one.")
    for each, exists in found.items():
        out.print(f"{each.name:24} {each.folder}{'' if exists else '  (not there now)'}")


command = listing_group(
    "Keep a LoRA's pictures, settings and runs in a folder that can be moved.", list_projects
)


@command.command()
def new(
    folder: NewArgument,
    model: ModelOption = None,
    data: DataOption = None,
    trigger: TriggerOption = None,
    assignments: SetOption = None,
    copy_pictures: CopyPicturesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Make a project. `train --project DIR` trains it, and the window opens it."""
    from impasto.projects.creating import create_project
    from impasto.projects.project import Project
    from impasto.projects.work import Work

    project, work = Project.at(folder), Work()
    _change(work.train, model, data, trigger, assignments)
    with reporting() as reporter:
        create_project(project, work, copy_pictures, reporter=reporter)
    _print(project, project.read(), as_json)


@command.command()
def show(folder: ProjectArgument, as_json: JsonFlag = False) -> None:
    """Show a project's pictures, settings and runs."""
    from impasto.projects.project import find_project

    project = find_project(folder)
    work = project.read()
    project.remember()
    _print(project, work, as_json)


@command.command("set")
def set_(
    folder: ProjectArgument,
    model: ModelOption = None,
    data: DataOption = None,
    trigger: TriggerOption = None,
    assignments: SetOption = None,
    config: Annotated[
        Path | None, option("--config FILE", "First replace all of its settings with a config's.")
    ] = None,
    unset: Annotated[
        list[str] | None, option("--unset KEY", "Leave a setting to Impasto again.")
    ] = None,
    moved: Annotated[
        tuple[str, Path] | None,
        option("--relink OLD NEW", "Paths that began with OLD now begin with NEW."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Change a project's settings. --data names all of its folders, which keep their options."""
    from impasto.projects.claims import claim_project
    from impasto.projects.editing import relink_runs
    from impasto.projects.project import find_project
    from impasto.settings.config_file import read_config
    from impasto.settings.form import FOLDERS, SettingsForm
    from impasto.settings.overrides import parse_assignments

    project = find_project(folder)
    claim = claim_project(project)
    work = project.read()
    if config:
        work.train = SettingsForm.of(read_config(config))
    if moved:
        work = work.relinked(*moved)
    for key in unset or ():
        # This refuses a key that does not exist, and suggests the nearest.
        parse_assignments([f"{key}="])
        work.train.set(key, "")
        work.train.folders = [] if key == FOLDERS else work.train.folders
    _change(work.train, model, data, trigger, assignments)
    project.save(work)
    claim.release()
    project.remember()
    if moved:
        relink_runs(project, *moved)
    _print(project, work, as_json)


@command.command("save-as")
def save_as(
    folder: NewArgument,
    source: Annotated[
        Path | None, option("--from PROJECT", "The window's default project, unless given.")
    ] = None,
    copy_pictures: CopyPicturesFlag = False,
    copy_runs: Annotated[bool, option("--copy-runs", "Copy its runs too.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Make a project with the settings of another, which stays as it is."""
    from impasto.gui.state.preferences import load_preferences
    from impasto.projects.creating import create_project
    from impasto.projects.project import Project, find_project, runs_of

    project, original = Project.at(folder), find_project(source) if source else None
    if original:
        work = original.read()
        original.remember()
    else:
        preferences, problem = load_preferences()
        if problem:
            raise Refused(problem, "Make a new project instead.")
        work = preferences.default_work()
    runs = runs_of(original) if copy_runs else []
    with reporting() as reporter:
        create_project(project, work, copy_pictures, runs, reporter)
    _print(project, project.read(), as_json)


@command.command()
def forget(folder: ProjectArgument, as_json: JsonFlag = False) -> None:
    """Take a project off the list of recent ones. Its folder stays."""
    from impasto.projects.project import find_project, recent_projects

    if (project := find_project(folder)) not in recent_projects():
        raise Refused(f"{folder} is not a recent project.", "`impasto project list` lists them.")
    project.forget()
    list_projects(as_json)


def _change(
    form: "SettingsForm",
    model: str | None,
    data: list[Path] | None,
    trigger: str | None,
    assignments: list[str] | None,
) -> None:
    from impasto.projects.editing import change_form
    from impasto.settings.overrides import from_keys, merge, parse_assignments

    options = {"model.source": model, "data.folders": data or None, "data.trigger": trigger}
    change_form(form, merge(from_keys(options), parse_assignments(assignments or [])))


def _print(project: "Project", work: "Work", as_json: bool) -> None:
    from impasto.cli.report import run_as_json
    from impasto.projects.project import runs_of
    from impasto.runs.state import read_state
    from impasto.settings.form import PURPOSE

    form, states = work.train, {run: read_state(run) for run in runs_of(project)}
    values = {PURPOSE: form.get(PURPOSE)} | form.values
    if as_json:
        about = {"name": project.name, "folder": project.folder, "settings": values}
        runs = [run_as_json(run, state) for run, state in states.items()]
        print_json(about | {"data": [each.overrides() for each in form.folders], "runs": runs})
        return
    out.print(f"The project {project.name} is in {project.folder}.")
    for each in form.folders:
        notes = [each.summary(), "" if Path(each.path).is_dir() else "not there now"]
        out.print(f"  Pictures: {'; '.join(filter(None, [each.path, *notes]))}")
    for key, text in values.items():
        out.print(f"  {key} = {'; '.join(text.splitlines())}")
    for run, state in states.items():
        out.print(f"  Run: {run.path}, {state.status} at step {state.step:,}")
