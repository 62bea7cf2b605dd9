"""The learning rate as a function of the step, so that it has no state to save."""

import math

from impasto.settings.resolved import ResolvedTrain

_LONGEST_REWARM = 100


def learning_rate(settings: ResolvedTrain, step: int) -> float:
    """Return the rate of a step, counted from 1. No step has a rate of zero.

    An extended run warms up again, from where its rate had fallen to, to its new schedule.
    """
    total, at = settings.steps, settings.extended_at
    rate = _scheduled(settings, step, total)
    if not (0 < at <= settings.extended_from and at < step):
        return rate
    ramp = min(_LONGEST_REWARM, max(2, math.ceil((total - at) / 10)))
    fallen_to = _scheduled(settings, at, settings.extended_from)
    return rate - max(0, rate - fallen_to) * max(0, 1 - (step - at) / ramp)


def _scheduled(settings: ResolvedTrain, step: int, total: int) -> float:
    peak, warmup = settings.learning_rate, settings.warmup_steps
    if step <= warmup:
        return peak * step / warmup
    done = (step - 1 - warmup) / (total - warmup)
    floor = settings.min_rate_ratio
    return peak * (floor + (1 - floor) * _share_left(settings, done))


def _share_left(settings: ResolvedTrain, done: float) -> float:
    match settings.schedule:
        case "constant":
            return 1
        case "linear":
            return 1 - done
        case "polynomial":
            return math.pow(1 - done, settings.power)
        case "cosine":
            return (1 + math.cos(math.pi * done)) / 2
        case "cosine_restarts":
            return (1 + math.cos(math.pi * (done * settings.cycles % 1))) / 2
