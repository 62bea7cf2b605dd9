"""Which of a model's experts a step trains, at which rate, and on which noise levels."""

import bisect
import math

import torch

from impasto.engine.families.base import Family
from impasto.engine.training.schedule import learning_rate
from impasto.settings.overrides import BadSetting
from impasto.settings.resolved import ResolvedTrain

# A timestep distribution has no closed-form CDF, so it is searched over this many quantiles.
_SHARES = 2**24


def expert_count(family: Family) -> int:
    return len(family.components.experts) or 1


def expert_of_step(family: Family, step: int) -> int:
    """Return the expert whose turn it is: each trains for `train.expert_turn` steps in a row."""
    train = family.settings.train
    return (step - 1 - _first_step(train)) // (train.expert_turn or 1) % expert_count(family)


def rate_of_step(family: Family, step: int) -> float:
    """Return the learning rate. Each expert goes through the whole warm-up and schedule."""
    train, experts = family.settings.train, expert_count(family)
    if experts == 1 or train.revision == 1:
        return learning_rate(train, step)
    length = train.expert_turn or 1
    turns_done, into_turn = divmod(step - 1 - _first_step(train), length)
    own_step = turns_done // experts * length + into_turn + 1
    return learning_rate(train, min(_first_step(train) + own_step * experts, train.steps))


def timestep_for(
    family: Family,
    expert: int,
    quantile: float,
    shape: torch.Size,
    levels: tuple[float, float] = (0, 1),
) -> float:
    """Sample by the inverse CDF, truncated to the expert's range and to those noise `levels`.

    `quantile` is in [0, 1).
    """
    experts = list(family.components.experts)
    if not experts and levels == (0, 1):
        return family.process.timestep(quantile, shape)
    process, first, end = family.expert_noise(expert) if experts else (family.process, 0, math.inf)
    lowest, highest = (round(level * process.length, 6) for level in levels)
    # A steep distribution's last timesteps round to pure noise, which a full range includes.
    min_timestep, max_timestep = max(first, lowest), min(end, highest) if levels[1] < 1 else end

    def inverse_cdf(share: int) -> float:
        return process.timestep((share + 0.5) / _SHARES, shape)

    def cdf(timestep: float) -> int:
        return bisect.bisect_left(range(_SHARES), timestep, key=inverse_cdf)

    low, high = cdf(min_timestep), cdf(max_timestep)
    if low >= high:
        trained = f"{experts[expert]} expert" if experts else "model"
        raise BadSetting(
            "noise.shift",
            f"With these noise settings the {trained} would never be trained.",
            "Leave noise.shift and noise.logit_mean to Impasto, or widen the range of timesteps.",
        )
    return inverse_cdf(low + int(quantile * (high - low)))


def _first_step(train: ResolvedTrain) -> int:
    """Return the step after which the turns begin: steps added to a run are shared out anew."""
    return train.extended_at if train.revision > 1 else 0
