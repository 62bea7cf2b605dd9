"""Edits many captions, masks or picture lists at once, as one undoable change per folder."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from impasto.dataset.captions.text import file_content, require_length
from impasto.dataset.editing import journal
from impasto.dataset.editing.locks import bulk_lock, file_lock
from impasto.dataset.editing.picture_lists import bring_back, leave_out
from impasto.dataset.editing.save_caption import tidy
from impasto.dataset.editing.tags import Edit
from impasto.dataset.folders.scan import Scan, list_folder
from impasto.settings.data import DataFolder
from impasto_system.errors import Refused
from impasto_system.progress import SILENT, Reporter

# File paths by folder, each relative to its folder.
Paths = Mapping[DataFolder, Sequence[str]]


class EditedCaption(NamedTuple):
    file: Path
    before: str
    after: str


@dataclass(frozen=True)
class Edited:
    """An edit's outcome, by picture. Pictures that share a caption file change together."""

    changed: dict[str, EditedCaption] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # Why, and what to do about it.


class Tally(NamedTuple):
    changed: int
    skipped: list[str]  # Each with its cause.
    note: str = ""


class LastChange(NamedTuple):
    root: Path
    change: journal.PastChange


def edit_captions(
    folder: DataFolder,
    edit: Edit,
    paths: Collection[str],
    *,
    dry_run: bool = False,
    reporter: Reporter = SILENT,
) -> Edited:
    """Edit the captions of the items at `paths`, as they are on the disk now.

    A caption from `metadata.jsonl` or a folder's name is saved to a new caption file, which takes
    precedence. Nothing is written unless every file is writable. Concurrent edits take turns.
    """
    with contextlib.nullcontext() if dry_run else bulk_lock(reporter):
        scan = list_folder(folder, reporter)
        edited = _plan(scan, edit, set(paths))
        if not dry_run:
            _save(scan, edit.label, edited, reporter)
    return edited


def edit_all(make_edit: Callable[[], Edit], pictures: Paths, reporter: Reporter = SILENT) -> Tally:
    """Apply an edit to many folders. Takes a factory, as an edit cannot be pickled."""
    changed, skipped = 0, []
    for folder, paths in pictures.items():
        edited = edit_captions(folder, make_edit(), paths, reporter=reporter)
        changed += len(edited.changed)
        skipped += [f"Skipped {path}: {problem}" for path, problem in edited.skipped.items()]
    return Tally(changed, skipped)


def set_left_out(pictures: Paths, left_out: bool) -> None:
    for folder, paths in pictures.items():
        (leave_out if left_out else bring_back)(folder.path, paths)


def remove_masks(masks: Paths, reporter: Reporter = SILENT) -> Tally:
    removed, total = 0, sum(map(len, masks.values()))
    for folder, paths in masks.items():
        with journal.Change(folder.path, "Remove masks") as change:
            for file in (folder.path / path for path in paths):
                reporter.progress("Removing masks", removed, total)
                with file_lock(file):
                    removed += os.path.lexists(file)
                    change.write(file, None)
    return Tally(removed, [])


def last_change(roots: Iterable[Path]) -> LastChange | None:
    newest = (LastChange(root, each) for root in roots for each in journal.changes(root)[:1])
    return max(newest, key=lambda last: last.change.time, default=None)


def take_back(last: LastChange, reporter: Reporter = SILENT) -> Tally:
    """Undo the change that the user was shown, provided that it is still the newest."""
    if last_change([last.root]) != last:
        raise Refused(f"{last.root} has been changed again meanwhile.", "Undo once more.")
    reporter.progress("Undoing")
    undone = journal.undo(last.root)
    skipped = [f"{file} was edited since, and stays as it is." for file in undone.edited_since]
    if skipped and undone.earlier_versions:
        skipped[0] += f" The earlier versions are in {undone.earlier_versions}."
    note = f"What it took back is kept in {undone.taken_back}." if undone.taken_back else ""
    return Tally(len(undone.restored), skipped, note)


def _plan(scan: Scan, edit: Edit, chosen: set[str]) -> Edited:
    edited = Edited()
    for path in sorted(chosen - {item.path for item in scan.items}):
        edited.skipped[path] = "It is no longer there. Scan the folder again."
    by_file: dict[Path, EditedCaption] = {}
    for item in (item for item in scan.items if item.path in chosen):
        before = item.caption.as_written
        if item.caption_problem:
            edited.skipped[item.path] = item.caption_problem
        elif (after := tidy(edit.apply(before))) != before:
            require_length(after, f"The new caption of {item.path}")
            caption = EditedCaption(item.caption_file, before, after)
            edited.changed[item.path] = by_file.setdefault(caption.file.resolve(), caption)
    for item in scan.items:
        may_share = by_file and item.caption_name and item.path not in chosen
        if may_share and (shared := by_file.get(item.caption_file.resolve())):
            edited.changed[item.path] = shared
    return edited


def _save(scan: Scan, label: str, edited: Edited, reporter: Reporter) -> None:
    """Write the captions. Any that was edited since the scan moves from `changed` to `skipped`."""
    owners = defaultdict(list)
    for item in scan.items:
        if caption := edited.changed.get(item.path):
            journal.require_writable(caption.file)
            owners[caption].append(item)
    with journal.Change(scan.root, label) as change:
        for done, (caption, items) in enumerate(owners.items()):
            reporter.progress("Saving captions", done, len(owners))
            with file_lock(caption.file):
                has_appeared = not items[0].caption_name and caption.file.exists()
                if not has_appeared and all(item.caption_is_as_listed() for item in items):
                    change.write(caption.file, file_content(caption.after))
                    continue
            for item in items:
                del edited.changed[item.path]
                edited.skipped[item.path] = "Its caption was edited meanwhile, and stays as it is."
