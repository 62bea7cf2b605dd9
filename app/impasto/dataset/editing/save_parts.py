"""Saves files' crops and cuts with their captions, as one change that can be undone."""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from impasto.dataset.captions.text import file_content, require_length
from impasto.dataset.editing import journal
from impasto.dataset.editing.locks import bulk_lock, file_lock
from impasto.dataset.editing.part_lists import PartList, part_list_content, read_part_list
from impasto.dataset.editing.picture_lists import LEFT_OUT_LIST
from impasto.dataset.editing.save_caption import tidy
from impasto.dataset.folders.renames import new_names
from impasto.dataset.folders.scan import MediaFile
from impasto.dataset.folders.walk import PARTS_FILE, part_caption_files
from impasto.dataset.media.parts import Crop, Part, part_name, short_digest
from impasto_system.errors import Refused
from impasto_system.progress import SILENT, Reporter
from impasto_system.text import nfc

# A part that overlaps an earlier one this much is that one, adjusted.
_SAME_PART = 0.5


class Draft(NamedTuple):
    """A part to save. One with no number takes that of the earlier part that it resembles."""

    part: Part
    caption: str | None = None  # None leaves it as it is. With "", it has the whole file's again.


# A file, by any of its items, and all the parts that it is to have.
Wanted = tuple[MediaFile, Sequence[Draft]]


def parts_of(file: Path) -> tuple[Part, ...]:
    return read_part_list(file.parent).get(nfc(file.name), ())


def own_caption_file(source: MediaFile, part: Part) -> Path | None:
    return next(filter(os.path.lexists, _caption_files(source, part.number)), None)


def successions(parts: Sequence[Part], earlier: Sequence[Part]) -> dict[int, int]:
    """Pair parts with the earlier ones that they mostly overlap, one to one, by their indices."""
    pairs = (
        (share, new, old)
        for new, old in itertools.product(range(len(parts)), range(len(earlier)))
        if (share := _overlap(parts[new], earlier[old])) >= _SAME_PART
    )
    found: dict[int, int] = {}
    for _, new, old in sorted(pairs, reverse=True):
        if new not in found and old not in found.values():
            found[new] = old
    return found


def save_parts(
    wanted: Sequence[Wanted], label: str, reporter: Reporter = SILENT
) -> dict[Path, tuple[Part, ...]]:
    """Replace the parts of files, and return them with their numbers. All is checked first."""
    by_root: dict[Path, dict[Path, list[Wanted]]] = defaultdict(lambda: defaultdict(list))
    for source, drafts in wanted:
        for part, caption in drafts:
            if refusal := source.misfit(part):
                raise Refused(f"{source.file.name}: {refusal.cause}", refusal.advice)
            require_length(caption or "", "That caption")
        by_root[source.folder.path][source.file.parent].append((source, drafts))
    for folder in {folder for folders in by_root.values() for folder in folders}:
        journal.require_folder(folder)
        journal.require_writable(folder / PARTS_FILE)
        read_part_list(folder)
        LEFT_OUT_LIST.read(folder)
    saved: dict[Path, tuple[Part, ...]] = {}
    group = journal.new_group()
    with bulk_lock(reporter):
        for root, folders in by_root.items():
            with journal.Change(root, label, group=group) as change:
                for folder, files in folders.items():
                    saved |= _save_in_folder(change, folder, files)
    return saved


def _save_in_folder(
    change: journal.Change, folder: Path, files: Sequence[Wanted]
) -> dict[Path, tuple[Part, ...]]:
    listed, saved = _without_former_names(read_part_list(folder), folder, files), {}
    captions: dict[Path, bytes | None] = {}
    renamed = []
    for source, drafts in files:
        name = nfc(source.file.name)
        earlier = listed.get(name, ())
        parts = listed[name] = saved[source.file] = _numbered(source, drafts, earlier)
        renamed.append((_names(name, earlier), _names(name, parts)))
        numbers = {part.number for part in parts}
        texts = [(part, "") for part in earlier if part.number not in numbers]
        for part, text in texts + [(p, d.caption) for p, d in zip(parts, drafts, strict=True)]:
            captions |= _caption_writes(source, part, text)
    for file, content in captions.items():
        if content or os.path.lexists(file):
            journal.require_writable(file)
    change.write(folder / PARTS_FILE, part_list_content(listed))
    for file, content in captions.items():
        change.write(file, content)
    _keep_left_out(change, folder, renamed)
    return saved


def _without_former_names(listed: PartList, folder: Path, files: Sequence[Wanted]) -> PartList:
    """Drop the parts that these files had under another name, which the new ones replace."""
    there = {nfc(file.name) for file in folder.iterdir()}
    gone = {name: parts for name, parts in listed.items() if name not in there}
    former = new_names(gone, {nfc(source.file.name): source.digest for source, _ in files})
    return {name: parts for name, parts in listed.items() if name not in former}


def _numbered(
    source: MediaFile, drafts: Sequence[Draft], earlier: Sequence[Part]
) -> tuple[Part, ...]:
    numbers = [draft.part.number for draft in drafts]
    unclaimed = [part for part in earlier if part.number not in numbers]
    unnumbered = [at for at, number in enumerate(numbers) if not number]
    for new, old in successions([drafts[at].part for at in unnumbered], unclaimed).items():
        numbers[unnumbered[new]] = unclaimed[old].number
    fresh = _fresh_numbers(source, max([0, *numbers, *(part.number for part in earlier)]))
    return tuple(
        replace(draft.part, number=number or next(fresh), source_digest=short_digest(source.digest))
        for draft, number in zip(drafts, numbers, strict=True)
    )


def _fresh_numbers(source: MediaFile, highest: int) -> Iterator[int]:
    """Count on from `highest`, past any number whose caption file was left behind."""
    for number in itertools.count(highest + 1):
        if not any(map(os.path.lexists, _caption_files(source, number))):
            yield number


def _overlap(one: Part, other: Part) -> float:
    """Return two parts' intersection over their union, each as a share of its source."""
    ours, theirs = _extent(one), _extent(other)
    both = math.prod(
        max(0, min(a[1], b[1]) - max(a[0], b[0])) for a, b in zip(ours, theirs, strict=False)
    )
    areas = sum(math.prod(high - low for low, high in sides) for sides in (ours, theirs))
    return both / (areas - both) if both else 0


def _extent(part: Part) -> list[tuple[float, float]]:
    if not isinstance(part, Crop):
        return [(part.start, part.end)]
    (left, top, right, bottom), (width, height) = part.box, part.source_size
    return [(left / width, right / width), (top / height, bottom / height)]


def _caption_writes(source: MediaFile, part: Part, text: str | None) -> dict[Path, bytes | None]:
    if text is None:
        return {}
    files = _caption_files(source, part.number)
    present = [file for file in files if os.path.lexists(file)]
    if text := tidy(text):
        return {(present or files)[0]: file_content(text)}
    return dict.fromkeys(present)


def _caption_files(source: MediaFile, number: int) -> list[Path]:
    location = source.file.with_name(f"{source.file.name}#{number}")
    return part_caption_files(location, source.folder.caption_extension)


def _names(file_name: str, parts: Sequence[Part]) -> set[str]:
    return {part_name(file_name, part) for part in parts} or {file_name}


def _keep_left_out(
    change: journal.Change, folder: Path, renamed: Sequence[tuple[set[str], set[str]]]
) -> None:
    """Given each file's item names before and after: one that was wholly left out stays so."""
    with file_lock(folder / LEFT_OUT_LIST.file_name):
        listed = LEFT_OUT_LIST.read(folder)
        after = dict(listed)
        for old, new in renamed:
            if old <= listed.keys():
                after |= dict.fromkeys(new, "pictures")
            for name in old - new:
                after.pop(name, None)
        if after != listed:
            LEFT_OUT_LIST.write(change, folder, after)
