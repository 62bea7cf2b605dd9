"""Which of a model's experts a step trains, and on which noise levels."""

import bisect

import torch

from impasto.engine.families.base import Family
from impasto.runs.resolve import resolved
from impasto.settings.layers import BadSetting

# A change of expert reads a model from the disk, so turns are long.
_LONGEST_TURN = 50
_QUANTILES = 2**24


def expert_count(family: Family) -> int:
    return len(family.components.experts) or 1


def expert_of_step(family: Family, step: int) -> int:
    """Every expert has had a turn between any two checkpoints."""
    settings, count = family.settings, expert_count(family)
    interval = min(resolved(settings.train.steps), settings.save.every or count * _LONGEST_TURN)
    turn = max(1, min(_LONGEST_TURN, interval // count))
    return (step - 1) // turn % count


def timestep_for(family: Family, expert: int, quantile: float, shape: torch.Size) -> float:
    """Uniform quantiles give the training distribution, cut to the expert's range."""
    if expert_count(family) == 1:
        return family.process.timestep(quantile, shape)

    def timestep(place: int) -> float:
        return family.process.timestep(1 - (place + 0.5) / _QUANTILES, shape)

    first, end = (
        bisect.bisect_left(range(_QUANTILES), each, key=lambda n: family.expert_for(timestep(n)))
        for each in (expert, expert + 1)
    )
    if first == end:
        raise BadSetting(
            "noise.shift",
            f"With these noise settings the {list(family.components.experts)[expert]} expert "
            "would never be trained.",
            "Leave noise.shift and noise.logit_mean to Impasto.",
        )
    return timestep(end - 1 - int(quantile * (end - first)))
