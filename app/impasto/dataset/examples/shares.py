"""What an epoch is made of: its steps, and how much of it each folder gets."""

from dataclasses import dataclass

from impasto.dataset.examples.sampler import BatchSampler
from impasto.dataset.examples.training_set import TrainingSet
from impasto.settings.resolved import RecipeSettings


@dataclass(frozen=True, kw_only=True)
class FolderShare:
    # Those that are trained, so not the held-out ones.
    pictures: int
    # How many of `pictures` are clips.
    clips: int
    # The different repeats of its pictures, which a subfolder's name can multiply. Lowest first.
    repeats: tuple[float, ...]
    # Its part of the pictures that an epoch draws, from 0 to 1.
    share: float


def steps_per_epoch(settings: RecipeSettings, data: TrainingSet) -> float:
    train, batch_size = settings.train, settings.train.batch_size * settings.device.replicas
    return BatchSampler(data.train, batch_size, train.seed).batches_per_epoch / train.accumulation


def folder_shares(data: TrainingSet, folders: int) -> list[FolderShare]:
    """Return a share for each of the `folders` entries of data.folders, in their order."""
    own = sum(example.repeats for example in data.own)
    balanced = sum(each.repeats for each in data.train if each.is_prior and each.is_balanced)

    def draws(repeats: float, is_balanced_prior: bool) -> float:
        # As in `BatchSampler`, these together are drawn as often as all that is to be learned.
        return repeats * own / balanced if is_balanced_prior else repeats

    groups = [[each for each in data.train if each.folder == place] for place in range(folders)]
    totals = [sum(draws(e.repeats, e.is_prior and e.is_balanced) for e in g) for g in groups]
    return [
        FolderShare(
            pictures=len({example.location for example in group}),
            clips=len({example.location for example in group if example.fps}),
            repeats=tuple(sorted({example.repeats for example in group})),
            share=total / sum(totals),
        )
        for group, total in zip(groups, totals, strict=True)
    ]
