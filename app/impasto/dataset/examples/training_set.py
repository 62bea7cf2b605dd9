"""Turns a run's settings into the examples that it trains and validates on."""

import hashlib
import itertools
import json
import random
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from impasto.dataset.captions.text import folder_trigger, with_subject
from impasto.dataset.captions.variants import caption_variants, dropped_caption
from impasto.dataset.examples.buckets import (
    Framing,
    centred,
    frame_together,
    reference_bucket,
    smaller_bucket,
)
from impasto.dataset.examples.split import EarlierSplit, choose_split, ranked_groups
from impasto.dataset.examples.windows import ClipUse, clip_uses, describe_use
from impasto.dataset.folders.masks import Mask
from impasto.dataset.folders.notices import training_notices
from impasto.dataset.folders.options import check_options
from impasto.dataset.folders.reading import read_folder
from impasto.dataset.folders.scan import Item, Reference, Scan
from impasto.dataset.media.formats import media_noun
from impasto.dataset.media.parts import Part, content_digest, part_name
from impasto.dataset.media.pictures import Size
from impasto.settings.clip_lengths import USUAL_LENGTHS, ClipLengths
from impasto.settings.data import DataSettings
from impasto.settings.overrides import BadSetting
from impasto.settings.schema import Settings
from impasto_system.actions import action
from impasto_system.errors import Refused
from impasto_system.progress import SILENT, Reporter
from impasto_system.text import counted, listed

Kind = tuple[Size, int, bool, bool, tuple[Size, ...]]
_DRAWN_PICTURES = 24


@dataclass(frozen=True, slots=True)
class Example:
    """A picture or a clip at one size, with all that training may do to it."""

    file: Path
    digest: str  # Of the whole file.
    framing: Framing
    repeats: float  # An int, where it is whole.
    captions: tuple[str, ...]  # Every text that may be drawn, the plain one first. Never empty.
    mask: Mask | None = None
    mask_digest: str | None = None  # Covers the mask's file and the way in which it is read.
    frames: int = 1
    fps: float | None = None  # What a clip is retimed to.
    before: Path | None = None  # The picture that `file` is an edit of.
    before_digest: str | None = None
    references: tuple[Reference, ...] = ()  # The edit's further pictures, after `before`.
    is_prior: bool = False  # A regularisation example, for prior preservation.
    is_balanced: bool = True  # For a prior: `repeats` only sets its weight among the priors.
    loss_weight: float = 1.0
    flip: bool = False  # It is mirrored at random.
    caption_dropout: float = 0.0
    dropped_caption: str = ""  # Trained in place of the caption under caption dropout.
    folder: int = 0  # Its folder's place in data.folders.
    part: Part | None = None
    window: int = 0  # The frame of the retimed clip or cut at which it begins.
    less: Reference | None = None  # A slider's pair: `file` shows more, and this picture less.
    seed: int | None = None  # Set if there is no file: the base model draws it from its caption.

    @property
    def location(self) -> Path:
        """What identifies the item that it was made of, as `Item.location` does."""
        return self.file.with_name(part_name(self.file.name, self.part))

    @property
    def content_digest(self) -> str:
        """Identifies its item's pixels. The windows of a clip share it."""
        return content_digest(self.digest, self.part)

    @property
    def source_digests(self) -> tuple[str, ...]:
        """Those of the pictures that it is an edit of, in order."""
        further = (each.digest for each in self.references)
        return (self.before_digest or "", *further) if self.before else ()

    @property
    def less_side(self) -> "Example | None":
        """The other picture of a slider's pair, framed as this one is."""
        if self.less is None:
            return None
        return replace(self, file=self.less.file, digest=self.less.digest, less=None)

    @property
    def kind(self) -> Kind:
        """What all examples of a batch have in common."""
        bucket = self.framing.bucket
        references = tuple(reference_bucket(each.size, bucket) for each in self.references)
        return bucket, self.frames, self.before is not None, self.is_prior, references


@dataclass(frozen=True)
class TrainingSet:
    train: tuple[Example, ...]
    validation: tuple[Example, ...]  # Some of `train`, unless `held_out`. Never empty.
    triggers: tuple[str, ...]
    notices: tuple[str, ...]
    fingerprint: str  # A digest of the examples. Moving a folder does not change it.
    withheld: tuple[Example, ...]  # The held-out pictures and their copies.
    clips: tuple[ClipUse, ...] = ()

    @property
    def held_out(self) -> bool:
        return bool(self.withheld)

    @property
    def own(self) -> tuple[Example, ...]:
        """The examples to learn from: `train` without the prior preservation examples."""
        return tuple(example for example in self.train if not example.is_prior)

    @property
    def is_drawn(self) -> bool:
        """Whether the base model draws the pictures, as for a slider that is given none."""
        return self.train[0].seed is not None


def small_copy(example: Example, resolution: int | None) -> Example:
    """Return the example at data.small_resolution, or itself if that is off or saves nothing."""
    can_shrink = example.seed is None
    bucket = (
        smaller_bucket(example.framing.bucket, resolution) if resolution and can_shrink else None
    )
    return replace(example, framing=centred(example.framing.source, bucket)) if bucket else example


def build_training_set(
    settings: Settings,
    bucket_step: int,
    reporter: Reporter = SILENT,
    earlier: EarlierSplit | None = None,
    lengths: ClipLengths = USUAL_LENGTHS,
) -> TrainingSet:
    """Read the folders and split off validation. Notices are returned, not sent to `reporter`."""
    data, revision = settings.data, settings.train.revision
    is_slider = settings.train.method == "slider"
    if is_slider and not data.folders:
        return _drawn_set(settings, bucket_step)
    _check_folders(data)
    read = (read_folder(folder, data, reporter, revision=revision) for folder in data.folders)
    scans = list(map(_require_usable, read))
    items = [item for scan in scans for item in scan.usable]
    own = [item for item in items if not item.folder.regularisation]
    groups = ranked_groups(own, data, revision)
    split = choose_split(groups, own, settings.validation.pictures, earlier)
    maker = _ExampleMaker(items, data, bucket_step, clip_uses(items, data, revision, lengths))
    made = [(i, maker.examples(i, place)) for place, scan in enumerate(scans) for i in scan.usable]
    if is_slider:
        made = [(item, [_as_slider_pair(each, item) for each in sizes]) for item, sizes in made]

    plain = [sizes[0] for item, sizes in made if not item.folder.regularisation]
    by_digest = {example.digest: example for example in reversed(plain)}
    validation = tuple(replace(by_digest[digest], repeats=1) for digest in split.validation)
    withheld = tuple(each for each in plain if each.digest in split.held_out)
    kept = [(i, each) for i, sizes in made if i.digest not in split.held_out for each in sizes]
    train = tuple(example for _, example in kept)
    if settings.prior.target == "model" and len(own) == len(items):
        train += _priors_without_trigger(kept, data, settings.prior.subject.strip())

    notices = [notice for scan in scans for notice in training_notices(scan, data)]
    notices += _clip_notices(maker.clips.values())
    if withheld:
        names = listed([example.file.name for example in validation])
        if copies := len({example.file for example in withheld}) - len(validation):
            names += f"; with them {counted(copies, 'duplicate')}"
        notices.append(
            f"Held out of training, to measure progress: {names}. "
            "To train on every picture, set validation.pictures to 0."
        )
    if split.notice:
        notices.append(split.notice)
    triggers = dict.fromkeys(folder_trigger(folder, data) for folder in data.folders)
    return TrainingSet(
        train=train,
        validation=validation,
        triggers=tuple(filter(None, triggers)),
        notices=tuple(notices),
        fingerprint=_fingerprint(train, validation),
        withheld=withheld,
        clips=tuple(maker.clips.values()),
    )


def _as_slider_pair(example: Example, item: Item) -> Example:
    return replace(example, before=None, before_digest=None, less=item.before)


def _drawn_set(settings: Settings, bucket_step: int) -> TrainingSet:
    """Describe the pictures that the base model is to draw, of a slider's three prompts in turn."""
    slider, sample = settings.slider, settings.sample
    side = max(1, (settings.data.resolution or 0) // bucket_step) * bucket_step
    prompts, examples = (slider.subject, slider.less, slider.more), []
    for number in range(_DRAWN_PICTURES):
        prompt = prompts[number % len(prompts)]
        seed = random.Random(f"{settings.train.seed} drawn {number}").getrandbits(53)
        recipe = ascii((prompt, seed, side, sample.steps, sample.guidance))
        digest = hashlib.sha256(recipe.encode()).hexdigest()
        framing = centred((side, side), (side, side))
        examples.append(Example(Path(f"drawn-{number}"), digest, framing, 1, (prompt,), seed=seed))
    train, validation = tuple(examples), tuple(examples[: 2 * len(prompts)])
    return TrainingSet(train, validation, (), (), _fingerprint(train, validation), withheld=())


def _check_folders(data: DataSettings) -> None:
    if not data.folders:
        naming = action("name one", "option", "--data")
        raise Refused("No folder of pictures was given in data.folders.", "", naming)
    if all(folder.regularisation for folder in data.folders):
        raise BadSetting(
            "data.folders",
            "Every folder is marked as regularisation, which leaves nothing new to learn.",
            "Add a folder of your own pictures, or take the mark off.",
        )
    for folder in data.folders:
        check_options(folder, data)


def _require_usable(scan: Scan) -> Scan:
    if scan.usable:
        return scan
    if scan.items:
        first, noun = scan.items[0], media_noun(item.path for item in scan.items)
        raise Refused(
            f"No {noun} in {scan.root} can be used ({len(scan.items):,} found). "
            f"{first.name}: {first.problem}",
            "",
            *first.actions,
            action("see the cause for each", "scan", scan.root),
        )
    if scan.unread_clips:
        raise Refused(
            f"{scan.root} holds only clips, and this model learns from pictures.",
            "Choose a video model, or a folder of pictures.",
        )
    cause = f"There are no pictures in {scan.root}."
    if scan.unreadable_folders:
        cause += f" These folders cannot be opened: {listed(scan.unreadable_folders)}."
    advice = "Choose a folder of JPEG, PNG, WebP, HEIC or AVIF files; unpack an archive first."
    raise Refused(cause, advice)


class _ExampleMaker:
    """Makes examples. Buckets and clip lengths are chosen across all folders, to keep them few."""

    def __init__(
        self,
        items: Sequence[Item],
        data: DataSettings,
        bucket_step: int,
        clips: Mapping[Path, ClipUse],
    ) -> None:
        self._data = data
        self._resolutions = (data.resolution, *data.extra_resolutions)
        sizes = [item.size for item in items if item.size]
        own = (folder.resolution for folder in data.folders if folder.resolution)
        self._framings = {
            side: frame_together(sizes, data.model_copy(update={"resolution": side}), bucket_step)
            for side in {*self._resolutions, *own}
        }
        self.clips = clips

    def examples(self, item: Item, place: int) -> list[Example]:
        """Make an example for each resolution and window of the item, the main one first."""
        assert item.size
        assert item.digest
        folder, data = item.folder, self._data.for_folder(item.folder)
        sides = (folder.resolution,) if folder.resolution else self._resolutions
        framings = list(dict.fromkeys(self._framings[side][item.size] for side in sides))
        use = self.clips[item.location] if item.timing else None
        repeats = folder.repeats * item.repeats
        example = Example(
            file=item.file,
            digest=item.digest,
            framing=framings[0],
            repeats=int(repeats) if repeats == int(repeats) else repeats,
            captions=caption_variants(item.caption, folder, data),
            mask=item.mask.mask if item.mask else None,
            mask_digest=item.mask.digest if item.mask else None,
            frames=use.length if use else 1,
            fps=use.fps if use else None,
            before=item.before.file if item.before else None,
            before_digest=item.before.digest if item.before else None,
            references=item.references,
            is_prior=folder.regularisation,
            is_balanced=folder.balance,
            loss_weight=folder.loss_weight,
            flip=data.flip,
            caption_dropout=data.caption_dropout,
            dropped_caption=dropped_caption(folder, data),
            folder=place,
            part=item.part,
        )
        views = itertools.product(framings, use.windows if use else [0])
        next(views)
        return [example, *(replace(example, framing=at, window=first) for at, first in views)]


def _clip_notices(clips: Collection[ClipUse]) -> Iterator[str]:
    if use := Counter(clip.length for clip in clips):
        lengths = (f"{use[n]:,} at {counted(n, 'frame')}" for n in sorted(use, reverse=True))
        yield f"Lengths of the clips in training: {', '.join(lengths)}."
    if long := [clip for clip in clips if clip.is_long]:
        yield (
            f"{describe_use(long)} To choose what is learned, cut "
            f"{listed([clip.name for clip in long])}, or raise data.frames."
        )


def _priors_without_trigger(
    examples: Sequence[tuple[Item, Example]], data: DataSettings, subject: str
) -> tuple[Example, ...]:
    """Copy the examples as priors, with `subject` in place of the trigger word."""
    priors = tuple(
        replace(
            example,
            captions=tuple(with_subject(text, trigger, subject) for text in example.captions),
            dropped_caption=subject if example.dropped_caption else "",
            is_prior=True,
            is_balanced=True,
        )
        for item, example in examples
        if (trigger := folder_trigger(item.folder, data))
    )
    if not priors:
        raise BadSetting(
            "prior.target",
            "prior.target is model, but nothing tells the new from the old: "
            "there is no trigger word and no regularisation folder.",
            "Set data.trigger, or add a folder of regularisation pictures.",
        )
    return priors


def _fingerprint(*groups: Sequence[Example]) -> str:
    digest = hashlib.sha256()
    for group in groups:
        for each in group:
            framing = (each.framing.bucket, each.framing.crop)
            digest.update(
                json.dumps([each.content_digest, framing, each.repeats, each.captions]).encode()
            )
            digest.update((each.mask_digest or "").encode())
            # Hash these fields only when set, so that older runs keep their fingerprint.
            if each.fps or each.before or each.is_prior:
                rest = [each.frames, each.fps, each.before_digest, each.is_prior]
                digest.update(json.dumps(rest).encode())
            if each.references:
                digest.update(json.dumps(each.source_digests).encode())
            if each.less:
                digest.update(f"less {each.less.digest}".encode())
            if each.window:
                digest.update(f"window {each.window}".encode())
            if not each.is_balanced or each.dropped_caption:
                digest.update(json.dumps([each.is_balanced, each.dropped_caption]).encode())
        digest.update(b"\n")
    return digest.hexdigest()
