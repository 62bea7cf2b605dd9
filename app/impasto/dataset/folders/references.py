"""Attaches the pictures that an edit is made from: its before picture, then further references.

Each folder of them holds one named like the edited picture, or several: cat_0.png, cat_1.png.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from impasto.dataset.folders.masks import same_shape
from impasto.dataset.folders.pairing import find_namesakes
from impasto.dataset.folders.scan import Item, Reference, Scan, scan_folder
from impasto.settings.data import DataFolder
from impasto_system.errors import Refused
from impasto_system.progress import Reporter
from impasto_system.text import counted, listed

_NUMBERED = re.compile(r"(.+)_([0-9]{1,4})(\.[^./]+)")


class _Matches(NamedTuple):
    """What one folder holds for each edited picture, by its path and then by number."""

    folder: Path
    noun: str
    pictures: dict[str, dict[int, Item]]
    unmatched: list[str]


def attach_references(scan: Scan, reporter: Reporter, numbered: bool = True) -> Scan:
    """Find each item's references. A bad or missing one makes the item unusable."""
    folders = scan.folder.reference_folders(scan.root)
    nouns = ["reference picture" if place else "before picture" for place in range(len(folders))]
    for folder, noun in zip(folders, nouns, strict=True):
        _check_folder(folder, noun, scan.root)
        scan = scan.without(folder)
    found = [_match(scan, *each, reporter, numbered) for each in zip(folders, nouns, strict=True)]
    if found:
        scan = scan.with_items(_with_references(item, found) for item in scan.items)
    for folder, _, _, unmatched in (each for each in found if each.unmatched):
        notice = (
            f"No picture after the edit for {counted(len(unmatched), 'picture')} in "
            f"{_shown(folder)}: {listed(unmatched)}. Put one of the same name in {scan.root}."
        )
        files = (*scan.unmatched_befores, *(folder / path for path in unmatched))
        scan = replace(scan, notices=(*scan.notices, notice), unmatched_befores=files)
    return scan


def _shown(folder: Path) -> Path:
    """Resolve ".." for messages only: the files' own paths stay as the user wrote them."""
    return folder.resolve() if ".." in folder.parts else folder


def _check_folder(folder: Path, noun: str, root: Path) -> None:
    subject = f"The folder of {noun}s, {_shown(folder)},"
    if not folder.is_dir():
        advice = "Check its path. A relative one starts at the pictures."
        raise Refused(f"{subject} does not exist.", advice)
    if root.resolve().is_relative_to(folder.resolve()):
        advice = f"Keep the {noun}s in a folder of their own."
        raise Refused(f"{subject} holds the edited pictures too.", advice)


def _match(scan: Scan, folder: Path, noun: str, reporter: Reporter, numbered: bool) -> _Matches:
    # A before picture follows the crop of the picture after the edit, and has none of its own.
    whole_files = scan_folder(DataFolder(path=folder), reporter, clips=False, parts=False)
    files = {item.path: item for item in whole_files.items}
    namesakes = find_namesakes(scan, files)
    pictures = {edited: {0: files[path]} for edited, path in namesakes.items()}
    by_number: dict[int, dict[str, Item]] = defaultdict(dict)
    for path in sorted(files.keys() - namesakes.values()) if numbered else ():
        if name := _NUMBERED.fullmatch(path):
            by_number[int(name[2])][name[1] + name[3]] = files[path]
    for number, unnumbered in sorted(by_number.items()):
        for edited, path in find_namesakes(scan, unnumbered).items():
            # Beside cat.png, cat_1.png is more likely left over from a picture that was deleted.
            if edited not in namesakes:
                pictures.setdefault(edited, {})[number] = unnumbered[path]
    used = {each.path for own in pictures.values() for each in own.values()}
    return _Matches(folder, noun, pictures, sorted(files.keys() - used))


def _with_references(item: Item, found: Sequence[_Matches]) -> Item:
    if not item.usable or not (size := item.source_size):
        return item
    if item.timing:
        fault = "It is a clip, and an edit is a pair of pictures. Move it to another folder."
        return replace(item, fault=fault)
    references: list[Reference] = []
    for folder, noun, pictures, _ in found:
        if not (own := pictures.get(item.path)):
            fault = f"Its {noun} is missing. Put one of the same name in {_shown(folder)}."
            return replace(item, fault=fault)
        # An instruction names pictures by their places, which a gap would shift.
        if gaps := sorted(set(range(1, max(own))) - own.keys()):
            fault = f"Its pictures in {_shown(folder)} lack number {gaps[0]}. Number them in a row."
            return replace(item, fault=fault)
        for each in own.values():
            # A caption beside a reference is not used, so one that is unreadable does no harm.
            if each.left_out or each.fault or not (each.size and each.digest):
                return replace(item, fault=f"Its {noun} {each.path} cannot be used. {each.problem}")
            if not references and not same_shape(size, each.size):
                fault = (
                    f"It is {size[0]} x {size[1]}, and its before picture {each.path} has "
                    f"another shape, {each.size[0]} x {each.size[1]}. Crop both alike."
                )
                return replace(item, fault=fault)
            references.append(Reference(each.file, each.digest, each.size))
    return replace(item, before=references[0], references=tuple(references[1:]))
