"""The places where a job shares its work, as they are for a run on one GPU."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, TypeVar

from impasto.engine.encoding.cache import Cache
from impasto.engine.tensors import Tensors

if TYPE_CHECKING:
    import torch

    from impasto.engine.families.base import Family
    from impasto.engine.training.batches import Batches
    from impasto.engine.training.trainer import Trainer
    from impasto.planning.plan import Plan
    from impasto_system.progress import Reporter

K = TypeVar("K")
T = TypeVar("T")


class SingleProcess:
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
        load_whole: Callable[[], "Trainer"],
    ) -> "Trainer":
        return load_whole()

    @contextlib.contextmanager
    def leading(self, training: "Trainer", batches: "Batches") -> Iterator["Trainer"]:
        """What the loop is to train."""
        yield training


SINGLE_PROCESS = SingleProcess()
