"""Shares a job among ranks, so that the training loop need not know of them."""

import contextlib
from collections.abc import Generator, Iterator, Sequence

import torch
import torch.distributed as dist

from impasto.engine.device.batch_limit import BatchLimit
from impasto.engine.distributed.communication import (
    Heartbeat,
    Rpc,
    from_all,
    from_one,
    tensor_group,
)
from impasto.engine.distributed.sequence import SequenceSplit
from impasto.engine.distributed.sharded import load_sharded
from impasto.engine.encoding.cache import Cache, CacheEntryLost, Key
from impasto.engine.families.base import Family
from impasto.engine.tensors import Tensors, to_device
from impasto.engine.training.batches import Batches
from impasto.engine.training.build import load_trainer
from impasto.engine.training.expert_schedule import expert_count
from impasto.engine.training.loss import Batch
from impasto.engine.training.trainer import AdapterTrainer, PendingResult, Trainer
from impasto.models.tensors import Storable
from impasto.planning.plan import Plan
from impasto.runs.checkpoints import Checkpoint
from impasto.runs.noise_mix import NoiseMix
from impasto_system.progress import Reporter
from impasto_system.threads import map_in_threads


class ProcessGroup:
    """A run's ranks. Each `split` neighbouring ranks form one replica, and split its tokens."""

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
            trainer.rank, trainer.world_size = self._rank, self._world_size
            trainer.all_reduce = self._all_reduce
        if self._split:
            family.split_tokens(trainer.denoiser.module, self._split)
        # No rank may block its GPU in a collective while another is still loading.
        dist.barrier()
        return trainer

    @contextlib.contextmanager
    def leading(self, trainer: Trainer, batches: Batches) -> Iterator[Trainer]:
        """Give the loop a trainer that stands for all ranks, and dismiss them afterwards."""
        try:
            yield _JointTrainer(trainer, batches, self._rpc, self._split)
        finally:
            self._rpc.dismiss()

    def follow(self, trainer: Trainer, batches: Batches) -> None:
        """Do as the leader says until it is done."""
        with contextlib.closing(_JointTrainer(trainer, batches, self._rpc, self._split)):
            self._rpc.serve()

    def _all_reduce(self, tensors: Sequence[torch.Tensor]) -> None:
        # Synchronise on the CPU first, while the GPUs work. If a rank has failed, the leader's GPU
        # is then not stuck in the all-reduce, and the leader can still save.
        dist.barrier()
        for tensor in tensors:
            dist.all_reduce(tensor, group=self._group)


class _JointTrainer(Trainer):
    """All ranks as one trainer. The leader calls it, and `rpc` runs the same on every rank."""

    def __init__(
        self, own: Trainer, batches: Batches, rpc: Rpc, split: SequenceSplit | None
    ) -> None:
        super().__init__(own.denoiser)
        self._own, self._batches, self._rpc, self._split = own, batches, rpc, split
        # Every rank has all of an adapter, but only a part of a fully trained model.
        self._is_sharded = not isinstance(own, AdapterTrainer)
        # An OOM on one rank would leave the others out of step, so no larger batch is tried.
        self.batch_limit = BatchLimit(0)
        self._steps_done = self._eval_expert = 0
        self._upcoming: Generator[list[Batch]] | None = None
        rpc.offer(self._step, self._evaluate, self._predict, own.use_expert)
        if isinstance(own, AdapterTrainer):
            rpc.offer(own.load)

    def __call__(self, batches: Sequence[Batch], rate: float) -> PendingResult:
        self._steps_done += 1
        mix = self._batches.noise_mix
        return self._rpc.call(self._step, self._steps_done, rate, mix, batches=batches)

    def warm_up(self, batch: Batch) -> Tensors:
        return self._own.warm_up(batch)

    def snapshot(self) -> tuple[Storable, Storable]:
        return self._own.snapshot()

    def restore(self, checkpoint: Checkpoint) -> bool:
        self._steps_done = checkpoint.step
        if not isinstance(self._own, AdapterTrainer):
            return self._own.restore(checkpoint)
        # The other ranks may not see the leader's disk.
        return self._rpc.call(self._own.load, checkpoint.weights(), checkpoint.optimizer() or {})

    @property
    def can_save(self) -> bool:
        return self._own.can_save and (self._rpc.is_in_step or not self._is_sharded)

    def evaluate(self, *batches: Batch) -> torch.Tensor:
        (batch,) = batches
        return self._rpc.call(self._evaluate, self._eval_expert, batch, is_leader=True)

    def predict(self, inputs: Tensors) -> torch.Tensor:
        if not self._is_sharded:
            return self._predict(inputs)
        return self._rpc.call(self._predict, to_device(inputs, torch.device("cpu")))

    def use_expert(self, expert: int) -> None:
        if expert_count(self.family) > 1:
            self._rpc.call(self._own.use_expert, expert)

    @contextlib.contextmanager
    def eval_weights(self, expert: int) -> Iterator[None]:
        self._eval_expert = expert
        with self._own.eval_weights(expert):
            yield

    def close(self) -> None:
        if self._upcoming:
            self._upcoming.close()

    def _step(
        self, step: int, rate: float, mix: NoiseMix, batches: Sequence[Batch] | None = None
    ) -> PendingResult:
        if batches is None:
            # A follower builds its own batches.
            self._batches.noise_mix = mix
            steps = range(step, self.family.settings.train.steps + 1)
            self._upcoming = self._upcoming or map_in_threads(self._batches.training, steps, 1)
            batches = next(self._upcoming)
        return self._own(batches, rate)

    def _evaluate(self, expert: int, batch: Batch, is_leader: bool = False) -> torch.Tensor:
        with contextlib.nullcontext() if is_leader else self._own.eval_weights(expert):
            loss = self._own.evaluate(self._batches.own_rows(batch)).cpu()
        dist.all_reduce(loss)
        return loss

    def _predict(self, inputs: Tensors) -> torch.Tensor:
        with self._split.switched_off() if self._split else contextlib.nullcontext():
            return self._own.predict(inputs)
