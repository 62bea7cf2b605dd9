"""A run's losses, reduced to what a chart can show."""

import bisect
import itertools
import math
from collections.abc import Iterable, Mapping

import numpy as np

Points = tuple[tuple[float, float], ...]


def reduced(losses: Mapping[int, float | None], most: int) -> Points:
    """Average neighbouring steps into at most `most` points, skipping non-finite losses."""
    steps = np.fromiter(losses, float, len(losses))
    values = np.array(list(losses.values()), float)
    finite = np.isfinite(values)
    order = np.argsort(steps[finite], kind="stable")
    steps, values = steps[finite][order], values[finite][order]
    if not len(steps):
        return ()
    starts = np.unique(np.linspace(0, len(steps), most, endpoint=False).astype(int))
    counts = np.diff(starts, append=len(steps))
    means = (np.add.reduceat(column, starts) / counts for column in (steps, values))
    return tuple(zip(*(column.tolist() for column in means), strict=True))


def smoothed(points: Points) -> Points:
    """Smooth with a centred moving average, which does not lag as an EMA does."""
    if len(points) < 10:
        return points
    steps, values = np.array(points).T
    reach = max(2, len(points) // 14)
    weights = np.hanning(2 * reach + 3)[1:-1]
    coverage = np.convolve(np.ones_like(values), weights, "same")
    means = np.convolve(values, weights, "same") / coverage
    return tuple(zip(steps.tolist(), means.tolist(), strict=True))


def stretches(points: Points, breaks: Iterable[int]) -> list[Points]:
    """Cut a curve after each of the steps in `breaks`."""
    steps = sorted(breaks)
    parts = itertools.groupby(points, lambda point: bisect.bisect_left(steps, point[0]))
    return [tuple(part) for _, part in parts]


def round_ticks(low: float, high: float, most: int) -> list[float]:
    """Return at most about `most` round values from `low` to `high`, which must differ."""
    rough = (high - low) / max(1, most)
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * times for times in (1, 2, 5, 10) if unit * times >= rough)
    return [gap * n for n in range(math.ceil(low / gap), math.floor(high / gap + 1e-9) + 1)]
