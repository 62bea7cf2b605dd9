"""Attaches and checks each picture's mask. A relative folder of masks starts at the pictures."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from impasto.dataset.folders.masks import Mask, same_shape
from impasto.dataset.folders.scan import CheckedMask, Item, Scan
from impasto.dataset.folders.walk import find_masks, folded, stem_of
from impasto.dataset.media.digests import file_digest
from impasto.dataset.media.parts import cropped
from impasto.dataset.media.pictures import UnusablePicture, unreadable
from impasto.settings.data import MaskSource
from impasto_system.errors import Refused
from impasto_system.progress import Reporter
from impasto_system.threads import map_in_threads

_NEARLY_BLACK = 8


def attach_masks(scan: Scan, source: MaskSource, reporter: Reporter) -> Scan:
    """Find and read each usable item's mask. An unreadable mask makes its item unusable."""
    if source != "auto":
        scan = _without_mask_folder(scan)
        return _with_alpha_masks(scan) if source == "alpha" else scan
    scan, masks = read_mask_folder(scan)
    if scan.folder.masks and not masks:
        notice = f"No mask in {_mask_folder(scan)} is named like a picture."
        scan = scan.with_items(scan.items, notice)
    # A mask beside its picture wins over the mask folder. It is saved as painted, so never invert.
    masks |= {i.path: Mask(i.file.with_name(i.mask_name)) for i in scan.items if i.mask_name}
    masked = [item for item in scan.usable if item.path in masks]
    checked: dict[str, Item] = {}
    for item in map_in_threads(lambda item: _with_mask(item, masks[item.path]), masked):
        reporter.progress("Checking masks", len(checked), len(masked))
        checked[item.name] = item
    return scan.with_items(checked.get(item.name, item) for item in scan.items)


def read_mask_folder(scan: Scan) -> tuple[Scan, dict[str, Mask]]:
    """Return the scan without the mask folder's files, and those files as masks by item path."""
    scan = _without_mask_folder(scan)
    if (folder := _mask_folder(scan)) is None:
        return scan, {}
    if not folder.is_dir():
        advice = "Check its path. A relative one starts at the pictures."
        raise Refused(f"The mask folder {folder} does not exist.", advice)
    namesakes = find_namesakes(scan, find_masks(folder), "-masklabel")
    inverted = scan.folder.invert_masks
    return scan, {item: Mask(folder / path, "red", inverted) for item, path in namesakes.items()}


def find_namesakes(scan: Scan, files: Collection[str], ending: str = "") -> dict[str, str]:
    """Match each item to the file with the same path, or else to an unambiguous top-level file.

    Extensions are ignored, and so is `ending` at the end of the file's stem.
    """
    by_name = {folded(path): path for path in files}
    by_stem = {_stems(path)[0].removesuffix(ending): path for path in files}
    stems = {item.path: _stems(item.path) for item in scan.items}
    uses = Counter(flat for _, flat in stems.values())
    namesakes = {}
    for picture, (nested, flat) in stems.items():
        at_the_top = by_stem.get(flat) if uses[flat] == 1 else None
        if path := by_name.get(folded(picture)) or by_stem.get(nested) or at_the_top:
            namesakes[picture] = path
    return namesakes


def _stems(path: str) -> tuple[str, str]:
    """Return a path's stem with its folders, and without."""
    folders, slash, name = folded(path).rpartition("/")
    return folders + slash + stem_of(name), stem_of(name)


def _mask_folder(scan: Scan) -> Path | None:
    return scan.folder.masks and scan.root / scan.folder.masks.expanduser()


def _without_mask_folder(scan: Scan) -> Scan:
    if (folder := _mask_folder(scan)) is None:
        return scan
    if scan.root.resolve().is_relative_to(folder.resolve()):
        raise Refused(
            f"The mask folder {folder} holds the pictures themselves.",
            "Give a folder of masks alone. Masks beside the pictures need no setting.",
        )
    return scan.without(folder)


def _with_alpha_masks(scan: Scan) -> Scan:
    def with_alpha(item: Item) -> Item:
        if not (item.usable and item.appearance and item.appearance.transparent and item.digest):
            return item
        mask = Mask(item.file, "alpha", scan.folder.invert_masks)
        return replace(item, mask=CheckedMask(mask, mask.digest(item.digest)))

    items = list(map(with_alpha, scan.items))
    if any(item.mask for item in items):
        return scan.with_items(items)
    notice = f"data.masks is alpha, but no picture in {scan.root} has transparency."
    return scan.with_items(items, notice)


def _with_mask(item: Item, mask: Mask) -> Item:
    assert item.source_size
    try:
        whole = mask.upright(item.file, item.source_size)
        digest = mask.digest(file_digest(mask.file))
    except (UnusablePicture, OSError) as error:
        why = (unreadable(mask.file, error) if isinstance(error, OSError) else error).problem
        fault = f"Its mask {mask.file.name} cannot be used: {why}. Make it again, or delete it."
        return replace(item, fault=fault, has_damaged_mask=True)
    is_black = not any(cropped(whole, item.part).histogram()[_NEARLY_BLACK:])
    is_stretched = not same_shape(whole.size, item.source_size)
    checked = CheckedMask(mask, digest, is_black=is_black, is_stretched=is_stretched)
    return replace(item, mask=checked)
