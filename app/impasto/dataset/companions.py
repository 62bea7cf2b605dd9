"""Folders that go with a folder of pictures, file by file: its masks, or its before pictures."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath

from impasto.dataset.scan import Scan
from impasto.dataset.walk import folded, stem_of


def without_folder(scan: Scan, folder: Path) -> Scan:
    """The scan without the files that lie in `folder`."""
    inside, root = folder.resolve(), scan.root.resolve()
    parents = {PurePosixPath(each.path).parent for each in scan.items}
    parents |= {PurePosixPath(each.path).parent for each in scan.unused}
    dropped = {each for each in parents if (root / each).resolve().is_relative_to(inside)}
    items = (item for item in scan.items if PurePosixPath(item.path).parent not in dropped)
    unused = (file for file in scan.unused if PurePosixPath(file.path).parent not in dropped)
    return replace(scan, items=tuple(items), unused=tuple(unused))


def find_namesakes(
    pictures: Collection[str], files: Collection[str], ending: str = ""
) -> dict[str, str]:
    """For each picture, the file at its own path; or at the top, where that leaves no doubt.

    Extensions do not count, nor does an `ending` of the file's stem.
    """
    by_name = {folded(path): path for path in files}
    by_stem = {_keys(path)[0].removesuffix(ending): path for path in files}
    uses = Counter(_keys(picture)[1] for picture in pictures)
    namesakes = {}
    for picture in pictures:
        nested, flat = _keys(picture)
        path = by_name.get(folded(picture)) or by_stem.get(nested)
        if path := path or (by_stem.get(flat) if uses[flat] == 1 else None):
            namesakes[picture] = path
    return namesakes


def _keys(path: str) -> tuple[str, str]:
    """Its stem, with and without its folders."""
    folders, slash, name = folded(path).rpartition("/")
    return folders + slash + stem_of(name), stem_of(name)
