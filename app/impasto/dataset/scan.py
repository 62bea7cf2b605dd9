"""What a folder holds: every picture with its size and caption, or why it cannot be used."""

import hashlib
import re
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image

from impasto.dataset.captions import Caption, UnusableCaption, read_caption
from impasto.dataset.colour import is_transparent, to_srgb
from impasto.dataset.index import Measured, load_index, save_index, stamp_of
from impasto.dataset.masks import UnusableMask
from impasto.dataset.pictures import Size, UnusablePicture, decode, unreadable
from impasto.dataset.threads import map_in_threads
from impasto.dataset.walk import find_pictures
from impasto_common.progress import SILENT, Reporter

MIN_SIDE = 32
MAX_FOLDER_REPEATS = 1000

# Not a number in a series (01_intro), a date (12_25_party) or a camera's folder (100_FUJI).
_REPEATS_FOLDER = re.compile(r"(?!\d{3}_(?:FUJI|PANA)$)([1-9][0-9]*)_(?!\d+(?:[-_. ]|$))(.+)")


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
    transparent: bool = False

    @property
    def usable(self) -> bool:
        return self.problem is None


@dataclass(frozen=True)
class Scan:
    root: Path
    items: tuple[Item, ...]  # Sorted by path.
    unreadable_folders: tuple[str, ...]


def scan_folder(root: Path, reporter: Reporter = SILENT) -> Scan:
    """Decode every picture that is new or changed since the last scan. Writes nothing in `root`."""
    root = Path(root).expanduser().absolute()
    found = find_pictures(root, reporter)
    index = {path: known for path, known in load_index(root).items() if path in found.pictures}
    stale = [path for path in found.pictures if not _is_current(root / path, index.get(path))]
    problems = _measure_all(root, stale, index, reporter)

    items = []
    for done, path in enumerate(sorted(found.pictures)):
        if done % 256 == 0:
            reporter.progress("Reading captions", done, len(found.pictures))
        item = Item(
            path,
            caption_name=found.pictures[path],
            problem=problems.get(path),
            mask_name=found.masks.get(path),
        )
        items.append(_with_caption(root, _with_size(item, index.get(path))))
    return Scan(root, tuple(items), tuple(sorted(found.unreadable_folders)))


def _is_current(file: Path, known: Measured | None) -> bool:
    try:
        return bool(known and known.stamp and known.stamp == stamp_of(file.stat()))
    except OSError:
        return False


def _measure_all(
    root: Path, paths: list[str], index: dict[str, Measured], reporter: Reporter
) -> dict[str, str]:
    """Bring `index` up to date. Failures are not kept in it, since their cause may pass."""
    problems = {}
    results = map_in_threads(lambda path: _measure(root / path), paths)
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


def _measure(file: Path) -> Measured | str:
    transparent = False

    def convert(image: Image.Image, reduction: int) -> Image.Image:
        nonlocal transparent
        transparent = is_transparent(image)
        return to_srgb(image, reduction)

    try:
        stamp = stamp_of(file.stat())
        width, height = decode(file, (1, 1), convert).full_size
        with file.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
    except UnusablePicture as error:
        return explained(error)
    except OSError as error:
        return explained(unreadable(file, error))
    return Measured(stamp, width, height, digest, transparent)


def explained(error: UnusablePicture | UnusableCaption | UnusableMask) -> str:
    return f"{error.problem[0].upper()}{error.problem[1:]}. {error.remedy}"


def _with_size(item: Item, measured: Measured | None) -> Item:
    if measured is None:
        return item
    _, width, height, digest, transparent = measured
    problem = None
    if min(width, height) < MIN_SIDE:
        problem = f"It is too small: {width} x {height}. Use one of at least {MIN_SIDE} px a side."
    return replace(
        item, size=(width, height), digest=digest, transparent=transparent, problem=problem
    )


def _with_caption(root: Path, item: Item) -> Item:
    repeats, subject = _repeats_and_subject([root.name, *item.path.split("/")[:-1]])
    if item.caption_name is None:
        return replace(item, repeats=repeats, caption=Caption((subject,) if subject else ()))
    try:
        caption = read_caption((root / item.path).with_name(item.caption_name))
    except UnusableCaption as error:
        return replace(item, repeats=repeats, problem=item.problem or explained(error))
    return replace(item, repeats=repeats, caption=caption)


def _repeats_and_subject(folders: list[str]) -> tuple[int, str]:
    """From the innermost folder that is named like 10_name."""
    for folder in reversed(folders):
        match = _REPEATS_FOLDER.fullmatch(folder)
        if match and int(match[1]) <= MAX_FOLDER_REPEATS:
            # A name that is not valid Unicode must not reach a tokenizer.
            return int(match[1]), match[2].encode(errors="replace").decode().strip()
    return 1, ""
