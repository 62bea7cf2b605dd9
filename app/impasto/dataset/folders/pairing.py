"""Matches pictures with their namesakes in another folder: masks, or pictures before an edit."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from impasto.dataset.folders.masks import same_shape
from impasto.dataset.folders.notices import counted, listed
from impasto.dataset.folders.scan import Item, Scan, scan_folder
from impasto.dataset.folders.walk import folded, stem_of
from impasto_system.errors import Refused
from impasto_system.progress import SILENT, Reporter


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


@dataclass(frozen=True, slots=True)
class Before:
    file: Path
    digest: str


@dataclass(frozen=True)
class PairedScan:
    scan: Scan  # Without the before pictures. A bad or missing half is the other one's problem.
    befores: dict[str, Before] = field(default_factory=dict)  # By the item's path.
    notices: tuple[str, ...] = ()
    unmatched: tuple[Path, ...] = ()  # Before pictures with no picture after the edit.


def find_pairs(scan: Scan, folder: Path | None, reporter: Reporter = SILENT) -> PairedScan:
    """A relative `folder` starts at the scanned one."""
    if folder is None:
        return PairedScan(scan)
    folder = scan.root / folder.expanduser()
    # Only where it is named: the files' own paths stay as the user wrote them.
    shown = folder.resolve() if ".." in folder.parts else folder
    _require_apart(scan.root, shown)
    scan = without_folder(scan, folder)
    halves = {item.path: item for item in scan_folder(folder, reporter, clips=False).items}
    namesakes = find_namesakes([item.path for item in scan.items], halves)
    items, befores = [], {}
    for item in scan.items:
        half = halves.get(namesakes.get(item.path, ""))
        problem = item.problem or _problem(item, half, shown)
        if not problem and half and half.digest:
            befores[item.path] = Before(folder / half.path, half.digest)
        items.append(replace(item, problem=problem))
    unmatched = sorted(halves.keys() - namesakes.values())
    notice = (
        f"No picture after the edit for {counted(len(unmatched), 'picture')} in {shown}: "
        f"{listed(unmatched)}. Put one of the same name in {scan.root}."
    )
    return PairedScan(
        replace(scan, items=tuple(items)),
        befores,
        (notice,) if unmatched else (),
        tuple(folder / path for path in unmatched),
    )


def _require_apart(root: Path, folder: Path) -> None:
    if not folder.is_dir():
        raise Refused(
            f"The folder of before pictures, {folder}, does not exist.",
            "Check data.folders.before or --before. A relative path starts at the pictures.",
        )
    if root.resolve().is_relative_to(folder.resolve()):
        raise Refused(
            f"The folder of before pictures, {folder}, holds the edited pictures too.",
            "Keep the pictures before the edit in a folder of their own.",
        )


def _problem(item: Item, half: Item | None, folder: Path) -> str | None:
    if item.timing:
        return "It is a clip, and an edit is a pair of pictures. Move it to another folder."
    if half is None:
        return f"Its before picture is missing. Put one of the same name in {folder}."
    # A caption beside a before picture is not used, so one that is unreadable does no harm.
    if half.problem and half.problem != half.caption_problem:
        return f"Its before picture {half.path} cannot be used. {half.problem}"
    if item.size and half.size and not same_shape(item.size, half.size):
        return (
            f"It is {item.size[0]} x {item.size[1]}, and its before picture {half.path} has "
            f"another shape, {half.size[0]} x {half.size[1]}. Crop both alike."
        )
    return None
