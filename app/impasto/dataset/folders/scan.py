"""What a folder holds: every picture with its size and caption, or why it cannot be used."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from impasto.dataset.captions.metadata import add_sidecars, read_metadata
from impasto.dataset.captions.text import Caption, UnusableCaption, read_caption
from impasto.dataset.editing.picture_lists import (
    LEFT_OUT_LIST,
    SPLIT_LISTS,
    SplitChoice,
    normal_name,
)
from impasto.dataset.folders.index import Measured, load_index, save_index, stamp_of
from impasto.dataset.folders.masks import UnusableMask
from impasto.dataset.folders.repeats import repeats_and_subject
from impasto.dataset.folders.unused import Unused
from impasto.dataset.folders.walk import find_pictures, has_side_file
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
from impasto_system.progress import SILENT, Reporter
from impasto_system.threads import map_in_threads

MIN_SIDE = 32
LEFT_OUT = "It is left out by choice. Bring it back to train on it."


@dataclass(frozen=True, slots=True)
class Item:
    path: str  # Below the scanned folder, with forward slashes.
    size: Size | None = None  # After orientation. None, like the digest, if it did not decode.
    digest: str | None = None  # SHA-256 of the file.
    caption: Caption = Caption()  # noqa: RUF009 (it is frozen)
    caption_name: str | None = None  # The caption's file, which lies beside the picture.
    repeats: int = 1  # From a 10_name folder, which also captions pictures that have no such file.
    problem: str | None = None  # Why it cannot be used, and what to do about that.
    mask_name: str | None = None  # Its mask's file, which lies beside the picture.
    appearance: Appearance | None = None
    caption_source: Literal["file", "metadata", "folder"] | None = None
    caption_problem: str | None = None  # Why its caption file cannot be read.
    left_out: bool = False  # By choice. It has a `problem` that says so.
    timing: Timing | None = None  # Of a clip that decoded, or an animation that counts as one.
    split_choice: SplitChoice | None = None  # The user's. None is automatic.

    @property
    def usable(self) -> bool:
        return self.problem is None


@dataclass(frozen=True)
class Scan:
    root: Path
    items: tuple[Item, ...]  # Sorted by path.
    unreadable_folders: tuple[str, ...]
    notices: tuple[str, ...] = ()  # About its metadata files.
    unread_clips: tuple[str, ...] = ()  # Where the scan was for pictures alone.
    unused: tuple[Unused, ...] = ()  # Other files that look like media or captions.


def scan_folder(
    root: Path,
    reporter: Reporter = SILENT,
    *,
    clips: bool = True,
    caption_extension: str | None = None,
) -> Scan:
    """Decode every picture that is new or changed since the last scan. Writes nothing in `root`.

    Without `clips`, clips are left unread and an animation counts as its first frame.
    """
    scan = list_folder(root, reporter, caption_extension=caption_extension)
    paths = dict.fromkeys(item.path for item in scan.items)
    index = {path: known for path, known in load_index(scan.root).items() if path in paths}
    if not clips:
        pictures = tuple(item for item in scan.items if not is_clip(item.path))
        scan = replace(scan, items=pictures, unread_clips=tuple(filter(is_clip, paths)))
    stale = [
        i.path for i in scan.items if not _is_current(scan.root / i.path, index.get(i.path), clips)
    ]
    problems = _measure_all(scan.root, stale, index, reporter, clips)
    items = [_measured(item, index.get(item.path), problems.get(item.path)) for item in scan.items]
    if not clips:
        items = [replace(item, timing=None) if item.timing else item for item in items]
    return replace(scan, items=tuple(items))


def list_folder(
    root: Path, reporter: Reporter = SILENT, *, caption_extension: str | None = None
) -> Scan:
    """The items with their captions. No picture is opened, so none has a size or a digest."""
    root = Path(root).expanduser().absolute()
    found = find_pictures(root, reporter, caption_extension=caption_extension)
    metadata = read_metadata(root, found.metadata_files, found.pictures)
    wanted = {
        picture: file
        for picture, file in found.sidecars.items()
        if not found.pictures[picture] and picture not in metadata.captions
    }
    add_sidecars(metadata, root, wanted)
    unused = {*found.unused, *(Unused(file, "unused_table") for file in metadata.unused)}
    outranked = {*found.sidecars.values()} - {*wanted.values()}
    unused |= {Unused(file, "unused_sidecar") for file in outranked}
    left_out = LEFT_OUT_LIST.read_below(root, found.leaving_out)
    choices = SPLIT_LISTS.read_below(root, found.choosing_split)
    items = []
    for done, path in enumerate(sorted(found.pictures)):
        if done % 256 == 0:
            reporter.progress("Reading captions", done, len(found.pictures))
        item = Item(path, caption_name=found.pictures[path], mask_name=found.masks.get(path))
        if normal_name(path) in left_out:
            item = replace(item, left_out=True, problem=LEFT_OUT)
        if choice := choices.get(normal_name(path)):
            item = replace(item, split_choice=choice)
        items.append(_with_caption(root, item, metadata.captions.get(path)))
    unreadable_folders = tuple(sorted(found.unreadable_folders))
    notices = tuple(metadata.notices)
    return Scan(root, tuple(items), unreadable_folders, notices, unused=tuple(sorted(unused)))


def caption_is_as_listed(root: Path, item: Item) -> bool:
    """False if someone has saved or deleted its caption file since the item was made."""
    picture = root / item.path
    if item.caption_name is None:
        return not has_side_file(picture, ".txt", ".caption")
    try:
        return read_caption(picture.with_name(item.caption_name)) == item.caption
    except UnusableCaption:
        return False


def _is_current(file: Path, known: Measured | None, clips: bool) -> bool:
    if clips and known and known.appearance.animated and not known.timing:
        return False
    try:
        return bool(known and known.stamp and known.stamp == stamp_of(file.stat()))
    except OSError:
        return False


def _measure_all(
    root: Path, paths: list[str], index: dict[str, Measured], reporter: Reporter, clips: bool
) -> dict[str, str]:
    """Bring `index` up to date. Failures are not kept in it, since their cause may pass."""
    problems = {}
    results = map_in_threads(lambda path: _measure(root / path, clips), paths)
    try:
        for done, (path, result) in enumerate(zip(paths, results, strict=True), start=1):
            if isinstance(result, str):
                problems[path] = result
                index.pop(path, None)
            else:
                index[path] = result
            reporter.progress("Checking pictures", done, len(paths))
    finally:
        results.close()
        if paths:  # A cancelled scan keeps what it has done.
            save_index(root, index)
    return problems


def _measure(file: Path, clips: bool) -> Measured | str:
    try:
        stamp = stamp_of(file.stat())
        # The digest comes first: that of a file saved meanwhile is then found to be stale.
        with open_file(file):
            digest = file_digest(file)
        timing = _timing(file) if is_clip(file.name) else None
        (width, height), appearance = examine(file)
        if clips and appearance.animated:
            timing = measure_animation(file)
    except UnusablePicture as error:
        return explained(error)
    except OSError as error:
        return explained(unreadable(file, error))
    return Measured(stamp, width, height, digest, appearance, timing)


def _timing(file: Path) -> Timing:
    with reading_clip(file):
        return measure_clip(file)


def explained(error: UnusablePicture | UnusableCaption | UnusableMask) -> str:
    return f"{error.problem[0].upper()}{error.problem[1:]}. {error.remedy}"


def _measured(item: Item, measured: Measured | None, problem: str | None) -> Item:
    if measured:
        _, width, height, digest, appearance, timing = measured
        item = replace(
            item, size=(width, height), digest=digest, appearance=appearance, timing=timing
        )
        if min(width, height) < MIN_SIDE:
            remedy = f"Use one of at least {MIN_SIDE} px a side."
            problem = f"It is too small: {width} x {height}. {remedy}"
    return replace(item, problem=problem) if problem and not item.left_out else item


def _with_caption(root: Path, item: Item, listed: Caption | None) -> Item:
    """From its own file, else from a table or its JSON, else from its folder's name."""
    repeats, subject = repeats_and_subject([root.name, *item.path.split("/")[:-1]])
    if item.caption_name:
        try:
            caption = read_caption((root / item.path).with_name(item.caption_name))
        except UnusableCaption as error:
            why = explained(error)
            return replace(item, repeats=repeats, caption_problem=why, problem=item.problem or why)
        return replace(item, repeats=repeats, caption=caption, caption_source="file")
    if listed:
        return replace(item, repeats=repeats, caption=listed, caption_source="metadata")
    if subject:
        return replace(item, repeats=repeats, caption=Caption((subject,)), caption_source="folder")
    return replace(item, repeats=repeats)
