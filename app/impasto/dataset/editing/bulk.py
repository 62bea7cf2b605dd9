"""Edits many captions, masks or picture lists at once. One undo reverts it in every folder."""

import contextlib
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from impasto.dataset.captions.text import file_content, require_length
from impasto.dataset.editing import journal
from impasto.dataset.editing.locks import bulk_lock, file_lock
from impasto.dataset.editing.picture_lists import (
    SplitChoice,
    bring_back,
    leave_out,
    set_split_choice,
)
from impasto.dataset.editing.save_caption import tidy
from impasto.dataset.editing.tags import Edit
from impasto.dataset.folders.scan import Scan, list_folder
from impasto.settings.data import DataFolder
from impasto_system.errors import Refused
from impasto_system.progress import SILENT, Reporter
from impasto_system.text import listed

# By folder, the names of items or the paths of files, each relative to its folder.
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
    """The newest edit of some folders, which is one change in the journal for each of them."""

    label: str
    time: float
    files: int
    roots: tuple[Path, ...]  # The folder to undo each change from, the newest first.


def edit_captions(
    folder: DataFolder,
    edit: Edit,
    paths: Collection[str],
    *,
    dry_run: bool = False,
    reporter: Reporter = SILENT,
    group: str = "",
) -> Edited:
    """Edit the captions of the items at `paths`, as they are on the disk now.

    A caption from `metadata.jsonl` or a folder's name is saved to a new caption file, which takes
    precedence. Nothing is written unless every file is writable. Concurrent edits take turns.
    """
    with contextlib.nullcontext() if dry_run else bulk_lock(reporter):
        scan = list_folder(folder, reporter)
        edited = _plan(scan, edit, set(paths))
        if not dry_run:
            _save(scan, journal.Change(scan.root, edit.label, group=group), edited, reporter)
    return edited


def edit_all(make_edit: Callable[[], Edit], pictures: Paths, reporter: Reporter = SILENT) -> Tally:
    """Apply an edit to many folders. Takes a factory, as an edit cannot be pickled."""
    changed, skipped, group = 0, [], journal.new_group()
    for folder, paths in pictures.items():
        edited = edit_captions(folder, make_edit(), paths, reporter=reporter, group=group)
        changed += len(edited.changed)
        skipped += [f"Skipped {path}: {problem}" for path, problem in edited.skipped.items()]
    return Tally(changed, skipped)


def set_left_out(pictures: Paths, left_out: bool) -> None:
    group = journal.new_group()
    for folder, paths in pictures.items():
        (leave_out if left_out else bring_back)(folder.path, paths, group)


def set_split_choices(pictures: Paths, choice: SplitChoice | None) -> None:
    group = journal.new_group()
    for folder, paths in pictures.items():
        set_split_choice(folder.path, paths, choice, group)


def remove_masks(masks: Paths, reporter: Reporter = SILENT) -> Tally:
    removed, total, group = 0, sum(map(len, masks.values())), journal.new_group()
    for folder, paths in masks.items():
        with journal.Change(folder.path, "Remove masks", group=group) as change:
            for file in (folder.path / path for path in paths):
                reporter.progress("Removing masks", removed, total)
                with file_lock(file):
                    removed += os.path.lexists(file)
                    change.write(file, None)
    return Tally(removed, [])


def last_change(roots: Iterable[Path]) -> LastChange | None:
    """Find the newest edit, less any part of it that a later change in its folder has covered."""
    histories = {root: past for root in _outermost(roots) if (past := journal.changes(root))}
    if not histories:
        return None
    in_order = sorted(histories, key=lambda root: histories[root][0].time, reverse=True)
    newest = histories[in_order[0]][0]
    parts = [
        (root, change.files)
        for root in in_order
        for change in itertools.takewhile(lambda c: c.group == newest.group, histories[root])
    ]
    files = sum(count for _, count in parts)
    return LastChange(newest.label, newest.time, files, tuple(root for root, _ in parts))


def take_back(last: LastChange, reporter: Reporter = SILENT) -> Tally:
    """Undo the edit that the user was shown, provided that it is still the newest."""
    for root in last.roots:
        journal.require_folder(root)
    if last_change(last.roots) != last:
        raise Refused("Your pictures have been changed again meanwhile.", "Undo once more.")
    reporter.progress("Undoing")
    parts = [journal.undo(root) for root in last.roots]
    skipped = []
    for undone in parts:
        lines = [f"{file} was edited since, and stays as it is." for file in undone.edited_since]
        if lines and undone.earlier_versions:
            lines[0] += f" The earlier versions are in {undone.earlier_versions}."
        skipped += lines
    kept = dict.fromkeys(str(undone.taken_back) for undone in parts if undone.taken_back)
    note = f"What it took back is kept in {listed(list(kept))}." if kept else ""
    return Tally(sum(len(undone.restored) for undone in parts), skipped, note)


def _outermost(folders: Iterable[Path]) -> list[Path]:
    """Drop the folders that are inside others, whose history includes theirs."""
    distinct = dict.fromkeys(folder.expanduser().resolve() for folder in folders)
    return [folder for folder in distinct if distinct.keys().isdisjoint(folder.parents)]


def _plan(scan: Scan, edit: Edit, chosen: set[str]) -> Edited:
    edited = Edited()
    for path in sorted(chosen - {item.name for item in scan.items}):
        edited.skipped[path] = "It is no longer there. Scan the folder again."
    by_file: dict[Path, EditedCaption] = {}
    for item in (item for item in scan.items if item.name in chosen):
        before = item.caption.as_written
        if item.caption_problem:
            edited.skipped[item.name] = item.caption_problem
        elif (after := tidy(edit.apply(before))) != before:
            require_length(after, f"The new caption of {item.name}")
            caption = EditedCaption(item.caption_file, before, after)
            edited.changed[item.name] = by_file.setdefault(caption.file.resolve(), caption)
    for item in scan.items:
        may_share = by_file and item.caption_name and item.name not in chosen
        if may_share and (shared := by_file.get(item.caption_file.resolve())):
            edited.changed[item.name] = shared
    return edited


def _save(scan: Scan, change: journal.Change, edited: Edited, reporter: Reporter) -> None:
    """Write the captions. Any that was edited since the scan moves from `changed` to `skipped`."""
    owners = defaultdict(list)
    for item in scan.items:
        if caption := edited.changed.get(item.name):
            journal.require_writable(caption.file)
            owners[caption].append(item)
    with change:
        for done, (caption, items) in enumerate(owners.items()):
            reporter.progress("Saving captions", done, len(owners))
            with file_lock(caption.file):
                has_appeared = not items[0].caption_name and caption.file.exists()
                if not has_appeared and all(item.caption_is_as_listed() for item in items):
                    change.write(caption.file, file_content(caption.after))
                    continue
            for item in items:
                del edited.changed[item.name]
                edited.skipped[item.name] = "Its caption was edited meanwhile, and stays as it is."
