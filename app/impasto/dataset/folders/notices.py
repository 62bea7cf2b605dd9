"""Words the notices about a scanned folder, in a few sentences however large the folder is."""

from collections import Counter
from collections.abc import Iterator
from pathlib import PurePosixPath

from impasto.dataset.captions.text import TRIGGER_PLACEHOLDER, folder_trigger
from impasto.dataset.folders.health import check_files
from impasto.dataset.folders.options import has_unread_caption
from impasto.dataset.folders.repeats import is_date_or_size
from impasto.dataset.folders.scan import Scan
from impasto.dataset.media.formats import caption_example, counted_media, media_noun
from impasto.settings.data import DataSettings
from impasto_system.text import counted, listed

_MAX_SKIPPED = 20
_LINES_USED = {
    "join": "the lines are joined",
    "first": "only the first is used",
    "random": "one is drawn at random",
}


def training_notices(scan: Scan, data: DataSettings) -> Iterator[str]:
    """Yield every notice, since a run shows neither the item list nor the health check."""
    skipped = scan.skipped
    for item in skipped[:_MAX_SKIPPED]:
        yield f"Skipped {item.location}: {item.problem}"
    if len(skipped) > _MAX_SKIPPED:
        yield f"Skipped {counted(len(skipped) - _MAX_SKIPPED, 'more file')} in {scan.root}."
    if left_out := [item.name for item in scan.items if item.left_out]:
        yield f"Left out by choice: {listed(left_out)}."
    yield from file_notices(scan)
    yield from folder_notices(scan, data)

    bare = [item for item in scan.usable if not item.caption.lines]
    paths, names = [item.path for item in bare], [item.name for item in bare]
    if bare and len(bare) == len(scan.usable):
        yield (
            f"No {media_noun(paths)} in {scan.root} has a caption. "
            f"To give one, put a text file beside it: {caption_example(paths)}."
        )
    elif bare:
        yield f"No caption for {counted_media([item.timing for item in bare])}: {listed(names)}."
    lacks_trigger = not folder_trigger(scan.folder, data) and not scan.folder.regularisation
    if lacks_trigger and any(TRIGGER_PLACEHOLDER in item.caption.text for item in scan.items):
        yield (
            f"Captions in {scan.root} hold {TRIGGER_PLACEHOLDER}, which is left out "
            "because data.trigger is not set."
        )


def file_notices(scan: Scan) -> Iterator[str]:
    """Word the findings of `check_files` as notices."""
    for finding in check_files([scan]):
        yield f"{finding.problem_with_names(finding.paths_below(scan.root))} {finding.advice}"


def folder_notices(scan: Scan, data: DataSettings) -> Iterator[str]:
    """Yield the notices that neither the item list nor the health check covers."""
    yield from scan.notices
    if scan.unreadable_folders:
        yield f"Folders that cannot be opened are left out: {listed(scan.unreadable_folders)}."
    if scan.unread_clips:
        yield (
            f"This model learns from pictures alone, so it leaves out "
            f"{counted(len(scan.unread_clips), 'clip')}: {listed(scan.unread_clips)}."
        )
    yield from _repeats_notices(scan)
    yield from _caption_notices(scan, data.for_folder(scan.folder))
    yield from _mask_notices(scan)


def _repeats_notices(scan: Scan) -> Iterator[str]:
    shown: Counter[tuple[PurePosixPath, int]] = Counter()
    for item in scan.usable:
        shown[PurePosixPath(item.path).parent, item.repeats] += item.repeats
    names = []
    for (folder, times), count in shown.most_common():
        share = f", {count / shown.total():.0%} of what is shown" if len(shown) > 1 else ""
        if times > 1:
            names.append(f"{(scan.root / folder).name} ({times} times{share})")
    if names:
        yield f"Pictures are repeated as their folder's name asks: {listed(names)}."
    parts = {scan.root.name, *(part for folder, _ in shown for part in folder.parts)}
    if others := sorted(filter(is_date_or_size, parts)):
        yield (
            f"These folders' numbers are read as dates or sizes, not as repeats: {listed(others)}. "
            "To repeat one, give it repeats in data.folders."
        )


def _caption_notices(scan: Scan, data: DataSettings) -> Iterator[str]:
    folder, usable = scan.folder, scan.usable
    if unread := [item.name for item in scan.items if has_unread_caption(item)]:
        why = "a caption_list" if folder.caption_list else f"caption_source {folder.caption_source}"
        yield (
            f"The caption files of {counted(len(unread), 'picture')} are not read, since the "
            f"folder has {why}: {listed(unread)}."
        )
    if guessed := [f"{i.name} ({guess})" for i in usable if (guess := i.caption.guessed_encoding)]:
        yield (
            f"The encoding of {counted(len(guessed), 'caption')} was guessed: {listed(guessed)}. "
            "If one reads wrongly, save it as UTF-8."
        )
    if several := [item.name for item in usable if item.caption.has_several_lines]:
        yield (
            f"Several lines in {counted(len(several), 'caption')}: {listed(several)}; "
            f"{_LINES_USED[data.caption_lines]} (data.caption_lines)."
        )


def _mask_notices(scan: Scan) -> Iterator[str]:
    usable = scan.usable
    if masks := {item.name: item.mask for item in usable if item.mask}:
        rest = "; the others count whole" if len(masks) < len(usable) else ""
        yield f"Masks are used for {len(masks):,} of {counted(len(usable), 'picture')}{rest}."
    if black := [path for path, mask in masks.items() if mask.is_black]:
        yield f"Masks that are black all over: {listed(black)}. Paint what is to be learned white."
    if stretched := [path for path, mask in masks.items() if mask.is_stretched]:
        yield (
            f"Masks of another shape than their picture are stretched over it: "
            f"{listed(stretched)}. If the picture was cropped since, make its mask again."
        )
