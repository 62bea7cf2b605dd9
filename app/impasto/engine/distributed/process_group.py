"""The places where a job shares its work, as they are for one rank among several."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping

import torch
import torch.distributed as dist

from impasto.engine.distributed.communication import (
    Heartbeat,
    Rpc,
    from_all,
    from_one,
    tensor_group,
)
from impasto.engine.distributed.joint import JointTrainer
from impasto.engine.distributed.sequence import SequenceSplit
from impasto.engine.distributed.sharded import load_sharded
from impasto.engine.distributed.single_process import K, SingleProcess, T
from impasto.engine.encoding.cache import Cache
from impasto.engine.encoding.stages import CacheEntryLost
from impasto.engine.families.base import Family
from impasto.engine.tensors import Tensors
from impasto.engine.training.batches import Batches
from impasto.engine.training.trainer import AdapterTrainer, Trainer
from impasto.planning.plan import Plan
from impasto_system.progress import Reporter


class ProcessGroup(SingleProcess):
    """With `split`, each so many neighbouring ranks make one replica and share its tokens."""

    def __init__(self, pulse: Heartbeat, device: torch.device, split: int | None = None) -> None:
        self._number, self._count = dist.get_rank(), dist.get_world_size()
        self.replica = self._number // (split or 1)
        self._orders, self._group = Rpc(pulse), tensor_group(device)
        self._split = SequenceSplit(split, dist.get_backend(self._group)) if split else None

    def from_leader(self, value: T) -> T:
        return from_one(value)

    def own_part(self, wanted: Mapping[K, T]) -> Mapping[K, T]:
        return dict(itertools.islice(wanted.items(), self._number, None, self._count))

    def other_parts(self, wanted: Mapping[K, T], cache: Cache) -> Iterator[tuple[K, Tensors]]:
        """Only what is not on a shared disk is sent."""
        dist.barrier()
        keys, lacking = list(wanted), set()
        for place, key in enumerate(keys):
            if place % self._count == self._number:
                continue
            if (entry := cache.get(key)) is None:
                lacking.add(place)
            else:
                yield key, entry
        for place in sorted(set().union(*from_all(lacking))):
            key, maker = keys[place], place % self._count
            entry = from_one(cache.get(key) if maker == self._number else None, maker)
            if entry is None:
                raise CacheEntryLost
            if place in lacking:
                cache.put(key, entry)
                yield key, entry

    def load_training(
        self,
        family: Family,
        plan: Plan,
        device: torch.device,
        reporter: Reporter,
        load_whole: Callable[[], Trainer],
    ) -> Trainer:
        training: Trainer
        if family.settings.train.method == "full":
            training = load_sharded(family, plan, device, reporter, self._group, self._orders)
        else:
            training = load_whole()
            assert isinstance(training, AdapterTrainer)
            training.combine = self._add_up
        if self._split:
            family.split_tokens(training.denoiser.module, self._split)
        # None may wait on its device for another that is still loading.
        dist.barrier()
        return training

    @contextlib.contextmanager
    def leading(self, training: Trainer, batches: Batches) -> Iterator[Trainer]:
        try:
            yield JointTrainer(training, batches, self._orders, self._split)
        finally:
            self._orders.dismiss()

    def follow(self, training: Trainer, batches: Batches) -> None:
        """Until the leader is done."""
        with contextlib.closing(JointTrainer(training, batches, self._orders, self._split)):
            self._orders.follow()

    def _add_up(self, gradient: torch.Tensor, loss: torch.Tensor) -> None:
        # The hosts meet first, while the devices work. If a rank has failed, the leader's device
        # is then not left waiting for it, and can still be saved from.
        dist.barrier()
        dist.all_reduce(gradient, group=self._group)
        dist.all_reduce(loss, group=self._group)
