"""All ranks as one `Trainer`, so that the loop, the checkpointer and the sampler need not know."""

import contextlib
from collections.abc import Generator, Iterator, Sequence

import torch
import torch.distributed as dist

from impasto.engine.distributed.communication import Rpc
from impasto.engine.distributed.sequence import SequenceSplit
from impasto.engine.tensors import Tensors
from impasto.engine.training.batches import Batches
from impasto.engine.training.expert_schedule import expert_count
from impasto.engine.training.loss import Batch
from impasto.engine.training.trainer import AdapterTrainer, PendingResult, Trainer
from impasto.models.tensors import Storable
from impasto.runs.checkpoints import Checkpoint
from impasto.runs.noise_mix import NoiseMix
from impasto_system.threads import map_in_threads


class JointTrainer(Trainer):
    """The leader calls the public methods. What they hand to `rpc` then runs on every rank."""

    def __init__(
        self, own: Trainer, batches: Batches, rpc: Rpc, split: SequenceSplit | None
    ) -> None:
        super().__init__(own.denoiser)
        self._own, self._batches, self._rpc, self._split = own, batches, rpc, split
        # Every rank has all of an adapter, but only a part of a fully trained model.
        self._is_sharded = not isinstance(own, AdapterTrainer)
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

    def evaluate(self, batch: Batch) -> torch.Tensor:
        return self._rpc.call(self._evaluate, self._eval_expert, batch, is_leader=True)

    def predict(self, inputs: Tensors) -> torch.Tensor:
        return self._rpc.call(self._predict, inputs) if self._is_sharded else self._predict(inputs)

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
            # A follower builds its own.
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
