"""What would make a data set train worse than it could, each with what to do about it."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from impasto.dataset.captions.text import folder_trigger, has_trigger, trigger_for
from impasto.dataset.examples.buckets import Framing, frame_together
from impasto.dataset.folders.duplicates import find_duplicates
from impasto.dataset.folders.notices import caption_example, counted, counted_media, unused_files
from impasto.dataset.folders.scan import Item, Scan
from impasto.dataset.folders.unused import EXPLANATIONS, Reason
from impasto.dataset.media.appearance import Appearance
from impasto.settings.data import DataSettings

Kind = Literal[
    "exact_duplicates",
    "near_duplicates",
    "blurry",
    "too_small",
    "heavy_crop",
    "no_caption",
    "same_caption",
    "no_trigger",
    "dominant_repeats",
    "maybe_damaged",
    "first_frame_only",
    Reason,
]

_BLURRY_EDGE = 4.0  # Pixels. Sharp photos have 1 to 2.
_SMALL_SHARE = 0.8  # Of the resolution.
_HEAVY_CROP = 0.2
_DOMINANT = 5  # Times the repeats of most pictures.


@dataclass(frozen=True, slots=True)
class Finding:
    kind: Kind
    files: tuple[Path, ...]  # Of duplicates, the one to keep comes first.
    problem: str
    remedy: str


class _Picture(NamedTuple):
    file: Path
    item: Item
    appearance: Appearance
    framing: Framing
    trigger: str
    may_share_caption: bool
    is_prior: bool

    @property
    def pixels(self) -> int:
        return math.prod(self.framing.source)


def check_health(scans: Sequence[Scan], data: DataSettings, bucket_step: int = 64) -> list[Finding]:
    """Of the pictures that are trained on. It opens no file: the scans hold all that it needs.

    Each group of duplicates or of equal captions is a finding; any other kind is at most one.
    """
    resolution = data.resolution
    if resolution is None:
        raise ValueError("data.resolution must be chosen before the health check.")
    usable = [(scan.root, item) for scan in scans for item in scan.items if item.usable]
    sizes = (item.size for _, item in usable if item.size)
    framings = frame_together(sizes, resolution, bucket_step, data.upscale, video=bool(data.frames))
    triggers = {
        each.path.expanduser().absolute(): folder_trigger(each, data) for each in data.folders
    }
    # One instruction for all edits, or one class for all regularisation pictures, is usual.
    alike = {f.path.expanduser().absolute() for f in data.folders if f.before or f.regularisation}
    priors = {f.path.expanduser().absolute() for f in data.folders if f.regularisation}
    pictures = [
        _Picture(
            root / item.path,
            item,
            item.appearance,
            framings[item.size],
            triggers.get(root, trigger_for(None, data)),
            root in alike,
            root in priors,
        )
        for root, item in usable
        if item.size and item.appearance
    ]
    findings = [*_duplicates(pictures), *_quality(pictures, resolution), *_captions(pictures)]
    findings += [*_dominant_repeats(pictures), *_unused(scans)]
    return [finding for finding in findings if finding.files]


def flawed_digests(scans: Sequence[Scan], data: DataSettings) -> set[str]:
    """Return the digests of the usable items that the health check calls blurry or too small."""
    assert data.resolution
    items = (item for scan in scans for item in scan.items if item.usable)
    flawed = (item for item in items if _is_blurry(item) or _is_small(item, data.resolution))
    return {item.digest for item in flawed if item.digest}


def _is_blurry(item: Item) -> bool:
    return bool(item.appearance and item.appearance.edge_width >= _BLURRY_EDGE)


def _is_small(item: Item, resolution: int) -> bool:
    return bool(item.size and math.prod(item.size) < (_SMALL_SHARE * resolution) ** 2)


def _finding(kind: Kind, pictures: list[_Picture], problem: str, remedy: str) -> Finding:
    files = tuple(picture.file for picture in pictures)
    what = counted_media([picture.item.timing for picture in pictures])
    return Finding(kind, files, f"{what} {problem}.", remedy)


def _unused(scans: Sequence[Scan]) -> Iterator[Finding]:
    files: dict[Reason, list[Path]] = defaultdict(list)
    for scan in scans:
        for reason, paths in unused_files(scan).items():
            files[reason] += [scan.root / path for path in paths]
    for reason, found in files.items():
        problem, remedy = EXPLANATIONS[reason]
        yield Finding(reason, tuple(found), f"{counted(len(found), 'file')} {problem}.", remedy)


def _dominant_repeats(pictures: list[_Picture]) -> Iterator[Finding]:
    """Find a few pictures that their folder's name makes most of an epoch."""
    own = [picture for picture in pictures if not picture.is_prior]
    usual = statistics.median_low([picture.item.repeats for picture in own] or [1])
    often = [picture for picture in own if picture.item.repeats >= _DOMINANT * usual]
    share = sum(p.item.repeats for p in often) / max(1, sum(p.item.repeats for p in own))
    if share > 0.5:
        yield _finding(
            "dominant_repeats",
            often,
            f"repeated by the number in a folder's name, to {share:.0%} of an epoch",
            "If that number does not mean repeats, rename the folder or turn off its name_repeats.",
        )


def _duplicates(pictures: list[_Picture]) -> Iterator[Finding]:
    remedy = "Keep the first and leave the others out, or it is learned more than the rest."
    stills = [picture for picture in pictures if not picture.item.timing]
    found = find_duplicates([picture.appearance.likeness for picture in stills])
    groups = [[stills[position] for position in positions] for positions in found]
    # Clips that begin alike may go on differently, so only their bytes are compared.
    clips = defaultdict(list)
    for clip in (picture for picture in pictures if picture.item.timing):
        clips[clip.item.digest].append(clip)
    for group in groups + [copies for copies in clips.values() if len(copies) > 1]:
        group.sort(key=_worth, reverse=True)
        if len({picture.item.digest for picture in group}) == 1:
            yield _finding("exact_duplicates", group, "with the same content", remedy)
        else:
            problem = "that look the same, though perhaps resized, recompressed or mirrored"
            yield _finding("near_duplicates", group, problem, remedy)


def _worth(picture: _Picture) -> tuple[int, bool, int]:
    # A copy's name is most often the original's, with something added.
    return picture.pixels, bool(picture.item.caption.lines), -len(picture.file.name)


def _quality(pictures: list[_Picture], resolution: int) -> Iterator[Finding]:
    yield _finding(
        "blurry",
        [each for each in pictures if _is_blurry(each.item)],
        "with no sharp edge (out of focus, shaken or enlarged)",
        "Leave out or replace those that are not soft on purpose, or the blur is learned too.",
    )
    yield _finding(
        "too_small",
        [each for each in pictures if _is_small(each.item, resolution)],
        f"too small for a resolution of {resolution}",
        "Use larger originals or lower data.resolution; fine detail cannot be learned from these.",
    )
    yield _finding(
        "heavy_crop",
        [each for each in pictures if _share_cut_off(each.framing) > _HEAVY_CROP],
        f"with over {_HEAVY_CROP:.0%} cut off to fit a bucket",
        "Only the middle is trained on. Crop them yourself, or cut them into several parts.",
    )
    yield _finding(
        "maybe_damaged",
        [each for each in pictures if each.appearance.suspect],
        "with stray bytes, which may be damage",
        "Leave out any with shifted or discoloured bands.",
    )
    yield _finding(
        "first_frame_only",
        [each for each in pictures if each.appearance.animated and not each.item.timing],
        "animated, of which only the first frame is used",
        "A video model learns from the motion of those that are long enough.",
    )


def _share_cut_off(framing: Framing) -> float:
    return 1 - math.prod(framing.bucket) / math.prod(framing.scaled)


def _captions(pictures: list[_Picture]) -> Iterator[Finding]:
    bare = [each for each in pictures if not each.item.caption.lines]
    yield _finding(
        "no_caption",
        bare,
        "with no caption",
        "Let `impasto caption` write them, or put a text file beside each: "
        f"{caption_example(each.item.path for each in bare)}.",
    )
    # A folder's name is the same caption for all its pictures by design.
    written = [p for p in pictures if p.item.caption.lines and p.item.caption_source != "folder"]
    by_text = defaultdict(list)
    for picture in (each for each in written if not each.may_share_caption):
        by_text[" ".join(picture.item.caption.text.casefold().split())].append(picture)
    for group in (group for group in by_text.values() if len(group) > 1):
        text = group[0].item.caption.text
        yield _finding(
            "same_caption",
            group,
            f'with the same caption, "{text[:60]}{"..." if len(text) > 60 else ""}"',
            "Say what differs between them, such as pose and setting, so that a prompt can ask.",
        )
    yield _finding(
        "no_trigger",
        [p for p in written if p.trigger and not has_trigger(p.item.caption.text, p.trigger)],
        "whose caption lacks the trigger word",
        "Training puts it first. Look for a misspelt one, or write [trigger] where it belongs.",
    )
