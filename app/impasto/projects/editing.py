"""Changes a project's form from overrides, and its runs after their pictures have moved."""

import contextlib
from pathlib import Path

from impasto.projects.project import Project, runs_of
from impasto.runs.starting.relinking import missing_paths, moved_path, relink, with_folder_options
from impasto.settings.fields import as_text
from impasto.settings.form import FOLDERS, FolderForm, SettingsForm
from impasto.settings.overrides import BadSetting, Overrides, build_settings, require_unicode
from impasto.settings.paths import with_absolute_paths
from impasto.settings.schema import ALTERNATIVES
from impasto.settings.values import as_list
from impasto_system.errors import ImpastoError


def relink_runs(project: Project | None, old: str, new: Path) -> None:
    """Tell the project's runs where something that they miss has moved to."""
    for run in runs_of(project):
        # One that cannot follow asks for the new place when it is resumed.
        with contextlib.suppress(ImpastoError):
            if any(moved_path(path, old, new) != path for path in missing_paths(run)):
                relink(run, old, new)


def change_form(form: SettingsForm, changes: Overrides) -> None:
    """Apply `changes`, whose relative paths begin at the working folder. Raises BadSetting."""
    require_unicode(build_settings(changes))
    changes = with_absolute_paths(changes, Path.cwd())
    values = {f"{table}.{name}": v for table, each in changes.items() for name, v in each.items()}
    if (given := values.pop(FOLDERS, None)) is not None:
        kept = with_folder_options([each.overrides() for each in form.folders], as_list(given))
        folders = build_settings({"data": {"folders": kept}}).data.folders
        if missing := [folder.path for folder in folders if not folder.path.is_dir()]:
            raise BadSetting(FOLDERS, f"There is no folder {missing[0]}.", "Check the path.")
        form.folders = list(map(FolderForm.of, folders))
    for pair in (pair for pair in ALTERNATIVES if values.keys() & pair):
        for key in pair:
            form.set(key, "")
    # These decide the defaults of the others, and a form drops a value that is its default.
    first = [key for key in ("train.purpose", "train.method", "train.optimizer") if key in values]
    for key in (*first, *values):
        form.set(key, as_text(values[key]))
