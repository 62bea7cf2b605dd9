"""Scans a folder: every picture with its size and caption, or why it cannot be used."""

import os
import posixpath
from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple, Self

from PIL import Image

from impasto.dataset.captions.metadata import read_metadata
from impasto.dataset.captions.text import Caption, UnusableCaption, read_caption
from impasto.dataset.editing.part_lists import PartList, read_part_lists
from impasto.dataset.editing.picture_lists import LEFT_OUT_LIST, SPLIT_LISTS, SplitChoice
from impasto.dataset.folders.fitting import MIN_SIDE, misfit
from impasto.dataset.folders.masks import Mask
from impasto.dataset.folders.measuring import Measurement, measure_files
from impasto.dataset.folders.renames import new_names
from impasto.dataset.folders.repeats import repeats_and_subject
from impasto.dataset.folders.unused import Reason
from impasto.dataset.folders.walk import (
    caption_file,
    find_pictures,
    has_side_file,
    part_caption_files,
)
from impasto.dataset.media.appearance import Appearance
from impasto.dataset.media.formats import is_clip
from impasto.dataset.media.parts import (
    Crop,
    Part,
    content_digest,
    part_name,
    read_part,
    read_stills,
)
from impasto.dataset.media.pictures import Size, UnusablePicture
from impasto.dataset.media.timing import Timing
from impasto.settings.data import DataFolder
from impasto_system.actions import Action
from impasto_system.errors import Refused
from impasto_system.progress import SILENT, Reporter
from impasto_system.text import listed, nfc

LEFT_OUT = "It is left out by choice. Bring it back to train on it."


class CheckedMask(NamedTuple):
    mask: Mask
    digest: str
    is_black: bool = False
    is_stretched: bool = False  # Its aspect ratio differs from the picture's.


class Reference(NamedTuple):
    """A picture that an edit is made from."""

    file: Path
    digest: str
    size: Size


@dataclass(frozen=True, kw_only=True)
class MediaFile:
    """A picture, a clip or a part of one: what a scan's item and the gallery's entry share."""

    folder: DataFolder  # With an absolute path.
    path: str  # Of the file, below the folder, with forward slashes.
    part: Part | None = None  # None is the whole file.
    left_out: bool = False
    split_choice: SplitChoice | None = None  # The user's choice. None is automatic.
    # The names of the file that its caption was read from and of its mask, which lie beside it.
    caption_name: str | None = None
    mask_name: str | None = None
    # The next five are None until the file has been decoded.
    size: Size | None = None  # After EXIF orientation, and any crop.
    timing: Timing | None = None  # Of a clip or a cut, or of an animation that counts as a clip.
    source_size: Size | None = None  # Of the whole file.
    source_timing: Timing | None = None
    digest: str | None = None  # SHA-256 of the whole file.
    has_damaged_mask: bool = False  # If so, the mask is why the item is unusable.
    actions: tuple[Action, ...] = ()  # Offered to the user to fix the item's problem.

    @property
    def file(self) -> Path:
        return self.folder.path / self.path

    @property
    def name(self) -> str:
        """What identifies it in its folder: its path, and for a part its number, as cat.jpg#2."""
        return part_name(self.path, self.part)

    @property
    def location(self) -> Path:
        """What identifies it among several folders. For a part, there is no such file."""
        return self.folder.path / self.name

    @property
    def content_digest(self) -> str | None:
        """Identifies its pixels."""
        return self.digest and content_digest(self.digest, self.part)

    @property
    def inherits_caption(self) -> bool:
        """Whether it is a part with no caption file of its own."""
        if self.part is None:
            return False
        return not (self.caption_name or "").startswith(f"{posixpath.basename(self.name)}.")

    @property
    def caption_file(self) -> Path:
        """The file that holds its own caption, or else the one to make."""
        if self.inherits_caption:
            return part_caption_files(self.location, self.folder.caption_extension)[0]
        return caption_file(self.file, self.caption_name, self.folder.caption_extension)

    def misfit(self, part: Part) -> Refused | None:
        """Say why a part does not fit this one's file, which must have been decoded."""
        assert self.source_size
        return misfit(part, self.source_size, self.source_timing if is_clip(self.path) else None)

    def read(self, at_least: Size | None = None) -> Image.Image:
        """Read its pixels, or a clip's poster. Raises UnusablePicture."""
        return read_part(self.file, self.part, at_least)

    def read_stills(self, count: int, at_least: Size | None = None) -> list[Image.Image]:
        """Read up to `count` frames, evenly spread. A picture has one."""
        if self.timing is None:
            return [self.read(at_least)]
        return read_stills(self.file, self.part, self.timing, count, at_least)


@dataclass(frozen=True, kw_only=True)
class Item(MediaFile):
    """A picture or a clip, with all that the stages of reading its folder have found."""

    repeats: int  # From a 10_name folder.
    caption: Caption = field(default_factory=Caption)
    caption_source: Literal["file", "metadata", "folder"] | None = None
    caption_problem: str | None = None  # Why its caption file cannot be read.
    overridden_caption: Caption | None = None  # The caption file's text, if options replace it.
    appearance: Appearance | None = None
    source_appearance: Appearance | None = None
    mask: CheckedMask | None = None
    before: Reference | None = None  # The picture that it is an edit of.
    references: tuple[Reference, ...] = ()  # The edit's further pictures, of any shape.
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
        if self.inherits_caption:
            return _own_caption_name(self) is None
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
    unmatched_befores: tuple[Path, ...] = ()  # References with no picture after the edit.
    part_lists: PartList = field(default_factory=dict)  # Also of files that are gone.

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


def list_folder(folder: DataFolder, reporter: Reporter = SILENT, *, parts: bool = True) -> Scan:
    """Find a folder's items and read their captions. No picture is opened.

    A file with crops or cuts gives an item for each of them, unless `parts` is off.
    """
    root = folder.path.expanduser().absolute()
    folder = folder.model_copy(update={"path": root})
    found = find_pictures(folder, reporter)
    metadata = read_metadata(root, found)
    left_out = LEFT_OUT_LIST.read_below(root, found.folders_with_lists)
    choices = SPLIT_LISTS.read_below(root, found.folders_with_lists)
    part_lists = read_part_lists(root, found.folders_with_lists) if parts else {}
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
        item = _with_caption(item, metadata.captions.get(path), subject)
        own = part_lists.get(nfc(path), ())
        items += [_as_part(item, part, left_out) for part in own] or [item]
    unused = found.unused | metadata.unused
    for item in items:
        if item.part and item.caption_name:
            unused.pop(posixpath.join(posixpath.dirname(item.path), item.caption_name), None)
    return Scan(
        folder=folder,
        items=tuple(items),
        notices=tuple(metadata.notices),
        unreadable_folders=tuple(sorted(found.unreadable_folders)),
        unused=dict(sorted(unused.items())),
        part_lists=part_lists,
    )


def scan_folder(
    folder: DataFolder, reporter: Reporter = SILENT, *, clips: bool = True, parts: bool = True
) -> Scan:
    """List a folder, and decode what is new or changed since its last scan. Writes nothing in it.

    Without `clips`, clips are left unread and an animation counts as its first frame.
    """
    scan = list_folder(folder, reporter, parts=parts)
    files: dict[str, list[Part]] = {}
    for item in scan.items:
        files.setdefault(item.path, []).extend(filter(None, [item.part]))
    if not clips:
        pictures = tuple(item for item in scan.items if not is_clip(item.path))
        scan = replace(scan, items=pictures, unread_clips=tuple(filter(is_clip, files)))
    results = measure_files(scan.root, files, clips, reporter)
    measured = (with_measurement(item, results[item.path], clips) for item in scan.items)
    return _with_renames(scan.with_items(measured))


def _as_part(whole: Item, part: Part, left_out: Container[str]) -> Item:
    """Make a part's item. It has the whole file's caption unless it has a caption file itself."""
    item = replace(whole, part=part, left_out=nfc(part_name(whole.path, part)) in left_out)
    if name := _own_caption_name(item):
        bare = replace(item, caption=Caption(), caption_source=None, caption_problem=None)
        return _with_caption(replace(bare, caption_name=name), None, "")
    return item


def _own_caption_name(part: Item) -> str | None:
    files = part_caption_files(part.location, part.folder.caption_extension)
    return next((file.name for file in files if os.path.lexists(file)), None)


def _with_renames(scan: Scan) -> Scan:
    """Keep parts off a file that took another's name, and name the files that lost theirs."""
    if not scan.part_lists:
        return scan
    digests = dict.fromkeys(map(nfc, scan.unread_clips)) | {
        nfc(item.path): item.digest for item in scan.items
    }
    renamed = new_names(scan.part_lists, digests)

    def checked(item: Item) -> Item:
        if not (now := renamed.get(nfc(item.path))):
            return item
        noun = "cut" if is_clip(item.path) else "crop"
        advice = f"Give the files their names back, or {noun} this one again."
        return replace(item, fault=f"Its {noun}s were made on the file that is now {now}. {advice}")

    lost = [f"{was} is now {now}" for was, now in renamed.items() if now not in scan.part_lists]
    notice = (
        f"Renamed files are trained whole, without their crops or cuts: {listed(lost)}. "
        "Give them their names back, or crop or cut them again."
    )
    return scan.with_items(map(checked, scan.items), *([notice] if lost else []))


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


def with_measurement(item: Item, result: Measurement | UnusablePicture, clips: bool) -> Item:
    """Fill in what decoding its file has shown, or why it cannot be used."""
    if isinstance(result, UnusablePicture):
        return replace(item, fault=result.explanation, actions=result.actions)
    whole, part = result.whole, item.part
    (width, height), fault = whole.size, None
    if min(width, height) < MIN_SIDE:
        fault = f"It is too small: {width} x {height}. Use one of at least {MIN_SIDE} px a side."
    timing = whole.timing if clips else None
    item = replace(
        item,
        size=whole.size,
        timing=timing,
        appearance=whole.appearance,
        source_size=whole.size,
        source_timing=timing,
        source_appearance=whole.appearance,
        digest=whole.digest,
        fault=fault,
    )
    if part is None:
        return item
    if refusal := item.misfit(part):
        return replace(item, fault=f"{refusal.cause} {refusal.advice}")
    if isinstance(appearance := result.parts[part], UnusablePicture):
        return replace(item, fault=appearance.explanation, actions=appearance.actions)
    if isinstance(part, Crop):
        return replace(item, size=part.size, appearance=appearance)
    return replace(item, timing=timing and part.timing_in(timing), appearance=appearance)
