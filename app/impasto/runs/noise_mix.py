"""Adaptive timestep sampling: noise-level bands, weighted by their fall in validation loss."""

import bisect
import itertools
from collections.abc import Sequence

from pydantic import BaseModel

# Level 0 is the picture and 1 pure noise. Layout and colour are decided in the last tenth.
_EDGES = (0, 0.2, 0.4, 0.6, 0.7, 0.8, 0.9, 0.95, 1)
BANDS = tuple(itertools.pairwise(_EDGES))
_GROUPS = {"low noise": slice(0, 2), "middle": slice(2, 5), "high": slice(5, 8)}
# The share of noise levels drawn from the mix. The rest use the family's own distribution.
FOLLOWING_SHARE = 0.75
_FIRST_REVIEW = 50
# Batches are built ahead of their step, so a new mix applies this many steps later.
_DELAY = 10
# A smaller total gain is chance, and would send most draws to one band.
_LEAST_GAIN = 0.002


class NoiseMix(BaseModel):
    """Weights noise levels by how far their held-out loss has fallen. Checkpoints store it."""

    # Each band's validation loss before training.
    first_losses: tuple[float, ...] = ()
    # The bands' weights, by the step at which they were computed.
    weights: dict[int, tuple[float, ...]] = {}

    def is_due(self, step: int) -> bool:
        """Tell whether to reweight: at steps 50, 100, 200..., whatever `validation.every` is."""
        rounds, rest = divmod(step, _FIRST_REVIEW)
        is_doubling = not rest and rounds.bit_count() == 1
        return bool(self.first_losses) and is_doubling and step not in self.weights

    def after_validation(self, step: int, losses: tuple[float, ...]) -> "NoiseMix":
        """Return the mix updated with each band's validation loss. Step 0 resets it."""
        if not step:
            return NoiseMix(first_losses=losses)
        if not (losses and self.is_due(step)):
            return self
        pairs = zip(self.first_losses, losses, strict=True)
        gains = tuple(round(max(0, 1 - now / then), 4) if then else 0 for then, now in pairs)
        return self.model_copy(update={"weights": self.weights | {step: gains}})

    def weights_at(self, step: int) -> tuple[float, ...]:
        """Return the bands' weights at a step. There are none before the first review."""
        reviews = [at for at in self.weights if at + _DELAY <= step]
        return self.weights[max(reviews)] if reviews else ()

    def level(
        self, step: int, quantile: float, within: tuple[float, float] = (0, 1)
    ) -> float | None:
        """Map a uniform `quantile` to a level `within`, or to None if no band there has gained."""
        parts = [(max(low, within[0]), min(high, within[1])) for low, high in BANDS]
        weights = [
            weight * (max(0, end - start) / (high - low))
            for weight, (start, end), (low, high) in zip(
                self.weights_at(step), parts, BANDS, strict=False
            )
        ]
        if sum(weights) < _LEAST_GAIN:
            return None
        ends = list(itertools.accumulate(weights))
        band = bisect.bisect(ends, place := quantile * ends[-1])
        low, high = parts[band]
        return high - (high - low) * (ends[band] - place) / weights[band]


def describe_change(first: Sequence[float], now: Sequence[float]) -> str:
    """Say how the loss has changed, like "low noise +4 %, middle -2 %, high -11 %"."""
    if not (len(first) == len(now) == len(BANDS) and all(first)):
        return ""
    changes = {name: sum(now[part]) / sum(first[part]) - 1 for name, part in _GROUPS.items()}
    return ", ".join(f"{name} {100 * change:+z.0f} %" for name, change in changes.items())
