"""Makes a new project: an empty one, one for a folder of pictures, or a copy of other work."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from impasto.projects.project import Project
from impasto.projects.work import Work
from impasto.runs.batches import is_batch
from impasto.runs.folder import RunFolder, file_name
from impasto.runs.processes import queue
from impasto.settings.config_file import read_tables, write_tables
from impasto.settings.fields import as_text
from impasto.settings.form import FolderForm
from impasto.settings.overrides import BadSetting, Overrides
from impasto.settings.paths import FOLDER_PATH_OPTIONS, map_paths
from impasto.settings.values import as_list
from impasto_system.actions import action
from impasto_system.copying import copy_files, files_at, require_room
from impasto_system.errors import Refused
from impasto_system.files import PARTIAL_PATTERN, explaining_paths, partial_beside, rename
from impasto_system.paths import can_be_path
from impasto_system.progress import SILENT, Reporter
from impasto_system.text import numbered, valid_unicode

PICTURES = "pictures"
# Maps each file or folder that is copied to its place in the project.
_Moves = dict[Path, Path]


def named_project(name: str, place: str) -> Project:
    """Check what was typed for a new project. A BadSetting has the key `name` or `place`."""
    if not (name := name.strip()):
        raise BadSetting("name", "The project has no name.", "Type one.")
    if name != (usable := file_name(valid_unicode(name))):
        raise BadSetting("name", f"A folder cannot be named {name}.", f"{usable} would do.")
    if not (can_be_path(place := place.strip()) and Path(place).expanduser().is_absolute()):
        raise BadSetting("place", "That is not the whole path of a folder.", "Choose a folder.")
    return Project.at(Path(place, name))


def check_new(project: Project, work: Work, copies_pictures: bool) -> None:
    """Raise a BadSetting with the key `name`, `place` or `pictures` if it cannot be made."""
    folder = project.folder
    if os.path.lexists(project.file):
        raise BadSetting(
            "name", f"{folder} is a project already.", "Open it, or choose a new name."
        )
    if file := next((p for p in (folder, *folder.parents) if p.exists() and not p.is_dir()), None):
        raise BadSetting("name" if file == folder else "place", f"{file} is a file.", "Change it.")
    for pictures in (Path(each.path) for each in work.train.folders):
        if copies_pictures and not pictures.is_dir():
            advice = "Check the path, and that its drive is connected."
            raise BadSetting(PICTURES, f"There is no folder {pictures}.", advice)
        if folder.is_relative_to(pictures.resolve()):
            cause = f"The project would be inside {pictures}, so its samples would be trained on."
            raise BadSetting("place", cause, "Choose a place outside the pictures.")


def create_project(
    project: Project,
    work: Work,
    copies_pictures: bool = False,
    runs: Sequence[RunFolder] = (),
    reporter: Reporter = SILENT,
) -> None:
    """Make a project of `work`, with copies of `runs`. No original is changed."""
    with explaining_paths():
        check_new(project, work, copies_pictures)
        moves = _places_of_runs(project, runs)
        for folder in work.train.folders if copies_pictures else ():
            _place_pictures(project, folder, moves)
        is_new = not project.folder.exists()
        try:
            _copy(project, moves, runs, reporter)
            # This comes last, so that a folder is a project only once it is whole.
            project.write(_moved_work(work, moves))
        except BaseException:
            with contextlib.suppress(OSError):
                if is_new:
                    project.folder.rmdir()
            raise
    project.remember()


def _places_of_runs(project: Project, runs: Sequence[RunFolder]) -> _Moves:
    moves: _Moves = {}
    for run in runs:
        if run.is_alive() or queue.place_of(run):
            cause = f"{run.path.name} is at work or waits, so it cannot be copied."
            raise Refused(cause, "", action("pause it", "pause", run.path))
        # A sweep's runs stay together.
        folder = run.path.parent if is_batch(run.path.parent) else run.path
        if project.folder.is_relative_to(folder):
            raise BadSetting("place", f"That is inside {folder}.", "Choose another place.")
        if folder not in moves:
            names = numbered(folder.name)
            moves[folder] = _unused((project.runs_folder / name for name in names), moves)
    return moves


def _place_pictures(project: Project, folder: FolderForm, moves: _Moves) -> None:
    """Add a folder of pictures to `moves`, with the masks and lists that its options name."""
    for source in (Path(folder.path), *_named_by_options(folder)):
        is_placed = any(map(source.is_relative_to, (project.folder, *moves)))
        if source.exists() and not is_placed:
            # The name stays, since it may give the repeats or the caption.
            places = (project.folder / parent / source.name for parent in numbered(PICTURES))
            moves[source] = _unused(places, moves)


def _named_by_options(folder: FolderForm) -> list[Path]:
    typed = (value for name, value in folder.overrides().items() if name in FOLDER_PATH_OPTIONS)
    return [_within(folder.path, path) for value in typed for path in as_list(value)]


def _within(start: str, path: str) -> Path:
    return Path(os.path.normpath(start / Path(path).expanduser()))


def _unused(places: Iterator[Path], moves: _Moves) -> Path:
    taken = {str(place).casefold() for place in moves.values()}
    return next(p for p in places if str(p).casefold() not in taken and not os.path.lexists(p))


def _copy(project: Project, moves: _Moves, runs: Sequence[RunFolder], reporter: Reporter) -> None:
    """Copy all to a hidden folder first, so that a cancelled copy leaves nothing."""
    aside = partial_beside(project.file)

    def staged(path: Path) -> Path:
        return aside / path.relative_to(project.folder)

    reporter.progress("Listing the files")
    copies = {
        staged(new / file.relative_to(old)): file
        for old, new in moves.items()
        for file in files_at(old)
        if file.suffix != ".lock"
    }
    for leftover in project.folder.glob(PARTIAL_PATTERN):
        shutil.rmtree(leftover, ignore_errors=True)
    require_room(project.folder, sum(file.stat().st_size for file in copies.values()))
    try:
        copy_files(copies, reporter, "Copying")
        for file in (file for run in runs for file in (run.config, run.choices) if file.exists()):
            tables = _moved_tables(file, moves)
            write_tables(staged(Path(_moved(str(file), moves))), tables, project.folder)
        for new in moves.values():
            new.parent.mkdir(parents=True, exist_ok=True)
            if staged(new).exists():
                rename(staged(new), new)
            else:
                new.mkdir()
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def _moved_work(work: Work, moves: _Moves) -> Work:
    work = work.model_copy(deep=True)
    for folder in work.train.folders:
        whole = _with_whole_paths(folder.path, folder.overrides())
        folder.options |= {name: as_text(value) for name, value in whole.items()}
    return work.with_paths(lambda path: _moved(path, moves))


def _moved_tables(file: Path, moves: _Moves) -> Overrides:
    tables = read_tables(file)
    for folder in tables.get("data", {}).get("folders", ()):
        if isinstance(folder, dict):
            folder |= _with_whole_paths(folder.get("path", ""), folder)
    return map_paths(tables, lambda path, _: _moved(path, moves))


def _with_whole_paths(folder: str, options: Overrides) -> Overrides:
    """Write out the options that lead out of their folder, like ../masks: they may move apart."""

    def whole(value: str | list[str]) -> str | list[str]:
        if isinstance(value, list):
            return [str(whole(each)) for each in value]
        return str(_within(folder, value)) if ".." in Path(value).parts else value

    return {name: whole(options[name]) for name in FOLDER_PATH_OPTIONS & options.keys()}


def _moved(path: str, moves: _Moves) -> str:
    whole = Path(os.path.normpath(path))
    # The nearest is taken, since a folder of pictures may be listed beside its parent.
    old = next((each for each in (whole, *whole.parents) if each in moves), None)
    return str(moves[old] / whole.relative_to(old)) if old else path
