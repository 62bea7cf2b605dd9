"""Checks a dataset for what would hurt training, and gives advice for each finding."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

from impasto.dataset.captions.text import folder_trigger, has_trigger
from impasto.dataset.examples.windows import ClipUse, describe_excess
from impasto.dataset.folders.duplicates import find_duplicates
from impasto.dataset.folders.framings import Framings, resolution_of
from impasto.dataset.folders.scan import Item, MediaFile, Scan
from impasto.dataset.folders.unused import Reason
from impasto.dataset.media.formats import caption_example, counted_media, is_clip
from impasto.settings.data import DataSettings
from impasto_system.actions import Action, action
from impasto_system.text import counted, listed

Kind = Literal[
    "exact_duplicates",
    "near_duplicates",
    "outlier",
    "blurry",
    "too_small",
    "heavy_crop",
    "black_mask",
    "long_clips",
    "no_caption",
    "same_caption",
    "no_trigger",
    "dominant_repeats",
    "maybe_damaged",
    "first_frame_only",
    Reason,
]

# A problem harms what is learned, a warning may, and a note is about something that is not used.
Severity = Literal["problem", "warning", "note"]

_PROBLEMS: set[Kind] = {
    "exact_duplicates",
    "too_small",
    "black_mask",
    "no_caption",
    "maybe_damaged",
}
_NOTES: set[Kind] = {"first_frame_only", *get_args(Reason)}
_BLURRY_EDGE = 4.0  # Edge width in pixels. Sharp photos have 1 to 2.
_SMALL_SHARE = 0.8  # Of the resolution.
_HEAVY_CROP = 0.2
_LONG_FOR_ANY_MODEL = 8  # Seconds.
_DOMINANT = 5  # Multiples of the median repeats.

_BOX = "LEFT,TOP,RIGHT,BOTTOM"
_KEEP_ONE = "Keep the first and leave the others out, or it is learned more than the rest."
# For each kind: the words that follow "3 pictures" or "3 files", and the advice. {} takes a detail.
_WORDING: dict[Kind, tuple[str, str]] = {
    "exact_duplicates": ("with the same content", _KEEP_ONE),
    "near_duplicates": (
        "that look the same, though perhaps resized, recompressed or mirrored",
        _KEEP_ONE,
    ),
    "outlier": (
        "unlike the others",
        "Leave out any that show something else. Another view of your subject can stay.",
    ),
    "blurry": (
        "with blur (out of focus, shaken or enlarged)",
        "Leave out or replace those that are not soft on purpose, or the blur is learned too.",
    ),
    "too_small": (
        "too small for a resolution of {}",
        "Use larger originals or a lower resolution; fine detail cannot be learned from these.",
    ),
    "heavy_crop": (
        f"with over {_HEAVY_CROP:.0%} cut off to fit a bucket",
        "Only the middle is trained on.",
    ),
    "black_mask": (
        "with a mask that covers everything",
        "Paint what is to be learned white. For a crop, move its frame or remove it.",
    ),
    "long_clips": (
        "longer than {}",
        "Such a clip is trained in windows. All get its one caption, and may span two scenes.",
    ),
    "no_caption": ("with no caption", "Put a text file beside each: {}."),
    "same_caption": (
        "with the same caption",
        "Caption what differs, such as pose and setting, so that prompts can control it.",
    ),
    "no_trigger": (
        "whose caption lacks the trigger word",
        "Training puts it first. Check its spelling, or write [trigger] where it belongs.",
    ),
    "dominant_repeats": (
        "repeated by the number in a folder's name, to {:.0%} of an epoch",
        "If that number does not mean repeats, rename the folder or turn this off in its options.",
    ),
    "maybe_damaged": (
        "with stray bytes, which may be damage",
        "Leave out any with shifted or discoloured bands.",
    ),
    "first_frame_only": (
        "with an animation, of which only the first frame is used",
        "A video model learns from the motion of those that are long enough.",
    ),
    "unused_archive": (
        "not used, since archives are not opened",
        "Add a zip as you would a folder. Unpack any other that holds pictures to train on.",
    ),
    "unused_media": (
        "not used, with a format or an ending that is not read",
        "Give each the ending of its format, or export it as PNG, JPEG or MP4.",
    ),
    "unused_hidden": (
        "not used, being hidden or among a run's samples",
        "Unhide or move any to train on.",
    ),
    "unused_side_picture": (
        "not used, being named like a mask or a conditioning picture",
        "The mask of cat.jpg is cat-masklabel.png. Before pictures go in a folder of their own.",
    ),
    "orphan_caption": (
        "not used as a caption, with no picture or clip of that name",
        "Name each like its picture, and put it in the same folder: cat.txt for cat.jpg.",
    ),
    "unused_caption": (
        "not used as a caption, having another ending than the one that is read",
        "Save each as cat.txt for cat.jpg, or give their ending in the folder's options.",
    ),
    "unused_sidecar": (
        "not read, since the picture has a caption elsewhere",
        "To train on a caption in one, remove the other caption.",
    ),
    "unused_table": (
        "not used, with no captions that can be read for these pictures",
        "Captions are read from CSV or JSON with the columns file_name and text.",
    ),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    kind: Kind
    files: tuple[Path, ...]  # For duplicates, the one to keep comes first.
    subject: str  # Such as "3 pictures".
    flaw: str  # Follows `subject` in a sentence: "with no caption".
    quotation: str = ""  # For "same_caption", the shared caption.
    advice: str
    actions: tuple[Action, ...] = ()

    @property
    def severity(self) -> Severity:
        return "problem" if self.kind in _PROBLEMS else "note" if self.kind in _NOTES else "warning"

    @property
    def problem(self) -> str:
        quotation = f', "{self.quotation}"' if self.quotation else ""
        return f"{self.subject} {self.flaw}{quotation}."

    @property
    def remedy(self) -> str:
        """The advice and the actions, worded for a terminal or a log."""
        return " ".join([self.advice, *map(str, self.actions)])

    def paths_below(self, root: Path) -> list[str]:
        return [file.relative_to(root).as_posix() for file in self.files]

    def problem_with_names(self, names: Sequence[str]) -> str:
        return f"{self.problem.removesuffix('.')}: {listed(names)}."


def check_health(
    scans: Sequence[Scan], data: DataSettings, framings: Framings, clips: Mapping[Path, ClipUse]
) -> list[Finding]:
    """Check the pictures that are trained on. It opens no file: the scans hold all it needs.

    Each group of duplicates or of equal captions is its own finding. Other kinds give at most one.
    """
    items = [item for scan in scans for item in scan.usable]
    cropped = [i for i in items if (cut := framings.of(i)) and cut.share_cut_off > _HEAVY_CROP]
    findings = [
        *_duplicates(items),
        _finding("blurry", [item for item in items if is_blurry(item)]),
        _too_small(items, data),
        _heavy_crops(cropped),
        _finding("black_mask", [item for item in items if item.mask and item.mask.is_black]),
        _long_clips(items, clips),
        *_captions(items, data),
        _dominant_repeats([item for item in items if not item.folder.regularisation]),
    ]
    return [finding for finding in findings if finding.files] + check_files(scans)


def check_files(scans: Sequence[Scan]) -> list[Finding]:
    """Report files that are unused, possibly damaged, or animated but read as stills."""
    looks = [(item, item.appearance) for scan in scans for item in scan.usable if item.appearance]
    findings = [
        _finding("maybe_damaged", [item for item, look in looks if look.suspect]),
        _finding("first_frame_only", [i for i, look in looks if look.animated and not i.timing]),
    ]
    unused: dict[Reason, list[Path]] = defaultdict(list)
    for scan in scans:
        for path, reason in scan.unused.items():
            unused[reason].append(scan.root / path)
    for reason, files in unused.items():
        subject, (flaw, advice) = counted(len(files), "file"), _WORDING[reason]
        findings.append(
            Finding(kind=reason, files=tuple(files), subject=subject, flaw=flaw, advice=advice)
        )
    return [finding for finding in findings if finding.files]


def outlier_finding(items: Sequence[MediaFile]) -> Finding:
    return _finding("outlier", items)


def is_blurry(item: Item) -> bool:
    return bool(item.appearance and item.appearance.edge_width >= _BLURRY_EDGE)


def is_too_small(item: Item, resolution: int) -> bool:
    return _pixels(item) < (_SMALL_SHARE * resolution) ** 2


def _pixels(item: Item) -> int:
    return math.prod(item.size or (0, 0))


def _finding(kind: Kind, items: Sequence[MediaFile], detail: object = None) -> Finding:
    flaw, advice = (words.format(detail) for words in _WORDING[kind])
    files, subject = tuple(i.location for i in items), counted_media([i.timing for i in items])
    return Finding(kind=kind, files=files, subject=subject, flaw=flaw, advice=advice)


def _too_small(items: list[Item], data: DataSettings) -> Finding:
    small = [item for item in items if is_too_small(item, resolution_of(item.folder, data))]
    resolutions = sorted({resolution_of(item.folder, data) for item in small})
    return _finding("too_small", small, " or ".join(map(str, resolutions)))


def _heavy_crops(items: list[Item]) -> Finding:
    pictures = [item.file for item in items if not is_clip(item.path)]
    actions = [action("choose what is kept", "crop", file, "--box", _BOX) for file in pictures[:1]]
    return replace(_finding("heavy_crop", items), actions=tuple(actions))


def _long_clips(items: list[Item], uses: Mapping[Path, ClipUse]) -> Finding:
    """Flag clips of several windows. `uses` is empty until a video model is chosen."""
    if uses:
        long = [item for item in items if item.timing and uses[item.location].is_long]
        excess = describe_excess([uses[item.location] for item in long]) if long else ""
    else:
        long = [i for i in items if i.timing and i.timing.seconds > _LONG_FOR_ANY_MODEL]
        excess = "the few seconds that a video model trains on at a time"
    whole = [item.file for item in long if is_clip(item.path) and not item.part]
    actions = [action("split by scene", "cut", file, "--scenes") for file in whole[:1]]
    return replace(_finding("long_clips", long, excess), actions=tuple(actions))


def _duplicates(items: list[Item]) -> Iterator[Finding]:
    def worth(item: Item) -> tuple[int, bool, int]:
        # A copy's name is most often the original's, with something added.
        return _pixels(item), bool(item.caption.lines), -len(item.file.name)

    stills = [item for item in items if not item.timing]
    signatures = [item.appearance.thumbnail_signature for item in stills if item.appearance]
    groups = [[stills[position] for position in group] for group in find_duplicates(signatures)]
    # Clips that begin alike may go on differently, so only their bytes are compared.
    clips = defaultdict(list)
    for clip in (item for item in items if item.timing):
        clips[clip.content_digest].append(clip)
    for group in groups + [copies for copies in clips.values() if len(copies) > 1]:
        are_exact = len({item.content_digest for item in group}) == 1
        kind: Kind = "exact_duplicates" if are_exact else "near_duplicates"
        yield _finding(kind, sorted(group, key=worth, reverse=True))


def _captions(items: list[Item], data: DataSettings) -> Iterator[Finding]:
    bare = [item for item in items if not item.caption.lines]
    roots = dict.fromkeys(item.folder.path for item in bare)
    actions = tuple(action("have them written", "caption", root) for root in roots)
    example = caption_example(item.path for item in bare)
    yield replace(_finding("no_caption", bare, example), actions=actions)

    # A folder's name is the same caption for all its pictures by design.
    written = [item for item in items if item.caption.lines and item.caption_source != "folder"]
    by_text = defaultdict(list)
    for item in written:
        # One instruction for all edits, or one class for all regularisation pictures, is usual.
        if not item.folder.before and not item.folder.regularisation:
            by_text[" ".join(item.caption.text.casefold().split())].append(item)
    for group in (group for group in by_text.values() if len(group) > 1):
        text = group[0].caption.text
        quotation = f"{text[:60]}..." if len(text) > 60 else text
        yield replace(_finding("same_caption", group), quotation=quotation)

    triggers = ((item, folder_trigger(item.folder, data)) for item in written)
    lacking = [item for item, word in triggers if word and not has_trigger(item.caption.text, word)]
    yield _finding("no_trigger", lacking)


def _dominant_repeats(items: list[Item]) -> Finding:
    """Flag pictures whose 10_name folder repeats them so often that they are most of an epoch."""
    usual = statistics.median_low([item.repeats for item in items] or [1])
    often = [item for item in items if item.repeats >= _DOMINANT * usual]
    share = sum(item.repeats for item in often) / max(1, sum(item.repeats for item in items))
    return _finding("dominant_repeats", often if share > 0.5 else [], share)
