"""What a run was trained on: its pictures and its base weights, and how today's differ."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from impasto.dataset.examples.split import EarlierSplit
from impasto.dataset.examples.training_set import Example, TrainingSet
from impasto.dataset.folders.notices import counted, listed
from impasto.runs.checkpoints import CheckpointMetadata, list_checkpoints
from impasto.runs.folder import RunFolder
from impasto.settings.overrides import BadSetting
from impasto.settings.schema import Settings
from impasto_system.documents import load_json
from impasto_system.errors import Refused, require_known_format
from impasto_system.files import write_atomically

FORMAT = 1
# Losing more than this share of the pictures is more often an accident than a choice.
_MANY = 0.2


class Picture(BaseModel):
    model_config = ConfigDict(frozen=True)

    # Its folder's place in data.folders, and its path below that, which a move does not change.
    folder: int
    path: str
    digest: str
    caption: str
    mask_digest: str | None = None
    held_out: bool = False
    regularisation: bool = False


class _PictureList(BaseModel):
    pictures: list[Picture]


@dataclass(frozen=True)
class Changes:
    before: int
    now: int
    added: list[str]
    changed: list[str]
    missing: list[str]
    # Of the pictures to learn from, or of the regularisation ones, whichever lost more. A
    # picture that another has replaced is lost too.
    share_lost: float

    def __bool__(self) -> bool:
        return bool(self.added or self.changed or self.missing)

    def __str__(self) -> str:
        kinds = {"missing": self.missing, "added": self.added, "changed": self.changed}
        parts = [
            f"{len(names):,} {kind} ({listed(names)})" for kind, names in kinds.items() if names
        ]
        had = counted(self.before, "picture")
        return f"The run had {had} and now has {self.now:,}: {'; '.join(parts)}."


class PicturesMissing(BadSetting):
    """So many are gone that going on needs the user's consent."""

    def __init__(self, run: RunFolder, cause: str) -> None:
        super().__init__(
            "data.folders",
            cause,
            f"Put them back, or if they have moved, use `{run.command_line('relink')} OLD NEW`. "
            f"`{run.command_line('resume')} --allow-missing` goes on without them.",
        )


def pictures_of(settings: Settings, data: TrainingSet) -> list[Picture]:
    roots = [folder.path for folder in settings.data.folders]
    own = {example.file for example in data.own}

    def described(example: Example, held_out: bool) -> Picture:
        root = max(filter(example.file.is_relative_to, roots), key=lambda root: len(root.parts))
        return Picture(
            folder=roots.index(root),
            # A name on Linux can be any bytes, but JSON holds only text.
            path=example.file.relative_to(root).as_posix().encode(errors="replace").decode(),
            digest=example.digest,
            caption=example.captions[0],
            mask_digest=example.mask_digest,
            held_out=held_out,
            regularisation=not held_out and example.file not in own,
        )

    found: dict[Path, Picture] = {}
    for examples, held_out in ((data.withheld, True), (data.train, False)):
        for example in examples:
            if example.file not in found:
                found[example.file] = described(example, held_out)
    return sorted(found.values(), key=lambda picture: (picture.folder, picture.path))


def read_pictures(run: RunFolder) -> list[Picture] | None:
    """Return the pictures that the run last trained on. A run of 0.1.0 has no such list."""
    try:
        stored = load_json(run.pictures.read_bytes())
        require_known_format(stored["format"], FORMAT, run.pictures)
        return _PictureList.model_validate(stored).pictures
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise Refused(
            f"{run.pictures}, the list of the run's pictures, cannot be read.",
            "Restore it from a backup, or delete it to go on with today's pictures.",
        ) from error


def write_pictures(run: RunFolder, pictures: list[Picture]) -> None:
    listing = _PictureList(pictures=pictures).model_dump_json(indent=1, exclude_defaults=True)
    write_atomically(run.pictures, listing.replace("{", f'{{\n "format": {FORMAT},', 1))


def earlier_split(run: RunFolder) -> EarlierSplit | None:
    """Return the split that the run must keep, if it has saved anything that it learned."""
    if not list_checkpoints(run) or (pictures := read_pictures(run)) is None:
        return None
    return EarlierSplit(
        held_out=frozenset(each.digest for each in pictures if each.held_out),
        trained=frozenset(each.digest for each in pictures if not each.held_out),
    )


def compare(before: list[Picture], now: list[Picture]) -> Changes:
    """A picture that was only renamed or moved is the same picture."""

    def content(picture: Picture) -> tuple[object, ...]:
        return picture.digest, picture.caption, picture.mask_digest, picture.regularisation

    def unmatched(pictures: list[Picture], others: list[Picture]) -> list[Picture]:
        digests = {each.digest for each in others}
        places = {(each.folder, each.path) for each in others}
        return [p for p in pictures if p.digest not in digests and (p.folder, p.path) not in places]

    missing, added = unmatched(before, now), unmatched(now, before)
    unchanged, new = set(map(content, before)), set(added)
    # Numbered files of another data set would take the places of these.
    digests = {each.digest for each in now}
    lost = [each for each in before if each.digest not in digests]
    shares = [
        sum(each.regularisation == kind for each in lost) / count
        for kind in (False, True)
        if (count := sum(each.regularisation == kind for each in before))
    ]
    return Changes(
        before=len(before),
        now=len(now),
        added=[each.path for each in added],
        changed=[each.path for each in now if content(each) not in unchanged and each not in new],
        missing=[each.path for each in missing],
        share_lost=max(shares, default=0),
    )


def check_pictures(run: RunFolder, now: list[Picture], allow_missing: bool = False) -> str | None:
    """Say how the pictures differ from the run's list. Raises PicturesMissing if many are gone."""
    if (before := read_pictures(run)) is not None:
        changes = compare(before, now)
        said, share_lost = str(changes) if changes else None, changes.share_lost
    elif checkpoints := list_checkpoints(run):
        had = checkpoints[-1].about.pictures
        has = sum(not (each.held_out or each.regularisation) for each in now)
        said = f"The run trained on {counted(had, 'picture')} and now has {has:,}."
        said, share_lost = None if has == had else said, 1 - has / max(had, 1)
    else:
        return None
    if said and share_lost > _MANY and not allow_missing:
        raise PicturesMissing(run, said)
    return said


def check_weights(then: Mapping[str, str], now: Mapping[str, str]) -> None:
    """Refuse other base weights than the run's. Both map components to digests."""
    if others := [name for name in then if now.get(name, then[name]) != then[name]]:
        raise BadSetting(
            "model.source",
            f"The model's {' and '.join(others)} weights are not those that the run began with.",
            "Name the model that it began with, or put its files back. To go on with another "
            "model, start a new run with this one's file as adapter.start.",
        )


def loss_basis(settings: Settings, data: TrainingSet, prediction: str) -> str:
    """Return a digest of the data and the noise on which a validation loss is measured."""
    unmeasured = {"offset", "min_snr_gamma", "mix"}
    if settings.noise.low_noise_shift is None:
        # Runs of 0.1.0 keep their digest.
        unmeasured.add("low_noise_shift")
    levels = settings.noise.model_dump(exclude=unmeasured)
    basis = data.fingerprint, levels, settings.data.unmasked_weight, prediction
    return hashlib.sha256(ascii(basis).encode()).hexdigest()


def basis_changes(then: CheckpointMetadata, now: CheckpointMetadata) -> Iterator[str]:
    """Name what keeps the validation losses of `now` from comparing with those of `then`."""
    if then.data_fingerprint != now.data_fingerprint:
        yield "the data or the noise settings"
    if then.numerics not in (None, now.numerics):
        yield f"the numerics, from {then.numerics} to {now.numerics}"
