"""The trainer interface that the loop uses, and its implementation for adapters."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from impasto.engine.adapters.adapter import Adapter
from impasto.engine.adapters.dropout import DROPOUT_SEED
from impasto.engine.device.batch_limit import BatchLimit, megapixels_at_once
from impasto.engine.device.block_swap import one_pass
from impasto.engine.optimizers.optimizer import Optimizer
from impasto.engine.tensors import Tensors
from impasto.engine.training.denoiser import Denoiser, Predictor
from impasto.engine.training.loss import Batch, Losses
from impasto.models.tensors import Arrays, Storable
from impasto.runs.checkpoints import Checkpoint
from impasto_system.errors import ImpastoError

_GRADIENT_SAMPLE = 2**18


class Diverged(ImpastoError):
    def __init__(self, symptom: str) -> None:
        super().__init__(
            f"{symptom}, so the run was stopped. Those weights were not saved.",
            "Lower train.learning_rate. In fp16, try train.precision bf16 or fp32.",
        )


class StepResult(NamedTuple):
    loss: float
    gradient_norm: float
    skipped: bool
    # Each row's own loss, by rank, batch and row.
    row_losses: list[list[list[float]]]


class PendingResult:
    """A step's results, copied to the CPU asynchronously. Reading at once would stall the GPU."""

    def __init__(self, values: torch.Tensor, row_losses: torch.Tensor) -> None:
        self._values = values.to("cpu", non_blocking=values.is_cuda)
        self._row_losses = row_losses.to("cpu", non_blocking=values.is_cuda)
        self._arrival = torch.cuda.current_stream().record_event() if values.is_cuda else None

    def read(self) -> StepResult:
        if self._arrival is not None:
            self._arrival.synchronize()
        loss, norm, skipped = self._values.tolist()
        return StepResult(loss, norm, bool(skipped), self._row_losses.tolist())


class Evaluator:
    """A loaded model, as sampling and validation see it."""

    def __init__(self, denoiser: Predictor) -> None:
        self.denoiser, self.family = denoiser, denoiser.family

    @property
    def is_on_cpu(self) -> bool:
        return self.denoiser.runner.device.type == "cpu"

    @cached_property
    def batch_limit(self) -> BatchLimit:
        """The size of the batches for `evaluate` and `predict`, from the VRAM free at first use."""
        if self.is_on_cpu:
            # A CPU gains nothing from larger batches, and running out of RAM kills the process.
            return BatchLimit(0)
        # A pass with no gradient needs less than one block's backward pass does.
        size = self.family.model.spec.footprint
        block_gib = size.recomputed_gib - size.inputs_gib
        megapixels = megapixels_at_once(self.denoiser.runner.device, block_gib)
        return BatchLimit(int(megapixels * math.prod(self.family.latent_shape(1024, 1024)[1:])))

    @property
    def uses_graphs(self) -> bool:
        return self.denoiser.runner.use_graphs

    def evaluate(self, *batches: Batch) -> torch.Tensor:
        return self.denoiser.evaluate(*batches)

    def predict(self, inputs: Tensors) -> torch.Tensor:
        return self.denoiser.predict(inputs)

    def use_expert(self, expert: int) -> None:
        assert expert == 0

    @contextlib.contextmanager
    def eval_weights(self, expert: int) -> Iterator[None]:
        """Temporarily load that expert, with the weights that would be exported."""
        yield


class Trainer(Evaluator, ABC):
    """What is being trained, as the loop and the checkpointer see it."""

    _is_updating = False

    @abstractmethod
    def __call__(self, batches: Sequence[Batch], rate: float) -> PendingResult:
        """Take one optimizer step on the batches' summed gradients."""

    @abstractmethod
    def warm_up(self, batch: Batch) -> Tensors:
        """Run a batch without changing the training state. Call it before `restore`.

        Returns its `loss`, and a sample or the norm of its `gradient`, on the CPU.
        """

    @abstractmethod
    def snapshot(self) -> tuple[Storable, Storable]:
        """Return the weights to export, and the optimizer state that resuming needs."""

    @abstractmethod
    def restore(self, checkpoint: Checkpoint) -> bool:
        """Load a checkpoint. Return False if the optimizer has to start afresh."""

    @property
    def can_save(self) -> bool:
        """Whether the weights are still those of a finished step, after one has failed."""
        # With graphs, a failure can only come during capture, which changes no weight.
        return not self._is_updating or self.uses_graphs

    @property
    def can_rewind(self) -> bool:
        """Whether `rewound` works."""
        return False

    def rewound(self) -> contextlib.AbstractContextManager[None]:
        """Temporarily evaluate and predict exactly as before the first step."""
        raise NotImplementedError

    def _row_losses(self, losses: Sequence[Losses], rank: int = 0, ranks: int = 1) -> torch.Tensor:
        """Lay out a step's losses by rank, batch and row, with zeros for the other ranks."""
        size = self.family.settings.train.batch_size
        own = torch.stack([pad(each.rows, (0, size - len(each.rows))) for each in losses])
        return pad(own[None], (0, 0, 0, 0, rank, ranks - rank - 1))


class AdapterTrainer(Trainer):
    """Trains an adapter. Accumulation needs only a graph for each shape, and one for the update."""

    denoiser: Denoiser

    def __init__(self, denoiser: Denoiser, optimizer: Optimizer) -> None:
        super().__init__(denoiser)
        self.optimizer, self._has_tried_update, self._is_rewound = optimizer, False, False
        self.rank, self.world_size = 0, 1
        # Sums tensors over the ranks, in place and between the graphs.
        self.all_reduce: Callable[[Sequence[torch.Tensor]], None] | None = None

    def __call__(self, batches: Sequence[Batch], rate: float) -> PendingResult:
        run = self.denoiser.runner
        losses = [Losses.unpack(run(self._train_on, batch.pack())) for batch in batches]
        loss = torch.stack([each.total for each in losses]).sum()
        rows = self._row_losses(losses, self.rank, self.world_size)
        if self.all_reduce:
            self.all_reduce([self.denoiser.adapter.gradient, loss, rows])
        inputs = {"loss": loss, "rate": torch.full_like(loss, rate)}
        self._is_updating = True
        result = run(self._update, inputs)
        self._is_updating = False
        return PendingResult(result, rows)

    def warm_up(self, batch: Batch) -> Tensors:
        loss = Losses.unpack(self.denoiser.runner(self._train_on, batch.pack())).total
        gradient = self.denoiser.adapter.gradient
        sample = gradient[:: len(gradient) // _GRADIENT_SAMPLE | 1].to("cpu", copy=True)
        if not self._has_tried_update:
            # A skipped update takes as much VRAM as a real one, and changes only the loss scale.
            scale, self._has_tried_update = self.optimizer.loss_scale.clone(), True
            self.denoiser.runner(self._update, {"loss": loss * torch.nan, "rate": loss * 0})
            self.optimizer.loss_scale.copy_(scale)
        gradient.zero_()
        return {"loss": loss.cpu(), "gradient": sample}

    def snapshot(self) -> tuple[Arrays, Arrays]:
        with self.optimizer.eval_weights():
            if not torch.stack(self.denoiser.adapter.master.aminmax()).isfinite().all():
                raise Diverged("The adapter's weights are no longer finite")
            weights = self.denoiser.adapter.weights()
        return weights, self.optimizer.state()

    def restore(self, checkpoint: Checkpoint) -> bool:
        return self.load(checkpoint.weights(), checkpoint.optimizer() or {})

    def load(self, weights: Arrays, state: Arrays) -> bool:
        """Load the output of `snapshot`. Return False if the optimizer has to start afresh."""
        self.denoiser.adapter.load(weights)
        return self.optimizer.load(state)

    @property
    def can_rewind(self) -> bool:
        settings = self.family.settings
        adds_nothing_at_first = settings.train.kind in ("lora", "loha", "lokr")
        return adds_nothing_at_first and not (
            settings.adapter.start or self.family.components.experts
        )

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        # Zeroed in place, and not switched off, so that the same graphs serve later steps.
        adapter = self.denoiser.adapter
        trained, self._is_rewound = adapter.master.to("cpu", copy=True), True
        try:
            adapter.master.zero_()
            adapter.sync_working_copy()
            yield
        finally:
            self._is_rewound = False
            adapter.master.copy_(trained)
            adapter.sync_working_copy()

    @contextlib.contextmanager
    def eval_weights(self, expert: int) -> Iterator[None]:
        self.use_expert(expert)
        with contextlib.nullcontext() if self._is_rewound else self.optimizer.eval_weights():
            yield

    def _train_on(self, batch: Tensors) -> torch.Tensor:
        """Add a batch's gradient, under the adapter's dropout if it has any."""
        if DROPOUT_SEED not in batch:
            return self._accumulate(batch)
        assert isinstance(self.denoiser.adapter, Adapter)
        with self.denoiser.adapter.dropping(batch[DROPOUT_SEED][0]):
            return self._accumulate(batch)

    def _accumulate(self, batch: Tensors) -> torch.Tensor:
        with one_pass(self.denoiser.module):
            losses = self.denoiser.losses(Batch.unpack(batch))
            self.denoiser.adapter.add_gradient_of(losses.total * self.optimizer.loss_scale)
        return losses.pack()

    def _update(self, inputs: Tensors) -> torch.Tensor:
        norm, skipped = self.optimizer.update(inputs["rate"], inputs["loss"])
        return torch.stack([inputs["loss"], norm, skipped])
