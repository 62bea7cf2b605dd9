"""A run's folders, each scanned and checked as its settings ask."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from impasto.dataset.captions.text import TRIGGER_PLACEHOLDER, folder_trigger
from impasto.dataset.folders.mask_sources import folder_masks
from impasto.dataset.folders.masks import CheckedMask
from impasto.dataset.folders.notices import (
    counted,
    folder_notices,
    listed,
    media_noun,
    missing_caption_notices,
    skipped_notices,
)
from impasto.dataset.folders.options import check_options, recaptioned, selected
from impasto.dataset.folders.pairing import Before, find_pairs, without_folder
from impasto.dataset.folders.scan import Item, Scan, scan_folder
from impasto.dataset.media.formats import is_clip
from impasto.dataset.media.timing import MIN_FRAMES
from impasto.settings.data import DataFolder, DataSettings
from impasto_system.errors import Refused
from impasto_system.progress import Reporter


@dataclass(frozen=True)
class ScannedFolder:
    folder: DataFolder
    scan: Scan
    trigger: str
    masks: dict[str, CheckedMask]  # By the item's path.
    befores: dict[str, Before]  # Likewise.
    notices: tuple[str, ...]

    @property
    def usable(self) -> list[Item]:
        return [item for item in self.scan.items if item.usable]


def read_folder(folder: DataFolder, data: DataSettings, reporter: Reporter) -> ScannedFolder:
    check_options(folder, data)
    clips, extension = data.frames is not None, folder.caption_extension
    scan = scan_folder(folder.path, reporter, clips=clips, caption_extension=extension)
    scan = recaptioned(exclude_nested_folders(scan, folder, data), folder)
    masked = folder_masks(scan, folder, data, reporter)
    paired = find_pairs(masked.scan, folder.before, reporter)
    scan = paired.scan
    require_usable(scan)
    trigger = folder_trigger(folder, data)
    notices = [*skipped_notices(scan), *folder_notices(scan, data.for_folder(folder).caption_lines)]
    notices += [*missing_caption_notices(scan), *masked.notices, *paired.notices]
    if scan.unread_clips:
        notices.append(
            f"This model learns from pictures alone, so it leaves out "
            f"{counted(len(scan.unread_clips), 'clip')}: {listed(scan.unread_clips)}."
        )
    if not trigger and not folder.regularisation and _has_placeholder(scan):
        notices.append(
            f"Captions in {scan.root} hold {TRIGGER_PLACEHOLDER}, which is left out "
            "because data.trigger is not set."
        )
    return ScannedFolder(folder, scan, trigger, masked.masks, paired.befores, tuple(notices))


def exclude_nested_folders(scan: Scan, folder: DataFolder, data: DataSettings) -> Scan:
    """Without what the folder's options pass over or another folder holds; short clips marked."""
    scan = selected(scan, folder)
    for other in _serving_otherwise(folder, data):
        if not scan.root.resolve().is_relative_to(other.resolve()):
            scan = without_folder(scan, other)
    return skip_short_clips(scan, data.fps) if (data.frames or 1) >= MIN_FRAMES else scan


def skip_short_clips(scan: Scan, fps: float | None = None) -> Scan:
    """Those with too few frames at `fps`, or else at their own rate."""
    return replace(scan, items=tuple(_long_enough(item, fps) for item in scan.items))


def require_usable(scan: Scan) -> None:
    """Refuse a folder that has nothing to train on."""
    if any(item.usable for item in scan.items):
        return
    if not scan.items and scan.unread_clips:
        raise Refused(
            f"{scan.root} holds only clips, and this model learns from pictures.",
            "Choose a video model, or a folder of pictures.",
        )
    if not scan.items:
        closed = listed(scan.unreadable_folders)
        raise Refused(
            f"There are no pictures in {scan.root}."
            + (f" These folders cannot be opened: {closed}." if closed else ""),
            "Choose a folder of JPEG, PNG, WebP, HEIC or AVIF files; unpack an archive first.",
        )
    first, noun = scan.items[0], media_noun(item.path for item in scan.items)
    raise Refused(
        f"No {noun} in {scan.root} can be used ({len(scan.items):,} found). "
        f"{first.path}: {first.problem}",
        "`impasto scan` gives the cause for each.",
    )


def _serving_otherwise(folder: DataFolder, data: DataSettings) -> Iterator[Path]:
    """Folders whose pictures are not this one's, even if they lie inside it."""
    for other in data.folders:
        if other.regularisation != folder.regularisation:
            yield other.path.expanduser()
        if other.before:
            yield other.path.expanduser() / other.before.expanduser()


def _long_enough(item: Item, fps: float | None) -> Item:
    if item.problem or not item.timing:
        return item
    fps = fps or item.timing.fps
    if (count := item.timing.frames_at(fps)) >= MIN_FRAMES:
        return item
    if not is_clip(item.path):  # An animation this short is trained as a still.
        return replace(item, timing=None)
    has = f"its {item.timing} become {count} at {fps:g} fps"
    if count == item.timing.frames:
        has = f"it has {counted(count, 'frame')}"
    problem = (
        f"It is too short: {has}, and {MIN_FRAMES} are needed. "
        f"Use a clip of at least {MIN_FRAMES / fps:.2f} s, or a picture."
    )
    return replace(item, problem=problem)


def _has_placeholder(scan: Scan) -> bool:
    return any(TRIGGER_PLACEHOLDER in item.caption.text for item in scan.items)
