"""Which examples make up each batch of a run: a pure function of the seed and the batch's index."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from impasto.dataset.examples.shuffle import permuted
from impasto.dataset.examples.training_set import Example, Kind


@dataclass(frozen=True, slots=True)
class SampledExample:
    example: Example
    epoch: int
    slot: int  # Identifies this repeat of this example within the epoch, whatever the batch size.


class _Spans:
    """Consecutive spans of given lengths, for turning a flat index into a span and an offset."""

    def __init__(self, lengths: Iterable[int]) -> None:
        *self.starts, self.total = itertools.accumulate(lengths, initial=0)

    def locate(self, position: int) -> tuple[int, int]:
        """Return the index of the span that holds `position`, and the offset within it."""
        span = bisect.bisect_right(self.starts, position) - 1
        return span, position - self.starts[span]


class BatchSampler:
    """Each epoch shows every example `repeats` times. A batch holds only one `Example.kind`.

    With fractional repeats, an epoch takes that fraction of those examples' batches. Balanced
    prior examples get as many draws as all others together. In both cases the next epoch continues
    through those examples from where this one stopped.
    No epoch is built as a list, so any batch costs the same, however many repeats there are.
    """

    def __init__(self, examples: Sequence[Example], batch_size: int, seed: int) -> None:
        if not examples or batch_size < 1:
            raise ValueError("A sampler needs an example and a batch size of at least 1.")
        whole: list[Example] = []
        pools: dict[tuple[float, bool], list[Example]] = defaultdict(list)
        for each in examples:
            is_whole = each.is_balanced if each.is_prior else each.repeats == int(each.repeats)
            (whole if is_whole else pools[each.repeats, each.is_prior]).append(each)
        elsewhere = sum(r * len(pool) for (r, is_prior), pool in pools.items() if not is_prior)
        main = _Passes(whole, batch_size, str(seed), math.ceil(elsewhere))
        self._parts, counts = [main], [main.length]
        for (repeats, is_prior), pool in sorted(pools.items()):
            once = [replace(each, repeats=1) for each in pool]
            self._parts.append(part := _Passes(once, batch_size, f"{seed} {repeats} {is_prior}"))
            counts.append(max(1, math.floor(round(part.length * repeats, 6))))
        self._seed, self._batch_size, self._counts = seed, batch_size, counts
        self._batches = _Spans(counts)
        self.batches_per_epoch = self._batches.total

    def batch(self, index: int) -> tuple[SampledExample, ...]:
        """Return the run's batch `index`. Each kind has at most one partial batch per pass."""
        if len(self._parts) == 1:
            return self._parts[0].batch(index)
        epoch, position = divmod(index, self.batches_per_epoch)
        position = permuted(position, self.batches_per_epoch, f"{self._seed} {epoch} parts")
        part, place = self._batches.locate(position)
        draws = self._parts[part].batch(epoch * self._counts[part] + place)
        first = position * self._batch_size
        return tuple(
            SampledExample(draw.example, epoch, first + row) for row, draw in enumerate(draws)
        )


class _Passes:
    """Endless shuffled passes. `elsewhere` counts outside draws that the priors must also match."""

    def __init__(
        self, examples: Sequence[Example], batch_size: int, seed: str, elsewhere: int = 0
    ) -> None:
        by_kind: dict[Kind, list[Example]] = defaultdict(list)
        for example in examples:
            by_kind[example.kind].append(example)
        self._batch_size = batch_size
        self._seed = seed
        self._groups = [by_kind[kind] for kind in sorted(by_kind)]
        # Only balanced priors can have fractions here, and only their proportions count.
        fractions = any(each.repeats % 1 for each in examples)
        unit = min(each.repeats for each in examples if each.is_prior) if fractions else 1
        self._repeats = [
            _Spans(round(each.repeats / (unit if each.is_prior else 1)) for each in group)
            for group in self._groups
        ]
        priors = [group[0].is_prior for group in self._groups]
        self._draws = _draws_per_pass([each.total for each in self._repeats], priors, elsewhere)
        self._slots = _Spans(self._draws)
        self._batches = _Spans(math.ceil(draws / batch_size) for draws in self._draws)
        self.length = self._batches.total

    def batch(self, index: int) -> tuple[SampledExample, ...]:
        epoch, position = divmod(index, self.length)
        key = f"{self._seed} {epoch}"
        group, chunk = self._batches.locate(permuted(position, self.length, key))
        repeats, count = self._repeats[group], self._draws[group]
        start = chunk * self._batch_size
        draws = []
        for place in range(start, min(start + self._batch_size, count)):
            lap, place_in_lap = divmod(epoch * count + place, repeats.total)
            drawn = permuted(place_in_lap, repeats.total, f"{self._seed} {lap} {group}")
            example = self._groups[group][repeats.locate(drawn)[0]]
            slot = drawn if count == repeats.total else place
            draws.append(SampledExample(example, epoch, self._slots.starts[group] + slot))
        return tuple(draws)


def _draws_per_pass(totals: Sequence[int], priors: Sequence[bool], elsewhere: int) -> list[int]:
    """Count each group's draws, so that the priors together get as many as all the others."""
    draws = list(totals)
    sizes = {index: draws[index] for index, is_prior in enumerate(priors) if is_prior}
    wanted, left = elsewhere + sum(draws) - sum(sizes.values()), sum(sizes.values())
    if wanted:
        # Smallest group first: each gets at least one draw, and larger groups absorb the excess.
        for index in sorted(sizes, key=sizes.__getitem__):
            draws[index] = max(1, round(wanted * sizes[index] / left))
            wanted, left = wanted - draws[index], left - sizes[index]
    return draws
