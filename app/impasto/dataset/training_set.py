"""Turns a run's settings into the examples that it trains and validates on."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from impasto.dataset.buckets import Framing, frame_together
from impasto.dataset.captions import TRIGGER_PLACEHOLDER, caption_variants, trigger_for
from impasto.dataset.mask_sources import MaskedScan, find_masks
from impasto.dataset.masks import Mask
from impasto.dataset.notices import (
    counted,
    folder_notices,
    listed,
    missing_caption_notices,
    skipped_notices,
)
from impasto.dataset.pictures import Size
from impasto.dataset.scan import Scan, scan_folder
from impasto.dataset.split import choose_split
from impasto.settings.model import DataSettings, Settings
from impasto_common.errors import Refused
from impasto_common.progress import SILENT, Reporter


@dataclass(frozen=True, slots=True)
class Example:
    file: Path
    digest: str
    framing: Framing
    repeats: int
    captions: tuple[str, ...]  # Every text that may be drawn, the plain one first. Never empty.
    mask: Mask | None = None
    mask_digest: str | None = None  # Of the mask's file, and of the channel that is read.
    frames: int = 1
    fps: float | None = None  # What a clip is retimed to.
    before: Path | None = None  # The picture that `file` is an edit of.
    before_digest: str | None = None
    is_prior: bool = False  # Shows what the model should go on knowing.

    @property
    def kind(self) -> tuple[Size, int, bool, bool]:
        """Only examples of one kind share a batch."""
        return self.framing.bucket, self.frames, self.before is not None, self.is_prior


@dataclass(frozen=True)
class TrainingSet:
    train: tuple[Example, ...]
    validation: tuple[Example, ...]  # Some of `train`, unless `held_out`. Never empty.
    held_out: bool
    triggers: tuple[str, ...]
    notices: tuple[str, ...]
    fingerprint: str  # Of all that shapes training. Moving a folder does not change it.


def build_training_set(
    settings: Settings, bucket_step: int, reporter: Reporter = SILENT
) -> TrainingSet:
    """`reporter` hears of progress only; the notices are the caller's to show."""
    data = settings.data
    if not data.folders:
        raise Refused("No folder of pictures was given.", "Name one with --data or data.folders.")
    scans = [
        find_masks(scan_folder(folder.path, reporter), data.masks, folder.masks, reporter)
        for folder in data.folders
    ]
    for masked in scans:
        require_usable(masked.scan)
    examples = list(_examples(scans, data, bucket_step))
    likenesses = {
        item.digest: item.appearance.likeness
        for masked in scans
        for item in masked.scan.items
        if item.usable and item.digest and item.appearance
    }
    split = choose_split(likenesses, settings.validation.pictures)
    by_digest = {example.digest: example for example in reversed(examples)}
    validation = tuple(replace(by_digest[digest], repeats=1) for digest in split.validation)
    train = tuple(example for example in examples if example.digest not in split.held_out)
    held_out = bool(split.held_out)

    notices = []
    for folder, masked in zip(data.folders, scans, strict=True):
        scan = masked.scan
        notices += [*skipped_notices(scan), *folder_notices(scan, data.caption_lines)]
        notices += [*missing_caption_notices(scan), *masked.notices]
        if not trigger_for(folder.trigger, data) and _has_placeholder(scan):
            notices.append(
                f"Captions in {scan.root} hold {TRIGGER_PLACEHOLDER}, which is left out "
                "because data.trigger is not set."
            )
    if held_out:
        names = listed([example.file.name for example in validation])
        if copies := len(examples) - len(train) - len(validation):
            names += f"; with them {counted(copies, 'duplicate')}"
        notices.append(
            f"Held out of training, to measure progress: {names}. "
            "To train on every picture, set validation.pictures to 0."
        )
    triggers = dict.fromkeys(
        filter(None, (trigger_for(folder.trigger, data) for folder in data.folders))
    )
    return TrainingSet(
        train, validation, held_out, tuple(triggers), tuple(notices), _digest(train, validation)
    )


def require_usable(scan: Scan) -> None:
    """Refuse a folder that has nothing to train on."""
    if any(item.usable for item in scan.items):
        return
    if not scan.items:
        closed = listed(scan.unreadable_folders)
        raise Refused(
            f"There are no pictures in {scan.root}."
            + (f" These folders cannot be opened: {closed}." if closed else ""),
            "Choose a folder of JPEG, PNG, WebP, HEIC or AVIF files; unpack an archive first.",
        )
    first = scan.items[0]
    raise Refused(
        f"No picture in {scan.root} can be used ({len(scan.items):,} found). "
        f"{first.path}: {first.problem}",
        "`impasto scan` gives the cause for each.",
    )


def _has_placeholder(scan: Scan) -> bool:
    return any(TRIGGER_PLACEHOLDER in item.caption.text for item in scan.items)


def _examples(scans: list[MaskedScan], data: DataSettings, bucket_step: int) -> Iterator[Example]:
    if data.resolution is None:
        raise ValueError("data.resolution must be chosen before the training set is built.")
    sizes = (item.size for each in scans for item in each.scan.items if item.usable and item.size)
    framings = frame_together(sizes, data.resolution, bucket_step, data.upscale)
    for folder, masked in zip(data.folders, scans, strict=True):
        for item in masked.scan.items:
            if item.usable and item.size and item.digest:
                checked = masked.masks.get(item.path)
                yield Example(
                    file=masked.scan.root / item.path,
                    digest=item.digest,
                    framing=framings[item.size],
                    repeats=folder.repeats * item.repeats,
                    captions=caption_variants(
                        item.caption, trigger_for(folder.trigger, data), data
                    ),
                    mask=checked.mask if checked else None,
                    mask_digest=checked.digest if checked else None,
                )


def _digest(*groups: Sequence[Example]) -> str:
    digest = hashlib.sha256()
    for group in groups:
        for each in group:
            framing = (each.framing.bucket, each.framing.crop)
            digest.update(json.dumps([each.digest, framing, each.repeats, each.captions]).encode())
            digest.update((each.mask_digest or "").encode())
        digest.update(b"\n")
    return digest.hexdigest()
