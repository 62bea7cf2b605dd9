"""Which examples make up each batch of a run: a pure function of the seed and the batch's index."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from impasto.dataset.shuffle import permuted
from impasto.dataset.training_set import Example, Kind


@dataclass(frozen=True, slots=True)
class Draw:
    example: Example
    epoch: int
    slot: int  # Names this repeat of this example: unique in the epoch, whatever the batch size.


class _Spans:
    """Stretches of given lengths, laid end to end."""

    def __init__(self, lengths: Iterable[int]) -> None:
        *self.starts, self.total = itertools.accumulate(lengths, initial=0)

    def locate(self, position: int) -> tuple[int, int]:
        """The stretch that holds `position`, and how far into it that is."""
        span = bisect.bisect_right(self.starts, position) - 1
        return span, position - self.starts[span]


class Order:
    """Each epoch shows every example `repeats` times, in batches of one kind each.

    Prior examples are the exception. An epoch has about as many of them as of the others,
    and the next epoch goes on through them from where this one stopped.
    No epoch is ever laid out, so any batch costs the same, however many repeats there are.
    """

    def __init__(self, examples: Sequence[Example], batch_size: int, seed: int) -> None:
        if not examples or batch_size < 1:
            raise ValueError("An order needs an example and a batch size of at least 1.")
        by_kind: dict[Kind, list[Example]] = defaultdict(list)
        for example in examples:
            by_kind[example.kind].append(example)
        self._batch_size = batch_size
        self._seed = seed
        self._groups = [by_kind[kind] for kind in sorted(by_kind)]
        self._repeats = [_Spans(each.repeats for each in group) for group in self._groups]
        self._draws = _draws_per_epoch(self._groups)
        self._slots = _Spans(self._draws)
        self._batches = _Spans(-(-draws // batch_size) for draws in self._draws)
        self.batches_per_epoch = self._batches.total

    def batch(self, index: int) -> tuple[Draw, ...]:
        """`index` runs on across epochs. Each kind has at most one short batch in an epoch."""
        epoch, position = divmod(index, self.batches_per_epoch)
        key = f"{self._seed} {epoch}"
        group, chunk = self._batches.locate(permuted(position, self.batches_per_epoch, key))
        repeats, count = self._repeats[group], self._draws[group]
        start = chunk * self._batch_size
        draws = []
        for place in range(start, min(start + self._batch_size, count)):
            lap, place_in_lap = divmod(epoch * count + place, repeats.total)
            drawn = permuted(place_in_lap, repeats.total, f"{self._seed} {lap} {group}")
            example = self._groups[group][repeats.locate(drawn)[0]]
            slot = drawn if count == repeats.total else place
            draws.append(Draw(example, epoch, self._slots.starts[group] + slot))
        return tuple(draws)


def _draws_per_epoch(groups: Sequence[Sequence[Example]]) -> list[int]:
    draws = [sum(example.repeats for example in group) for group in groups]
    sizes = {index: draws[index] for index, group in enumerate(groups) if group[0].is_prior}
    wanted, left = sum(draws) - sum(sizes.values()), sum(sizes.values())
    if wanted:
        # The smallest first: each gets at least one draw, and the larger ones make up for that.
        for index in sorted(sizes, key=sizes.__getitem__):
            draws[index] = max(1, round(wanted * sizes[index] / left))
            wanted, left = wanted - draws[index], left - sizes[index]
    return draws
