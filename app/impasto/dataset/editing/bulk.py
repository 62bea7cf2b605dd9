"""Applies one edit to many captions, as a single change that can be undone."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from impasto.dataset.captions.text import MAX_CAPTION_BYTES, file_content, lines_of
from impasto.dataset.editing import journal
from impasto.dataset.editing.journal import Change, require_writable
from impasto.dataset.editing.locks import bulk_lock, file_lock
from impasto.dataset.editing.picture_lists import bring_back, leave_out
from impasto.dataset.editing.tags import Edit
from impasto.dataset.folders.scan import Item, Scan, caption_is_as_listed, list_folder
from impasto.dataset.folders.walk import caption_file
from impasto_system.errors import Refused
from impasto_system.progress import SILENT, Reporter


@dataclass(frozen=True, slots=True)
class EditedCaption:
    file: Path
    before: str
    after: str


@dataclass(frozen=True)
class Edited:
    """Both by the picture's path. Pictures that share a caption file change together."""

    changed: dict[str, EditedCaption] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # With the cause and the remedy.


def edit_captions(
    root: Path,
    edit: Edit,
    paths: Collection[str] | None = None,
    *,
    dry_run: bool = False,
    reporter: Reporter = SILENT,
    caption_extension: str | None = None,
) -> Edited:
    """Edit the captions of the items at `paths`, or of all, as they are on the disk now.

    A caption from `metadata.jsonl` or a folder's name is saved in a file of its own, which then
    counts in its place. Nothing is written unless all can be. Edits take turns.
    """
    with contextlib.nullcontext() if dry_run else bulk_lock(reporter):
        scan = list_folder(root, reporter, caption_extension=caption_extension)
        edited = _planned(scan, edit, paths, caption_extension)
        if not dry_run:
            _save(scan, edit.label, edited, reporter)
    return edited


def _planned(
    scan: Scan, edit: Edit, paths: Collection[str] | None, caption_extension: str | None
) -> Edited:
    chosen = {item.path for item in scan.items} if paths is None else set(paths)
    edited = Edited()
    for path in sorted(chosen - {item.path for item in scan.items}):
        edited.skipped[path] = "It is no longer there. Scan the folder again."
    by_file: dict[Path, EditedCaption] = {}
    for item in (item for item in scan.items if item.path in chosen):
        if item.caption_problem:
            edited.skipped[item.path] = item.caption_problem
        elif caption := _edited(scan.root, item, edit, caption_extension):
            edited.changed[item.path] = by_file.setdefault(caption.file.resolve(), caption)
    for item in scan.items:
        if by_file and item.caption_name and item.path not in chosen:
            file = (scan.root / item.path).with_name(item.caption_name)
            if shared := by_file.get(file.resolve()):
                edited.changed[item.path] = shared
    return edited


def _edited(root: Path, item: Item, edit: Edit, extension: str | None) -> EditedCaption | None:
    before = "\n".join(item.caption.lines)
    after = "\n".join(lines_of(edit.apply(before)))
    if after == before:
        return None
    if len(file_content(after)) > MAX_CAPTION_BYTES:
        limit = MAX_CAPTION_BYTES // 1024
        raise Refused(f"The caption of {item.path} would be over {limit} KiB.", "Add less to it.")
    return EditedCaption(
        caption_file(root / item.path, item.caption_name, extension), before, after
    )


def _save(scan: Scan, label: str, edited: Edited, reporter: Reporter) -> None:
    """A caption that someone has saved since the scan moves from `changed` to `skipped`."""
    owners: dict[EditedCaption, list[Item]] = {}
    for item in scan.items:
        if caption := edited.changed.get(item.path):
            owners.setdefault(caption, []).append(item)
    for caption in owners:
        require_writable(caption.file)
    with Change(scan.root, label) as change:
        for done, (caption, items) in enumerate(owners.items()):
            reporter.progress("Saving captions", done, len(owners))
            with file_lock(caption.file):
                has_appeared = not items[0].caption_name and caption.file.exists()
                if not has_appeared and all(caption_is_as_listed(scan.root, i) for i in items):
                    change.write(caption.file, file_content(caption.after))
                    continue
            for item in items:
                del edited.changed[item.path]
                edited.skipped[item.path] = "Its caption was edited meanwhile, and stays as it is."


# By folder, the paths of the pictures in it.
Pictures = Mapping[str, Sequence[str]]


class Tally(NamedTuple):
    changed: int
    skipped: list[str]  # Each with its cause.
    note: str = ""


class LastChange(NamedTuple):
    root: Path
    change: journal.PastChange


def edit_all(
    make: Callable[[], Edit],
    pictures: Pictures,
    reporter: Reporter = SILENT,
    *,
    extensions: Mapping[str, str] | None = None,
) -> Tally:
    """Unlike an edit, what makes it can be sent to another process."""
    changed, skipped = 0, []
    for root, paths in pictures.items():
        extension = (extensions or {}).get(root)
        edited = edit_captions(
            Path(root), make(), paths, reporter=reporter, caption_extension=extension
        )
        changed += len(edited.changed)
        skipped += [f"Skipped {path}: {problem}" for path, problem in edited.skipped.items()]
    return Tally(changed, skipped)


def fill_in(text: str) -> Edit:
    return Edit("Copy a caption", lambda caption: caption or text)


def set_left_out(pictures: Pictures, left_out: bool) -> None:
    for root, paths in pictures.items():
        (leave_out if left_out else bring_back)(Path(root), paths)


def remove_masks(masks: Pictures, reporter: Reporter = SILENT) -> Tally:
    """Here the paths are those of the mask files."""
    removed = 0
    for root, files in masks.items():
        with journal.Change(Path(root), "Remove masks") as change:
            for file in files:
                reporter.progress("Removing masks", removed, sum(map(len, masks.values())))
                with file_lock(Path(root, file)):
                    removed += os.path.lexists(Path(root, file))
                    change.write(Path(file), None)
    return Tally(removed, [])


def last_change(roots: Iterable[Path]) -> LastChange | None:
    newest = (LastChange(root, each) for root in roots for each in journal.changes(root)[:1])
    return max(newest, key=lambda last: last.change.time, default=None)


def take_back(last: LastChange, reporter: Reporter = SILENT) -> Tally:
    """Only the change that the user was shown."""
    if last_change([last.root]) != last:
        raise Refused(f"{last.root} has been changed again meanwhile.", "Press Undo once more.")
    reporter.progress("Undoing")
    undone = journal.undo(last.root)
    skipped = [f"{file} was edited since, and stays as it is." for file in undone.edited_since]
    if skipped and undone.earlier_versions:
        skipped[0] += f" The earlier versions are in {undone.earlier_versions}."
    note = f"What it took back is kept in {undone.taken_back}." if undone.taken_back else ""
    return Tally(len(undone.restored), skipped, note)
