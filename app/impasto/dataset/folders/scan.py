"""Scans a folder: every picture with its size and caption, or why it cannot be used."""

import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple, Self

from impasto.dataset.captions.metadata import read_metadata
from impasto.dataset.captions.text import Caption, UnusableCaption, read_caption
from impasto.dataset.editing.picture_lists import LEFT_OUT_LIST, SPLIT_LISTS, SplitChoice
from impasto.dataset.folders.index import Measured, load_index, save_index, stamp_of
from impasto.dataset.folders.masks import Mask
from impasto.dataset.folders.repeats import repeats_and_subject
from impasto.dataset.folders.unused import Reason
from impasto.dataset.folders.walk import caption_file, find_pictures, has_side_file
from impasto.dataset.media.animations import measure_animation
from impasto.dataset.media.appearance import Appearance, examine
from impasto.dataset.media.clips import measure_clip
from impasto.dataset.media.digests import file_digest
from impasto.dataset.media.formats import is_clip
from impasto.dataset.media.pictures import (
    Size,
    UnusablePicture,
    open_file,
    reading_clip,
    unreadable,
)
from impasto.dataset.media.timing import Timing
from impasto.settings.data import DataFolder
from impasto_system.actions import Action
from impasto_system.progress import SILENT, Reporter
from impasto_system.text import nfc
from impasto_system.threads import map_in_threads

MIN_SIDE = 32
LEFT_OUT = "It is left out by choice. Bring it back to train on it."


class CheckedMask(NamedTuple):
    mask: Mask
    digest: str
    is_black: bool = False
    is_stretched: bool = False  # Its aspect ratio differs from the picture's.


class Before(NamedTuple):
    """The picture that an item is an edit of."""

    file: Path
    digest: str


@dataclass(frozen=True, kw_only=True)
class MediaFile:
    """A picture or a clip: what an item of a scan and an entry of the gallery have in common."""

    folder: DataFolder  # With an absolute path.
    path: str  # Below the folder, with forward slashes.
    left_out: bool = False
    split_choice: SplitChoice | None = None  # The user's choice. None is automatic.
    # The names of its caption file and its mask, which lie beside it.
    caption_name: str | None = None
    mask_name: str | None = None
    # The next three are None until the file has been decoded.
    size: Size | None = None  # After EXIF orientation.
    digest: str | None = None  # SHA-256 of the file.
    timing: Timing | None = None  # Of a clip, or of an animation that counts as one.
    has_damaged_mask: bool = False  # If so, the mask is why the item is unusable.
    actions: tuple[Action, ...] = ()  # Offered to the user to fix the item's problem.

    @property
    def file(self) -> Path:
        return self.folder.path / self.path

    @property
    def caption_file(self) -> Path:
        """The file that holds its caption, or else the one to make."""
        return caption_file(self.file, self.caption_name, self.folder.caption_extension)


@dataclass(frozen=True, kw_only=True)
class Item(MediaFile):
    """A picture or a clip, with all that the stages of reading its folder have found."""

    repeats: int  # From a 10_name folder.
    caption: Caption = field(default_factory=Caption)
    caption_source: Literal["file", "metadata", "folder"] | None = None
    caption_problem: str | None = None  # Why its caption file cannot be read.
    overridden_caption: Caption | None = None  # The caption file's text, if options replace it.
    appearance: Appearance | None = None
    mask: CheckedMask | None = None
    before: Before | None = None
    fault: str | None = None  # What is wrong with it, its mask or its pair, and the advice.

    @property
    def problem(self) -> str | None:
        """Why it is not trained on, with advice that names no command."""
        return LEFT_OUT if self.left_out else self.fault or self.caption_problem

    @property
    def problem_and_actions(self) -> str | None:
        """`problem` followed by its actions, worded for a terminal or a log."""
        return self.problem and " ".join([self.problem, *map(str, self.actions)])

    @property
    def usable(self) -> bool:
        return self.problem is None

    def caption_is_as_listed(self) -> bool:
        """Tell whether nobody has saved or deleted its caption file since the item was made."""
        if self.caption_name is None:
            return not has_side_file(self.file, ".txt", ".caption")
        try:
            return read_caption(self.caption_file) == self.caption
        except UnusableCaption:
            return False


@dataclass(frozen=True, kw_only=True)
class Scan:
    folder: DataFolder  # With an absolute path.
    items: tuple[Item, ...]  # Sorted by path.
    notices: tuple[str, ...]  # Problems with caption tables, lists, masks and pairs.
    unreadable_folders: tuple[str, ...]
    unused: dict[str, Reason]  # Other files that look like media or captions, by path.
    unread_clips: tuple[str, ...] = ()  # Clips that a scan for pictures alone skipped.
    unmatched_befores: tuple[Path, ...] = ()  # Before pictures with no picture after the edit.

    @property
    def root(self) -> Path:
        return self.folder.path

    @property
    def usable(self) -> list[Item]:
        return [item for item in self.items if item.usable]

    @property
    def skipped(self) -> list[Item]:
        return [item for item in self.items if item.problem and not item.left_out]

    def with_items(self, items: Iterable[Item], *notices: str) -> Self:
        return replace(self, items=tuple(items), notices=(*self.notices, *notices))

    def without(self, folder: Path) -> Self:
        """Drop the files that lie in `folder`."""
        inside, root = folder.resolve(), self.root.resolve()
        parents = set(map(posixpath.dirname, [*(item.path for item in self.items), *self.unused]))
        kept = {each for each in parents if not (root / each).resolve().is_relative_to(inside)}
        items = tuple(item for item in self.items if posixpath.dirname(item.path) in kept)
        unused = {path: why for path, why in self.unused.items() if posixpath.dirname(path) in kept}
        return replace(self, items=items, unused=unused)


def list_folder(folder: DataFolder, reporter: Reporter = SILENT) -> Scan:
    """Find a folder's items and read their captions. No picture is opened."""
    root = folder.path.expanduser().absolute()
    folder = folder.model_copy(update={"path": root})
    found = find_pictures(folder, reporter)
    metadata = read_metadata(root, found)
    left_out = LEFT_OUT_LIST.read_below(root, found.folders_with_lists)
    choices = SPLIT_LISTS.read_below(root, found.folders_with_lists)
    items = []
    for done, path in enumerate(sorted(found.pictures)):
        if done % 256 == 0:
            reporter.progress("Reading captions", done, len(found.pictures))
        repeats, subject = repeats_and_subject([root.name, *path.split("/")[:-1]])
        item = Item(
            folder=folder,
            path=path,
            repeats=repeats,
            left_out=nfc(path) in left_out,
            split_choice=choices.get(nfc(path)),
            caption_name=found.pictures[path],
            mask_name=found.masks.get(path),
        )
        items.append(_with_caption(item, metadata.captions.get(path), subject))
    return Scan(
        folder=folder,
        items=tuple(items),
        notices=tuple(metadata.notices),
        unreadable_folders=tuple(sorted(found.unreadable_folders)),
        unused=dict(sorted((found.unused | metadata.unused).items())),
    )


def scan_folder(folder: DataFolder, reporter: Reporter = SILENT, *, clips: bool = True) -> Scan:
    """List a folder, and decode what is new or changed since its last scan. Writes nothing in it.

    Without `clips`, clips are left unread and an animation counts as its first frame.
    """
    scan = list_folder(folder, reporter)
    paths = dict.fromkeys(item.path for item in scan.items)
    index = {path: known for path, known in load_index(scan.root).items() if path in paths}
    if not clips:
        pictures = tuple(item for item in scan.items if not is_clip(item.path))
        scan = replace(scan, items=pictures, unread_clips=tuple(filter(is_clip, paths)))
    stale = [item for item in scan.items if not _is_current(item, index.get(item.path), clips)]
    # Failures are not kept in the index, since their cause may be temporary.
    failures = {}
    results = map_in_threads(lambda item: _measure(item.file, clips), stale)
    try:
        for done, (item, result) in enumerate(zip(stale, results, strict=True), start=1):
            if isinstance(result, Measured):
                index[item.path] = result
            else:
                failures[item.path] = result
                index.pop(item.path, None)
            reporter.progress("Checking pictures", done, len(stale))
    finally:
        results.close()
        if stale:  # A cancelled scan keeps what it has done.
            save_index(scan.root, index)
    return scan.with_items(
        _measured(item, failures.get(item.path) or index[item.path], clips) for item in scan.items
    )


def _with_caption(item: Item, from_metadata: Caption | None, subject: str) -> Item:
    """Take the caption from its own file, else from metadata, else from its folder's name."""
    if item.caption_name:
        try:
            return replace(item, caption=read_caption(item.caption_file), caption_source="file")
        except UnusableCaption as error:
            problem = f"Its caption {item.caption_name} {error.problem}. {error.advice}"
            return replace(item, caption_problem=problem)
    if from_metadata:
        return replace(item, caption=from_metadata, caption_source="metadata")
    return replace(item, caption=Caption((subject,)), caption_source="folder") if subject else item


def _is_current(item: Item, known: Measured | None, clips: bool) -> bool:
    if not known or not known.stamp or (clips and known.appearance.animated and not known.timing):
        return False
    try:
        return known.stamp == stamp_of(item.file.stat())
    except OSError:
        return False


def _measure(file: Path, clips: bool) -> Measured | UnusablePicture:
    timing = None
    try:
        stamp = stamp_of(file.stat())
        # Hash before decoding, so that a file saved in between fails the later digest check.
        with open_file(file):
            digest = file_digest(file)
        if is_clip(file.name):
            with reading_clip(file):
                timing = measure_clip(file)
        size, appearance = examine(file)
        if clips and appearance.animated:
            timing = measure_animation(file)
    except UnusablePicture as error:
        # Return a new error, since this one's traceback would keep the pixels in memory.
        return UnusablePicture(file, error.problem, error.advice, *error.actions)
    except OSError as error:
        return unreadable(file, error)
    return Measured(stamp=stamp, size=size, digest=digest, appearance=appearance, timing=timing)


def _measured(item: Item, result: Measured | UnusablePicture, clips: bool) -> Item:
    if isinstance(result, UnusablePicture):
        return replace(item, fault=result.explanation, actions=result.actions)
    (width, height), fault = result.size, None
    if min(width, height) < MIN_SIDE:
        fault = f"It is too small: {width} x {height}. Use one of at least {MIN_SIDE} px a side."
    return replace(
        item,
        size=result.size,
        digest=result.digest,
        appearance=result.appearance,
        timing=result.timing if clips else None,
        fault=fault,
    )
