"""Changes across all the folders of a gallery."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from impasto.dataset import journal
from impasto.dataset.bulk import edit_captions
from impasto.dataset.edit_locks import file_lock
from impasto.dataset.left_out import bring_back, leave_out
from impasto.dataset.tags import Edit
from impasto_common.errors import Refused
from impasto_common.progress import SILENT, Reporter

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
