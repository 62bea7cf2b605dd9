"""Which of a model's experts a step trains, at which rate, and on which noise levels."""

import bisect

import torch

from impasto.engine.families.base import Family
from impasto.engine.training.schedule import learning_rate
from impasto.settings.overrides import BadSetting
from impasto.settings.resolved import (
    ResolvedTrain,
)

_QUANTILES = 2**24


def expert_count(family: Family) -> int:
    return len(family.components.experts) or 1


def expert_of_step(family: Family, step: int) -> int:
    train = family.settings.train
    return (step - 1 - _turns_begin(train)) // (train.expert_turn or 1) % expert_count(family)


def rate_of_step(family: Family, step: int) -> float:
    """Return the learning rate. Each expert goes through the whole warm-up and schedule."""
    train, count = family.settings.train, expert_count(family)
    if count == 1 or train.revision == 1:
        return learning_rate(train, step)
    turn = train.expert_turn or 1
    turns, into_turn = divmod(step - 1 - _turns_begin(train), turn)
    own_step = turns // count * turn + into_turn + 1
    return learning_rate(train, min(_turns_begin(train) + own_step * count, train.steps))


def _turns_begin(train: ResolvedTrain) -> int:
    """The steps that were added to a run are shared out anew."""
    return train.extended_at if train.revision > 1 else 0


def timestep_for(family: Family, expert: int, quantile: float, shape: torch.Size) -> float:
    """Uniform quantiles give the expert's training distribution, cut to its range."""
    if not family.components.experts:
        return family.process.timestep(quantile, shape)
    process, lowest, limit = family.expert_noise(expert)

    def timestep(place: int) -> float:
        return process.timestep(1 - (place + 0.5) / _QUANTILES, shape)

    def first_below(bound: float) -> int:
        return bisect.bisect_left(range(_QUANTILES), True, key=lambda n: timestep(n) < bound)

    first, end = first_below(limit), first_below(lowest)
    if first == end:
        raise BadSetting(
            "noise.shift",
            f"With these noise settings the {list(family.components.experts)[expert]} expert "
            "would never be trained.",
            "Leave noise.shift and noise.logit_mean to Impasto.",
        )
    return timestep(end - 1 - int(quantile * (end - first)))
