"""The one way from a folder's settings to its items, for training, the gallery and the scan."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from impasto.dataset.folders.options import apply_options
from impasto.dataset.folders.pairing import attach_befores, attach_masks
from impasto.dataset.folders.scan import Item, Scan, scan_folder
from impasto.dataset.media.formats import is_clip
from impasto.dataset.media.timing import MIN_FRAMES
from impasto.settings.data import DataFolder, DataSettings
from impasto_system.progress import Reporter
from impasto_system.text import counted


def read_folder(
    folder: DataFolder, data: DataSettings, reporter: Reporter, *, any_model: bool = False
) -> Scan:
    """Scan a folder, apply its options, and attach its masks and before pictures.

    Clips are read if `data` has frames, or for `any_model`, when none has been chosen yet.
    """
    scan = apply_options(scan_folder(folder, reporter, clips=any_model or data.frames is not None))
    for other in _folders_with_other_uses(folder, data):
        if not scan.root.resolve().is_relative_to(other.resolve()):
            scan = scan.without(other)
    if any_model or (data.frames or 1) >= MIN_FRAMES:
        scan = scan.with_items(_check_length(item, data.fps) for item in scan.items)
    scan = attach_masks(scan, data.for_folder(folder).masks, reporter)
    return attach_befores(scan, reporter)


def _folders_with_other_uses(folder: DataFolder, data: DataSettings) -> Iterator[Path]:
    """List the folders whose pictures are not this one's, even if they lie inside it."""
    for other in data.folders:
        if other.regularisation != folder.regularisation:
            yield other.path.expanduser()
        if other.before:
            yield other.path.expanduser() / other.before.expanduser()


def _check_length(item: Item, fps: float | None) -> Item:
    """Skip a clip that has too few frames at `fps`, or else at its own rate."""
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
    fault = (
        f"It is too short: {has}, and {MIN_FRAMES} are needed. "
        f"Use a clip of at least {MIN_FRAMES / fps:.2f} s, or a picture."
    )
    return replace(item, fault=fault)
