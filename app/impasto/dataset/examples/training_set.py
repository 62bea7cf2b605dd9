"""Turns a run's settings into the examples that it trains and validates on."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from impasto.dataset.captions.text import with_subject
from impasto.dataset.captions.variants import caption_variants, dropped_caption
from impasto.dataset.examples.buckets import Framing, frame_together
from impasto.dataset.examples.split import EarlierSplit, choose_split, ranked_groups
from impasto.dataset.folders.masks import Mask
from impasto.dataset.folders.notices import counted, listed
from impasto.dataset.folders.reading import ScannedFolder, read_folder
from impasto.dataset.folders.reading import require_usable as require_usable
from impasto.dataset.folders.scan import Item
from impasto.dataset.media.pictures import Size
from impasto.dataset.media.timing import choose_lengths
from impasto.settings.data import DataSettings
from impasto.settings.overrides import BadSetting
from impasto.settings.schema import Settings
from impasto_system.errors import Refused
from impasto_system.progress import SILENT, Reporter

Kind = tuple[Size, int, bool, bool]


@dataclass(frozen=True, slots=True)
class Example:
    file: Path
    digest: str
    framing: Framing
    repeats: float  # An int, where it is whole.
    captions: tuple[str, ...]  # Every text that may be drawn, the plain one first. Never empty.
    mask: Mask | None = None
    mask_digest: str | None = None  # Of the mask's file, and of the channel that is read.
    frames: int = 1
    fps: float | None = None  # What a clip is retimed to.
    before: Path | None = None  # The picture that `file` is an edit of.
    before_digest: str | None = None
    is_prior: bool = False  # Shows what the model should go on knowing.
    is_balanced: bool = True  # If it is prior, its repeats only set the mix among those.
    flip: bool = False  # It is mirrored at random.
    caption_dropout: float = 0.0
    dropped_caption: str = ""  # What caption dropout leaves.

    @property
    def kind(self) -> Kind:
        """Only examples of one kind share a batch."""
        return self.framing.bucket, self.frames, self.before is not None, self.is_prior


@dataclass(frozen=True)
class TrainingSet:
    train: tuple[Example, ...]
    validation: tuple[Example, ...]  # Some of `train`, unless `held_out`. Never empty.
    triggers: tuple[str, ...]
    notices: tuple[str, ...]
    fingerprint: str  # Of all that shapes training. Moving a folder does not change it.
    withheld: tuple[Example, ...]  # The held-out pictures and their copies.

    @property
    def held_out(self) -> bool:
        return bool(self.withheld)

    @property
    def own(self) -> tuple[Example, ...]:
        """What is to be learned: `train` without the prior examples, which `Order` adds to it."""
        return tuple(example for example in self.train if not example.is_prior)


def build_training_set(
    settings: Settings,
    bucket_step: int,
    reporter: Reporter = SILENT,
    earlier: EarlierSplit | None = None,
) -> TrainingSet:
    """`reporter` hears of progress only; the notices are the caller's to show."""
    data = settings.data
    if not data.folders:
        raise Refused("No folder of pictures was given.", "Name one with --data or data.folders.")
    _check_regularisation(data)
    sources = [read_folder(folder, data, reporter) for folder in data.folders]
    own = [source for source in sources if not source.folder.regularisation]
    groups = ranked_groups([source.scan for source in own], data, settings.train.revision)
    items = [item for source in own for item in source.usable]
    split = choose_split(groups, items, settings.validation.pictures, earlier)
    maker = _Maker(sources, data, bucket_step)
    pictures = [
        (source, maker.examples(source, item)) for source in sources for item in source.usable
    ]
    plain = [sizes[0] for _, sizes in pictures if not sizes[0].is_prior]
    by_digest = {example.digest: example for example in reversed(plain)}
    validation = tuple(replace(by_digest[digest], repeats=1) for digest in split.validation)
    kept = [
        (s, each) for s, sizes in pictures for each in sizes if each.digest not in split.held_out
    ]
    train = tuple(example for _, example in kept)
    if settings.prior.target == "model" and len(own) == len(sources):
        train += _priors_without_trigger(kept, settings.prior.subject.strip())

    notices = [notice for source in sources for notice in source.notices]
    notices += _clip_notices(sources, maker)
    withheld = tuple(each for each in plain if each.digest in split.held_out)
    if withheld:
        names = listed([example.file.name for example in validation])
        if copies := len(withheld) - len(validation):
            names += f"; with them {counted(copies, 'duplicate')}"
        notices.append(
            f"Held out of training, to measure progress: {names}. "
            "To train on every picture, set validation.pictures to 0."
        )
    if split.notice:
        notices.append(split.notice)
    triggers = tuple(dict.fromkeys(source.trigger for source in own if source.trigger))
    fingerprint = _digest(train, validation)
    return TrainingSet(train, validation, triggers, tuple(notices), fingerprint, withheld)


def _check_regularisation(data: DataSettings) -> None:
    if all(folder.regularisation for folder in data.folders):
        raise BadSetting(
            "data.folders",
            "Every folder is marked as regularisation, which leaves nothing new to learn.",
            "Add a folder of your own pictures, or take the mark off.",
        )
    for folder in data.folders:
        if folder.regularisation and folder.trigger:
            raise BadSetting(
                "data.folders",
                f"{folder.path} holds regularisation pictures, which get no trigger word.",
                "Remove that folder's trigger.",
            )


class _Maker:
    """Chooses sizes and lengths for all folders together, so that there are few of each."""

    def __init__(
        self, sources: Sequence[ScannedFolder], data: DataSettings, bucket_step: int
    ) -> None:
        if data.resolution is None:
            raise ValueError("data.resolution must be chosen before the training set is built.")
        self._data = data
        items = [item for source in sources for item in source.usable]
        sizes = [item.size for item in items if item.size]
        self._resolutions = (data.resolution, *data.extra_resolutions)
        own = (source.folder.resolution for source in sources if source.folder.resolution)
        self._framings = {
            side: frame_together(sizes, side, bucket_step, data.upscale, video=bool(data.frames))
            for side in {*self._resolutions, *own}
        }
        counts = (self.frames_in(item) for item in items if item.timing)
        self.lengths = choose_lengths(counts, data.frames or 1)

    def frames_in(self, item: Item) -> int:
        """After retiming."""
        return item.timing.frames_at(self._data.fps or item.timing.fps) if item.timing else 1

    def examples(self, source: ScannedFolder, item: Item) -> list[Example]:
        """One for each size that the item is trained at, that of data.resolution first."""
        assert item.size
        assert item.digest
        checked, before = source.masks.get(item.path), source.befores.get(item.path)
        folder, data = source.folder, self._data.for_folder(source.folder)
        sides = [folder.resolution] if folder.resolution else self._resolutions
        first, *others = dict.fromkeys(self._framings[side][item.size] for side in sides)
        repeats = folder.repeats * item.repeats
        example = Example(
            file=source.scan.root / item.path,
            digest=item.digest,
            framing=first,
            repeats=int(repeats) if repeats == int(repeats) else repeats,
            captions=caption_variants(item.caption, folder, data),
            mask=checked.mask if checked else None,
            mask_digest=checked.digest if checked else None,
            frames=self.lengths[self.frames_in(item)] if item.timing else 1,
            fps=(self._data.fps or item.timing.fps) if item.timing else None,
            before=before.file if before else None,
            before_digest=before.digest if before else None,
            is_prior=folder.regularisation,
            is_balanced=folder.balance,
            flip=data.flip,
            caption_dropout=data.caption_dropout,
            dropped_caption=dropped_caption(folder, data),
        )
        return [example, *(replace(example, framing=framing) for framing in others)]


def _priors_without_trigger(
    examples: Sequence[tuple[ScannedFolder, Example]], subject: str
) -> tuple[Example, ...]:
    priors = tuple(
        replace(
            example,
            captions=tuple(
                with_subject(text, source.trigger, subject) for text in example.captions
            ),
            dropped_caption=subject if example.dropped_caption else "",
            is_prior=True,
            is_balanced=True,
        )
        for source, example in examples
        if source.trigger
    )
    if not priors:
        raise BadSetting(
            "prior.target",
            "prior.target is model, but nothing tells the new from the old: "
            "there is no trigger word and no regularisation folder.",
            "Set data.trigger, or add a folder of regularisation pictures.",
        )
    return priors


def _clip_notices(sources: Sequence[ScannedFolder], maker: _Maker) -> Iterator[str]:
    clips = [(i.path, maker.frames_in(i)) for source in sources for i in source.usable if i.timing]
    if use := Counter(maker.lengths[count] for _, count in clips):
        lengths = (f"{use[n]:,} at {counted(n, 'frame')}" for n in sorted(use, reverse=True))
        yield f"Lengths of the clips in training: {', '.join(lengths)}."
    if long := [path for path, count in clips if count > 1.5 * maker.lengths[count] + 2]:
        yield (
            f"Only the start is used of {counted(len(long), 'clip')}: {listed(long)}. "
            "Cut long clips into the parts to learn from, or raise data.frames."
        )


def _digest(*groups: Sequence[Example]) -> str:
    digest = hashlib.sha256()
    for group in groups:
        for each in group:
            framing = (each.framing.bucket, each.framing.crop)
            digest.update(json.dumps([each.digest, framing, each.repeats, each.captions]).encode())
            digest.update((each.mask_digest or "").encode())
            # A plain picture adds nothing here, so that stored runs keep their fingerprint.
            if each.fps or each.before or each.is_prior:
                rest = [each.frames, each.fps, each.before_digest, each.is_prior]
                digest.update(json.dumps(rest).encode())
            if not each.is_balanced or each.dropped_caption:
                digest.update(json.dumps([each.is_balanced, each.dropped_caption]).encode())
        digest.update(b"\n")
    return digest.hexdigest()
