"""The places where a job shares its work, as they are for a run on one GPU."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, TypeVar

from impasto.engine.cache import Cache
from impasto.engine.tensors import Tensors

if TYPE_CHECKING:
    import torch

    from impasto.catalog.plan import Plan
    from impasto.engine.batches import Batches
    from impasto.engine.families.base import Family
    from impasto.engine.step import Training
    from impasto_common.progress import Reporter

K = TypeVar("K")
T = TypeVar("T")


class Alone:
    # Which of the run's replicas this is: each has its own rows of every batch.
    replica = 0

    def from_leader(self, value: T) -> T:
        return value

    def own_part(self, wanted: Mapping[K, T]) -> Mapping[K, T]:
        """The cache entries that are this rank's to make."""
        return wanted

    def other_parts(self, wanted: Mapping[K, T], cache: Cache) -> Iterator[tuple[K, Tensors]]:
        """The rest of them, once they are in `cache` too."""
        yield from ()

    def load_training(
        self,
        family: "Family",
        plan: "Plan",
        device: "torch.device",
        reporter: "Reporter",
        load_whole: Callable[[], "Training"],
    ) -> "Training":
        return load_whole()

    @contextlib.contextmanager
    def leading(self, training: "Training", batches: "Batches") -> Iterator["Training"]:
        """What the loop is to train."""
        yield training


ALONE = Alone()
