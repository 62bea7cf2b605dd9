"""What a user should hear about a scanned folder, in a few sentences however large it is."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath

from impasto.dataset.folders.repeats import is_date_or_size
from impasto.dataset.folders.scan import Scan
from impasto.dataset.folders.unused import EXPLANATIONS, Reason
from impasto.dataset.media.formats import is_clip
from impasto.dataset.media.timing import Timing
from impasto.settings.data import CaptionLines
from impasto_system.text import counted as counted
from impasto_system.text import listed as listed

_MAX_SKIPPED = 20
_LINES_USED = {
    "join": "the lines are joined",
    "first": "only the first is used",
    "random": "one is drawn at random",
}


def counted_media(timings: Sequence[Timing | None]) -> str:
    """Pictures are those with no timing."""
    pictures = timings.count(None)
    return pictures_and_clips(pictures, len(timings) - pictures)


def pictures_and_clips(pictures: int, clips: int) -> str:
    parts = [counted(pictures, "picture")] if pictures or not clips else []
    return " and ".join([*parts, counted(clips, "clip")] if clips else parts)


def media_noun(names: Iterable[str]) -> str:
    """What to call any one of these files."""
    return " or ".join(_kinds(names))


def media_plural(names: Iterable[str]) -> str:
    return " and ".join(f"{kind}s" for kind in _kinds(names))


def _kinds(names: Iterable[str]) -> list[str]:
    kinds = {"clip" if is_clip(name) else "picture" for name in names}
    return sorted(kinds, reverse=True) or ["picture"]


def caption_example(names: Iterable[str]) -> str:
    return "cat.txt for cat.mp4" if _kinds(names) == ["clip"] else "cat.txt for cat.jpg"


def skipped_notices(scan: Scan) -> Iterator[str]:
    skipped = [item for item in scan.items if not item.usable and not item.left_out]
    for item in skipped[:_MAX_SKIPPED]:
        yield f"Skipped {scan.root / item.path}: {item.problem}"
    if len(skipped) > _MAX_SKIPPED:
        rest = counted(len(skipped) - _MAX_SKIPPED, "more file")
        yield f"Skipped {rest} in {scan.root}. `impasto scan` lists them all."
    if left_out := [item.path for item in scan.items if item.left_out]:
        yield f"Left out by choice: {listed(left_out)}."


def missing_caption_notices(scan: Scan) -> Iterator[str]:
    usable = [item for item in scan.items if item.usable]
    bare = [item for item in usable if not item.caption.lines]
    missing = [item.path for item in bare]
    if missing and len(missing) == len(usable):
        yield (
            f"No {media_noun(missing)} in {scan.root} has a caption. "
            f"To give one, put a text file beside it: {caption_example(missing)}."
        )
    elif missing:
        yield f"No caption for {counted_media([item.timing for item in bare])}: {listed(missing)}."


def unused_files(scan: Scan) -> dict[Reason, list[str]]:
    paths = defaultdict(list)
    for path, reason in scan.unused:
        paths[reason].append(path)
    return paths


def unused_notices(scan: Scan) -> Iterator[str]:
    for reason, paths in unused_files(scan).items():
        problem, remedy = EXPLANATIONS[reason]
        yield f"{counted(len(paths), 'file')} {problem}: {listed(paths)}. {remedy}"


def _repeats_notices(scan: Scan) -> Iterator[str]:
    usable = [(PurePosixPath(item.path).parent, item.repeats) for item in scan.items if item.usable]
    epoch = sum(repeats for _, repeats in usable)
    folders = Counter(usable)
    names = []
    for (folder, times), count in sorted(folders.items(), key=lambda each: -each[0][1] * each[1]):
        share = f", {times * count / epoch:.0%} of what is shown" if len(folders) > 1 else ""
        names += [f"{(scan.root / folder).name} ({times} times{share})"] * (times > 1)
    if names:
        yield f"Pictures are repeated as their folder's name asks: {listed(names)}."
    parts = {scan.root.name, *(part for folder, _ in folders for part in folder.parts)}
    if others := sorted(filter(is_date_or_size, parts)):
        yield (
            f"These folders' numbers are read as dates or sizes, not as repeats: {listed(others)}. "
            "To repeat one, give it repeats in data.folders."
        )


def content_notices(scan: Scan) -> Iterator[str]:
    """Name the usable files that may not be trained on as their owner expects."""
    looks = [(item, item.appearance) for item in scan.items if item.usable and item.appearance]
    if stills := [item.path for item, look in looks if look.animated and not item.timing]:
        yield (
            f"Only the first frame is used of {counted(len(stills), 'animation')}: "
            f"{listed(stills)}. A video model learns from the motion of those that are long enough."
        )
    if suspect := [item.path for item, look in looks if look.suspect]:
        yield (
            f"Stray bytes in {counted(len(suspect), 'picture')} may be damage: {listed(suspect)}. "
            "Leave out any with shifted or discoloured bands."
        )


def folder_notices(scan: Scan, caption_lines: CaptionLines = "join") -> Iterator[str]:
    """All but the skipped files and the missing captions."""
    yield from scan.notices
    usable = [item for item in scan.items if item.usable]
    if scan.unreadable_folders:
        yield f"Folders that cannot be opened are left out: {listed(scan.unreadable_folders)}."

    yield from unused_notices(scan)
    yield from _repeats_notices(scan)

    guessed = [f"{i.path} ({guess})" for i in usable if (guess := i.caption.guessed_encoding)]
    if guessed:
        yield (
            f"The encoding of {counted(len(guessed), 'caption')} was guessed: {listed(guessed)}. "
            "If one reads wrongly, save it as UTF-8."
        )

    yield from content_notices(scan)

    several = [item.path for item in usable if len(item.caption.lines) > 1]
    if several:
        yield (
            f"Several lines in {counted(len(several), 'caption')}: {listed(several)}; "
            f"{_LINES_USED[caption_lines]} (data.caption_lines)."
        )
