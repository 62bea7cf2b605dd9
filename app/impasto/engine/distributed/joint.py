"""All ranks as one `Trainer`, so that the loop, the saver and the sampler need not know."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from impasto.engine.distributed.communication import Rpc
from impasto.engine.distributed.sequence import SequenceSplit
from impasto.engine.distributed.sharded import ShardedTrainer
from impasto.engine.tensors import Tensors
from impasto.engine.training.batches import Batches
from impasto.engine.training.expert_schedule import expert_count
from impasto.engine.training.trainer import PendingResult, Predictor, Trainer
from impasto.models.tensors import Arrays, Storable
from impasto.runs.checkpoints import Checkpoint
from impasto.runs.noise_mix import NoiseMix
from impasto_system.threads import map_in_threads


class JointTrainer(Trainer):
    """The leader calls the public methods. The private ones then run on every rank."""

    def __init__(
        self, own: Trainer, batches: Batches, orders: Rpc, split: SequenceSplit | None
    ) -> None:
        self._own, self._batches, self._orders, self._split = own, batches, orders, split
        self._family, self._is_sharded = own.denoiser.family, isinstance(own, ShardedTrainer)
        self.denoiser = _JointPredictor(own.denoiser, self.evaluate, self.predict)
        self._done = self._shown = 0
        self._upcoming: Generator[list[Tensors]] | None = None
        orders.offer(
            self._step,
            self._use_expert,
            self._restore,
            self._evaluate,
            self._predict,
            self._use_mix,
        )

    def __call__(self, batches: Sequence[Tensors], rate: float) -> PendingResult:
        self._done += 1
        return self._orders.give(self._step, self._done, rate, batches=batches)

    def rehearse(self, batch: Tensors) -> Tensors:
        return self._own.rehearse(batch)

    def snapshot(self) -> tuple[Storable, Storable]:
        return self._own.snapshot()

    def restore(self, saved: Checkpoint) -> bool:
        self._done = saved.step
        if self._is_sharded:
            return self._own.restore(saved)
        sent = _Sent(saved.path, saved.about, saved.weights(), saved.optimizer())
        return self._orders.give(self._restore, sent)

    @property
    def is_whole(self) -> bool:
        # The leader has all of an adapter, but needs the others for a sharded model.
        return self._own.is_whole and (self._orders.is_in_step or not self._is_sharded)

    def use_expert(self, expert: int) -> None:
        if expert_count(self._family) > 1:
            self._orders.give(self._use_expert, expert)

    def share_mix(self, mix: NoiseMix) -> None:
        self._orders.give(self._use_mix, mix)

    @contextlib.contextmanager
    def showing(self, expert: int) -> Iterator[None]:
        self._shown = expert
        with self._own.showing(expert):
            yield

    def evaluate(self, batch: Tensors) -> torch.Tensor:
        return self._orders.give(self._evaluate, self._shown, batch, is_shown=True)

    def predict(self, inputs: Tensors) -> torch.Tensor:
        if self._is_sharded:
            return self._orders.give(self._predict, inputs)
        return self._predict(inputs)

    def close(self) -> None:
        if self._upcoming:
            self._upcoming.close()

    def _step(
        self, step: int, rate: float, batches: Sequence[Tensors] | None = None
    ) -> PendingResult:
        if batches is None:
            steps = range(step, self._family.settings.train.steps + 1)
            self._upcoming = self._upcoming or map_in_threads(self._batches.training, steps, 1)
            batches = next(self._upcoming)
        return self._own(batches, rate)

    def _use_expert(self, expert: int) -> None:
        self._own.use_expert(expert)

    def _use_mix(self, mix: NoiseMix) -> None:
        self._batches.mix = mix

    def _restore(self, saved: Checkpoint) -> bool:
        return self._own.restore(saved)

    def _evaluate(self, expert: int, batch: Tensors, is_shown: bool = False) -> torch.Tensor:
        with contextlib.nullcontext() if is_shown else self._own.showing(expert):
            loss = self._own.denoiser.evaluate(self._batches.own_rows(batch)).cpu()
        dist.all_reduce(loss)
        return loss

    def _predict(self, inputs: Tensors) -> torch.Tensor:
        with self._split.switched_off() if self._split else contextlib.nullcontext():
            return self._own.denoiser.predict(inputs)


class _JointPredictor(Predictor):
    def __init__(
        self,
        own: Predictor,
        evaluate: Callable[[Tensors], torch.Tensor],
        predict: Callable[[Tensors], torch.Tensor],
    ) -> None:
        super().__init__(own.family, own.module, own.runner)
        self._evaluate_jointly, self._predict_jointly = evaluate, predict

    def evaluate(self, batch: Tensors) -> torch.Tensor:
        return self._evaluate_jointly(batch)

    def predict(self, inputs: Tensors) -> torch.Tensor:
        return self._predict_jointly(inputs)


@dataclass(frozen=True)
class _Sent(Checkpoint):
    """An adapter's checkpoint, for ranks that may not see the leader's disk."""

    sent_weights: Arrays
    sent_optimizer: Arrays | None

    def weights(self) -> Arrays:
        return self.sent_weights

    def optimizer(self) -> Arrays | None:
        return self.sent_optimizer
