"""Reads the pictures or clips that a command names, each as a whole file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from impasto.dataset.folders.masks import mask_path
from impasto.dataset.folders.measuring import Measurement, measure_file
from impasto.dataset.folders.pairing import attach_masks
from impasto.dataset.folders.scan import Item, Scan, scan_folder, with_measurement
from impasto.dataset.media.formats import is_clip
from impasto.dataset.media.pictures import UnusablePicture
from impasto.settings.data import DataFolder
from impasto_system.errors import Refused
from impasto_system.progress import Reporter


def read_named(
    paths: Sequence[Path],
    kind: Literal["picture", "clip"],
    caption_extension: str | None,
    reporter: Reporter,
    masks: Path | Literal[False] | None = False,
) -> list[Item]:
    """Read files, and all of that kind in folders. `masks` is their folder, or False for none.

    A named file that cannot be used is refused. One in a folder is passed over with a notice.
    """
    items = []
    for path in (Path(os.path.normpath(each.expanduser().absolute())) for each in paths):
        root = path if path.is_dir() else path.parent
        folder = DataFolder(path=root, masks=masks or None, caption_extension=caption_extension)
        if path == root:
            scan = scan_folder(folder, reporter, clips=kind == "clip", parts=False)
        else:
            scan = _scan_one(folder, path, kind)
        if masks is not False:
            scan = attach_masks(scan, "auto", reporter)
        of_kind = [item for item in scan.items if is_clip(item.path) == (kind == "clip")]
        if not of_kind:
            raise Refused(f"There are no {kind}s in {root}.", "Give the folder that holds them.")
        for item in of_kind:
            if not item.fault:
                items.append(item)
            elif path == root:
                reporter.notice(f"Skipped {item.file}: {item.fault}")
            else:
                raise Refused(f"Cannot use {path}. {item.fault}", "", *item.actions)
    return items


def _scan_one(folder: DataFolder, file: Path, kind: str) -> Scan:
    """Scan one file alone, since its folder may be a whole drive."""
    if not os.path.lexists(file):
        raise Refused(f"There is no {kind} {file}.", "Check the path.")
    if is_clip(file.name) != (kind == "clip"):
        advice = "Pictures and animations are cropped, and video files are cut."
        raise Refused(f"{file.name} is not a {kind}.", advice)
    if isinstance(measured := measure_file(file), UnusablePicture):
        raise Refused(measured.cause, measured.advice, *measured.actions)
    mask = mask_path(file)
    item = Item(
        folder=folder, path=file.name, repeats=1, mask_name=mask.name if mask.exists() else None
    )
    items = (with_measurement(item, Measurement(measured, {}), clips=True),)
    return Scan(folder=folder, items=items, notices=(), unreadable_folders=(), unused={})
