"""Records a run's pictures and base weights, and detects changes to them on resume."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from impasto.dataset.examples.split import EarlierSplit
from impasto.dataset.examples.training_set import Example, TrainingSet
from impasto.dataset.media.parts import Part, content_digest, part_name
from impasto.models.folder import ModelFolder
from impasto.models.lookup import describe_model
from impasto.planning.frozen_loras import LORAS, TRAINING_ADAPTER, frozen_digests
from impasto.runs.checkpoints import CheckpointMetadata, last_checkpoint
from impasto.runs.folder import RunFolder
from impasto.settings.overrides import BadSetting
from impasto.settings.schema import ModelSettings, Settings
from impasto_system.actions import action
from impasto_system.errors import ImpastoError, Refused
from impasto_system.store import DamagedStore, Store
from impasto_system.text import counted, listed, valid_unicode

# Losing more than this share of the pictures is more often an accident than a choice.
_MANY = 0.2


class Picture(BaseModel):
    """An entry of a run's `pictures.json`."""

    model_config = ConfigDict(frozen=True)

    # The index in data.folders, and the path below that folder. Both survive moving the dataset.
    folder: int
    path: str
    digest: str  # Of the whole file.
    part: Part | None = None
    caption: str
    mask_digest: str | None = None
    source_digests: tuple[str, ...] = ()  # Of those that it is an edit of, or paired with.
    held_out: bool = False
    regularisation: bool = False

    @property
    def name(self) -> str:
        return part_name(self.path, self.part)

    @property
    def content_digest(self) -> str:
        return content_digest(self.digest, self.part)

    @property
    def content(self) -> tuple[object, ...]:
        """The fields that affect training, without the file's location."""
        pixels = self.content_digest, self.mask_digest, self.source_digests
        return *pixels, self.caption, self.regularisation

    @property
    def role(self) -> str:
        """What sets it apart from the pictures that are learned, if anything."""
        return "held out" if self.held_out else "regularisation" if self.regularisation else ""

    @property
    def described(self) -> str:
        name = f"{self.name} ({self.role})" if self.role else self.name
        return f"{name}: {self.caption}" if self.caption else name


class PicturesMissing(BadSetting):
    """So many pictures are gone that going on needs the user's consent."""

    def __init__(self, run: RunFolder, cause: str) -> None:
        super().__init__(
            "data.folders",
            cause,
            "Put them back if you can.",
            action("name the place that they have moved to", "relink", run.path, "OLD", "NEW"),
            action("go on without them", "resume", run.path, "--allow-missing"),
        )


def pictures_of(settings: Settings, data: TrainingSet) -> list[Picture]:
    """List each file, crop or cut of a training set once, in the order of folders and paths."""
    if data.is_drawn:
        return []
    roots = [folder.path for folder in settings.data.folders]
    own, held_out = ({each.file for each in examples} for examples in (data.own, data.withheld))
    first_examples: dict[Path, Example] = {}
    for example in (*data.withheld, *data.train):
        first_examples.setdefault(example.location, example)
    pictures = []
    for example in first_examples.values():
        file = example.file
        root = max(filter(file.is_relative_to, roots), key=lambda root: len(root.parts))
        picture = Picture(
            folder=roots.index(root),
            path=valid_unicode(file.relative_to(root).as_posix()),
            digest=example.digest,
            part=example.part,
            caption=example.captions[0],
            mask_digest=example.mask_digest,
            source_digests=(example.less.digest,) if example.less else example.source_digests,
            held_out=file in held_out,
            regularisation=file not in held_out and file not in own,
        )
        pictures.append(picture)
    return sorted(pictures, key=lambda picture: (picture.folder, picture.path))


def read_pictures(run: RunFolder) -> list[Picture] | None:
    """Return the pictures that the run last trained on. A run of 0.1.0 has no such list."""
    try:
        return Store(run.pictures).read(lambda stored: [Picture(**p) for p in stored["pictures"]])
    except (OSError, DamagedStore) as error:
        raise Refused(
            f"{run.pictures}, the list of the run's pictures, cannot be read.",
            "Restore it from a backup, or delete it to go on with today's pictures.",
        ) from error


def write_pictures(run: RunFolder, pictures: list[Picture]) -> None:
    entries = [picture.model_dump(exclude_defaults=True) for picture in pictures]
    Store(run.pictures).write({"pictures": entries})


def earlier_split(run: RunFolder) -> EarlierSplit | None:
    """Return the validation split that the run must keep, or None before its first checkpoint."""
    if not last_checkpoint(run) or (pictures := read_pictures(run)) is None:
        return None
    return EarlierSplit(
        held_out=frozenset(each.digest for each in pictures if each.held_out),
        trained=frozenset(each.digest for each in pictures if not each.held_out),
    )


def check_pictures(run: RunFolder, now: list[Picture], allow_missing: bool = False) -> str | None:
    """Say how the pictures differ from the run's list. Raises PicturesMissing if many are gone."""
    if (before := read_pictures(run)) is not None:
        news, share_lost = _describe_changes(before, now), _share_lost(before, now)
    elif last := last_checkpoint(run):
        had = last.metadata.pictures
        has = sum(not (each.held_out or each.regularisation) for each in now)
        counts = f"The run trained on {counted(had, 'picture')} and now has {has:,}."
        news, share_lost = (counts if has != had else None), 1 - has / max(had, 1)
    else:
        return None
    if news and share_lost > _MANY and not allow_missing:
        raise PicturesMissing(run, news)
    return news


def _describe_changes(before: list[Picture], now: list[Picture]) -> str | None:
    added = _unmatched(now, before)
    contents = {each.content for each in (*before, *added)}
    changes = {
        "missing": _unmatched(before, now),
        "added": added,
        "changed": [each for each in now if each.content not in contents],
    }
    parts = [
        f"{len(pictures):,} {kind} ({listed([each.name for each in pictures])})"
        for kind, pictures in changes.items()
        if pictures
    ]
    counts = f"The run had {counted(len(before), 'picture')} and now has {len(now):,}"
    return f"{counts}: {'; '.join(parts)}." if parts else None


def _unmatched(pictures: list[Picture], others: list[Picture]) -> list[Picture]:
    """Return the pictures that match none of `others`, by either content or name."""
    digests = {each.content_digest for each in others}
    places = {(each.folder, each.name) for each in others}
    return [
        p for p in pictures if p.content_digest not in digests and (p.folder, p.name) not in places
    ]


def _share_lost(before: list[Picture], now: list[Picture]) -> float:
    """Return the share of training or of regularisation pictures lost, whichever is greater."""
    # Compare digests, not paths: another dataset's numbered files would have the same names.
    # A crop or a cut is still there if it was adjusted, but not if its file is whole again.
    there = {
        key
        for each in now
        for key in (each.digest, each.content_digest, part_name(each.digest, each.part))
    }
    groups = ([each for each in before if each.regularisation == kind] for kind in (False, True))
    shares = [
        sum(there.isdisjoint([p.content_digest, part_name(p.digest, p.part)]) for p in group)
        / len(group)
        for group in groups
        if group
    ]
    return max(shares, default=0)


def weights_of(model: ModelFolder, settings: Settings) -> dict[str, str]:
    """Return the digests of all the frozen weights that steps use: the model's and any LoRAs'."""
    return model.weight_digests() | frozen_digests(settings, model.spec)


def check_weights(then: Mapping[str, str], now: Mapping[str, str]) -> None:
    """Refuse base weights that differ from the run's. Both map component names to digests."""
    if others := [name for name in then if now.get(name, then[name]) != then[name]]:
        if (key := others[0]) in (TRAINING_ADAPTER, LORAS):
            cause = f"{key} holds other weights than those that the run began with."
            raise BadSetting(key, cause, "Put the earlier file back, or start a new run.")
        raise BadSetting(
            "model.source",
            f"The model's {' and '.join(others)} weights are not those that the run began with.",
            "Name the model that it began with, or put its files back. To go on with another "
            "model, start a new run with this one's file as adapter.start.",
        )


def weights_if_there(model: ModelSettings) -> dict[str, str]:
    """Return a model's weight digests, or {} if it cannot be opened. 0.1.0 runs stored none."""
    try:
        return describe_model(model.source or "", model).weight_digests()
    except ImpastoError:
        return {}


def loss_basis(settings: Settings, data: TrainingSet, prediction: str) -> str:
    """Return a digest of the data and the noise on which a validation loss is measured."""
    measured = {"distribution", "shift", "logit_mean", "logit_std"}
    if settings.noise.low_noise_shift is not None:
        # Leave the unset key out, so that runs of Impasto 0.1.0 keep their digest.
        measured.add("low_noise_shift")
    levels = settings.noise.model_dump(include=measured)
    inputs = {"clip_skip": settings.model.clip_skip, "guidance": settings.train.guidance}
    levels |= {name: value for name, value in inputs.items() if value != 1}
    basis = data.fingerprint, levels, settings.data.unmasked_weight, prediction
    return hashlib.sha256(ascii(basis).encode()).hexdigest()


def basis_changes(then: CheckpointMetadata, now: CheckpointMetadata) -> Iterator[str]:
    """Yield the changes that make the validation losses of `now` and `then` incomparable."""
    if then.data_fingerprint != now.data_fingerprint:
        yield "the data or the noise settings"
    if then.numerics not in (None, now.numerics):
        yield f"the numerics, from {then.numerics} to {now.numerics}"
