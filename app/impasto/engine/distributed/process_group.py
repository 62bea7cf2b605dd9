"""The places where a job shares its work with other ranks."""

import contextlib
from collections.abc import Iterator, Sequence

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
from impasto.engine.encoding.cache import Cache, CacheEntryLost, Key
from impasto.engine.families.base import Family
from impasto.engine.tensors import Tensors
from impasto.engine.training.batches import Batches
from impasto.engine.training.build import load_trainer
from impasto.engine.training.trainer import AdapterTrainer, Trainer
from impasto.planning.plan import Plan
from impasto_system.progress import Reporter


class ProcessGroup:
    """A run's ranks. With `split`, so many neighbours make one replica and share its tokens."""

    def __init__(self, heartbeat: Heartbeat, device: torch.device, split: int | None) -> None:
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        # Each replica has its own rows of every batch.
        self.replica = self._rank // (split or 1)
        self._rpc, self._group = Rpc(heartbeat), tensor_group(device)
        self._split = SequenceSplit(split, dist.get_backend(self._group)) if split else None

    def from_leader(self, value: int) -> int:
        return from_one(value)

    def own_part(self, keys: Sequence[Key]) -> Sequence[Key]:
        return keys[self._rank :: self._world_size]

    def other_parts(self, keys: Sequence[Key], cache: Cache) -> Iterator[tuple[Key, Tensors]]:
        """Yield the other ranks' entries. Only what is not on a shared disk is sent."""
        dist.barrier()
        lacking = set()
        for place, key in enumerate(keys):
            if place % self._world_size == self._rank:
                continue
            if (entry := cache.get(key)) is None:
                lacking.add(place)
            else:
                yield key, entry
        for place in sorted(set().union(*from_all(lacking))):
            key, maker = keys[place], place % self._world_size
            entry = from_one(cache.get(key) if maker == self._rank else None, maker)
            if entry is None:
                raise CacheEntryLost
            if place in lacking:
                cache.put(key, entry)
                yield key, entry

    def load_trainer(
        self,
        family: Family,
        plan: Plan,
        device: torch.device,
        reporter: Reporter,
        triggers: Sequence[str],
        is_new: bool,
    ) -> Trainer:
        trainer: Trainer
        if family.settings.train.method == "full":
            trainer = load_sharded(family, plan, device, reporter, self._group, self._rpc)
        else:
            trainer = load_trainer(family, plan, device, reporter, triggers, is_new)
            assert isinstance(trainer, AdapterTrainer)
            trainer.all_reduce = self._all_reduce
        if self._split:
            family.split_tokens(trainer.denoiser.module, self._split)
        # None may wait on its device for another that is still loading.
        dist.barrier()
        return trainer

    @contextlib.contextmanager
    def leading(self, trainer: Trainer, batches: Batches) -> Iterator[Trainer]:
        """Give the loop a trainer that stands for all ranks, and dismiss them afterwards."""
        try:
            yield JointTrainer(trainer, batches, self._rpc, self._split)
        finally:
            self._rpc.dismiss()

    def follow(self, trainer: Trainer, batches: Batches) -> None:
        """Do as the leader says until it is done."""
        with contextlib.closing(JointTrainer(trainer, batches, self._rpc, self._split)):
            self._rpc.serve()

    def _all_reduce(self, gradient: torch.Tensor, loss: torch.Tensor) -> None:
        # The hosts meet first, while the devices work. If a rank has failed, the leader's device
        # is then not left waiting for it, and can still be saved from.
        dist.barrier()
        dist.all_reduce(gradient, group=self._group)
        dist.all_reduce(loss, group=self._group)
