"""The learning rate as a function of the step, so that it has no state to save."""

import math

from impasto.runs.resolve import resolved
from impasto.settings.model import TrainSettings


def learning_rate(settings: TrainSettings, step: int) -> float:
    """For the step that is numbered `step`, from 1. No step has a rate of zero."""
    peak, warmup = resolved(settings.learning_rate), resolved(settings.warmup_steps)
    if step <= warmup:
        return peak * step / warmup
    done = (step - 1 - warmup) / (resolved(settings.steps) - warmup)
    match settings.schedule:
        case "constant":
            return peak
        case "linear":
            return peak * (1 - done)
        case "polynomial":
            return peak * math.pow(1 - done, settings.power)
        case "cosine":
            return peak * (1 + math.cos(math.pi * done)) / 2
        case "cosine_restarts":
            return peak * (1 + math.cos(math.pi * (done * settings.cycles % 1))) / 2
