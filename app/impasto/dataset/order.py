"""Which examples make up each batch of a run: a pure function of the seed and the batch's index."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from impasto.dataset.pictures import Size
from impasto.dataset.shuffle import permuted
from impasto.dataset.training_set import Example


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
    """Each epoch shows every example `repeats` times, in batches of one bucket each.

    No epoch is ever laid out, so any batch costs the same, however many repeats there are.
    """

    def __init__(self, examples: Sequence[Example], batch_size: int, seed: int) -> None:
        if not examples or batch_size < 1:
            raise ValueError("An order needs an example and a batch size of at least 1.")
        by_bucket: dict[Size, list[Example]] = defaultdict(list)
        for example in examples:
            by_bucket[example.framing.bucket].append(example)
        self._batch_size = batch_size
        self._seed = seed
        self._buckets = [by_bucket[bucket] for bucket in sorted(by_bucket)]
        self._repeats = [_Spans(each.repeats for each in bucket) for bucket in self._buckets]
        self._slots = _Spans(repeats.total for repeats in self._repeats)
        self._batches = _Spans(-(-repeats.total // batch_size) for repeats in self._repeats)
        self.batches_per_epoch = self._batches.total

    def batch(self, index: int) -> tuple[Draw, ...]:
        """`index` runs on across epochs. Each bucket has at most one short batch in an epoch."""
        epoch, position = divmod(index, self.batches_per_epoch)
        key = f"{self._seed} {epoch}"
        bucket, chunk = self._batches.locate(permuted(position, self.batches_per_epoch, key))
        repeats = self._repeats[bucket]
        start = chunk * self._batch_size
        draws = []
        for place in range(start, min(start + self._batch_size, repeats.total)):
            drawn = permuted(place, repeats.total, f"{key} {bucket}")
            example = self._buckets[bucket][repeats.locate(drawn)[0]]
            draws.append(Draw(example, epoch, self._slots.starts[bucket] + drawn))
        return tuple(draws)
