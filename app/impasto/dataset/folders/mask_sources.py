"""Finds each picture's mask where the settings say to look, and checks it before training."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from impasto.dataset.folders.masks import CheckedMask, Mask, UnusableMask, check_mask, mask_digest
from impasto.dataset.folders.notices import counted, listed
from impasto.dataset.folders.pairing import find_namesakes, without_folder
from impasto.dataset.folders.scan import Item, Scan, explained
from impasto.dataset.folders.walk import find_pictures
from impasto.settings.data import DataFolder, DataSettings, MaskSource
from impasto_system.errors import Refused
from impasto_system.progress import SILENT, Reporter
from impasto_system.threads import map_in_threads


@dataclass(frozen=True)
class MaskedScan:
    scan: Scan  # Without the mask folder's own pictures. A bad mask is its picture's problem.
    masks: dict[str, CheckedMask]  # By the item's path.
    notices: tuple[str, ...] = ()
    damaged: dict[str, Mask] = field(default_factory=dict)  # Likewise.


def folder_masks(
    scan: Scan, folder: DataFolder, data: DataSettings, reporter: Reporter = SILENT
) -> MaskedScan:
    """Finds the masks that the folder's settings ask for."""
    source = data.for_folder(folder).masks
    return find_masks(scan, source, folder.masks, reporter, inverted=folder.invert_masks)


def find_masks(
    scan: Scan,
    source: MaskSource = "auto",
    folder: Path | None = None,
    reporter: Reporter = SILENT,
    *,
    inverted: bool = False,
) -> MaskedScan:
    """A relative `folder` starts at the scanned one.

    A mask beside its picture is never inverted: it is saved there as it was painted.
    """
    if folder is not None:
        folder = scan.root / folder.expanduser()
        scan = _without_folder(scan, folder)
    usable = [item for item in scan.items if item.usable]
    if source == "off":
        return MaskedScan(scan, {})
    if source == "alpha":
        return _from_alpha(scan, usable, inverted)

    found = _in_folder(folder, scan, inverted) if folder else {}
    notices = [f"No mask in {folder} is named like a picture."] if folder and not found else []
    for item in usable:
        if item.mask_name:  # It comes first, since corrections are saved there.
            found[item.path] = Mask((scan.root / item.path).with_name(item.mask_name))

    def check(item: Item) -> CheckedMask | str:
        try:
            return check_mask(found[item.path], scan.root / item.path, item.size or (1, 1))
        except UnusableMask as error:
            return explained(error)

    masked = [item for item in usable if item.path in found]
    masks, problems = {}, {}
    for done, (item, result) in enumerate(zip(masked, map_in_threads(check, masked), strict=True)):
        reporter.progress("Checking masks", done, len(masked))
        if isinstance(result, str):
            problems[item.path] = result
        else:
            masks[item.path] = result
    items = (replace(i, problem=problems[i.path]) if i.path in problems else i for i in scan.items)
    notices += _notices(masks, len(usable) - len(problems))
    damaged = {path: found[path] for path in problems}
    return MaskedScan(replace(scan, items=tuple(items)), masks, tuple(notices), damaged)


def read_mask_folder(scan: Scan, folder: Path | None) -> tuple[Scan, dict[str, Mask]]:
    """The scan without that folder's own pictures, and the masks in it by the item's path."""
    if folder is None:
        return scan, {}
    folder = scan.root / folder.expanduser()
    scan = _without_folder(scan, folder)
    return scan, _in_folder(folder, scan)


def _from_alpha(scan: Scan, usable: list[Item], inverted: bool) -> MaskedScan:
    masks = {}
    for item in usable:
        if item.appearance and item.appearance.transparent and item.digest:
            mask = Mask(scan.root / item.path, "alpha", inverted)
            masks[item.path] = CheckedMask(mask, mask_digest(mask, item.digest))
    none = f"data.masks is alpha, but no picture in {scan.root} has transparency."
    return MaskedScan(scan, masks, tuple(_notices(masks, len(usable))) if masks else (none,))


def _without_folder(scan: Scan, folder: Path) -> Scan:
    if scan.root.resolve().is_relative_to(folder.resolve()):
        raise Refused(
            f"The mask folder {folder} holds the pictures themselves.",
            "Give a folder of masks alone. Masks beside the pictures need no setting.",
        )
    return without_folder(scan, folder)


def _in_folder(folder: Path, scan: Scan, inverted: bool = False) -> dict[str, Mask]:
    """At the picture's own path below `folder`; or at its top, where that leaves no doubt."""
    if not folder.is_dir():
        raise Refused(
            f"The mask folder {folder} does not exist.",
            "Check data.folders.masks or --masks. A relative path starts at the pictures.",
        )
    files = find_pictures(folder, SILENT, masks_too=True).pictures
    namesakes = find_namesakes([item.path for item in scan.items], files, "-masklabel")
    return {picture: Mask(folder / path, "red", inverted) for picture, path in namesakes.items()}


def _notices(masks: dict[str, CheckedMask], pictures: int) -> Iterator[str]:
    if masks:
        rest = "; the others count whole" if len(masks) < pictures else ""
        yield f"Masks are used for {len(masks):,} of {counted(pictures, 'picture')}{rest}."
    if black := [path for path, checked in masks.items() if checked.is_black]:
        yield f"Masks that are black all over: {listed(black)}. Paint what is to be learned white."
    if stretched := [path for path, checked in masks.items() if checked.is_stretched]:
        yield (
            f"Masks of another shape than their picture are stretched over it: "
            f"{listed(stretched)}. If the picture was cropped since, make its mask again."
        )
