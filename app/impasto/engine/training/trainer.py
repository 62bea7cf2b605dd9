"""What runs on the device: a training step, a validation batch and a sampling step."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from impasto.engine.adapters.adapter import Adapter
from impasto.engine.adapters.flat import FlatWeights
from impasto.engine.device.block_swap import one_pass
from impasto.engine.device.graphs import GraphRunner
from impasto.engine.families.base import Family
from impasto.engine.optimizers.optimizer import Optimizer
from impasto.engine.tensors import Tensors
from impasto.models.tensors import Arrays, Storable
from impasto.runs.checkpoints import Checkpoint
from impasto.runs.noise_mix import NoiseMix
from impasto_system.errors import ImpastoError

_GRADIENT_SAMPLE = 2**18


@dataclass(frozen=True)
class StepResult:
    loss: float
    gradient_norm: float
    skipped: bool


class PendingResult:
    """A step's numbers on their way to the host. Reading them at once would stall the GPU."""

    def __init__(self, values: torch.Tensor) -> None:
        self._values = values.to("cpu", non_blocking=values.is_cuda)
        self._arrival = torch.cuda.current_stream().record_event() if values.is_cuda else None

    def read(self) -> StepResult:
        if self._arrival is not None:
            self._arrival.synchronize()
        loss, norm, skipped = self._values.tolist()
        return StepResult(loss, norm, bool(skipped))


class Predictor:
    """The model. A batch adds `weight`, any `pixel_weight` and `target` to its inputs."""

    def __init__(self, family: Family, module: nn.Module, runner: GraphRunner) -> None:
        self.family, self.module, self.runner = family, module, runner

    def loss(self, batch: Tensors) -> torch.Tensor:
        errors = (self._forward(batch) - batch["target"]).square()
        if "pixel_weight" in batch:
            errors = errors * batch["pixel_weight"]
        return (errors.flatten(1).mean(1) * batch["weight"]).sum()

    def evaluate(self, batch: Tensors) -> torch.Tensor:
        return self.runner(self._evaluate, batch)

    def predict(self, inputs: Tensors) -> torch.Tensor:
        return self.runner(self._predict, inputs)

    def _evaluate(self, batch: Tensors) -> torch.Tensor:
        with torch.no_grad(), one_pass(self.module):
            return self.loss(batch)

    def _predict(self, inputs: Tensors) -> torch.Tensor:
        with torch.no_grad(), one_pass(self.module):
            return self._forward(inputs)

    def _forward(self, inputs: Tensors) -> torch.Tensor:
        return self.family.predict(self.module, inputs).float()


class Denoiser(Predictor):
    """The adapted model. With `text_encoders`, its inputs hold tokens in place of encoded text."""

    def __init__(
        self,
        family: Family,
        module: nn.Module,
        adapter: FlatWeights,
        runner: GraphRunner,
        text_encoders: Mapping[str, nn.Module] | None = None,
    ) -> None:
        super().__init__(family, module, runner)
        self.adapter, self._text_encoders = adapter, text_encoders

    def loss(self, batch: Tensors) -> torch.Tensor:
        """A batch with no target is held to the frozen model's prediction."""
        if "target" not in batch:
            assert isinstance(self.adapter, Adapter)
            with torch.no_grad(), self.adapter.switched_off():
                batch = batch | {"target": self._forward(batch)}
        return super().loss(batch)

    @contextlib.contextmanager
    def as_base_model(self) -> Iterator[None]:
        """Inside, the adapter is off. No graph is used, since those were captured with it on."""
        assert isinstance(self.adapter, Adapter)
        use_graphs, self.runner.use_graphs = self.runner.use_graphs, False
        try:
            with self.adapter.switched_off():
                yield
        finally:
            self.runner.use_graphs = use_graphs

    def _forward(self, inputs: Tensors) -> torch.Tensor:
        if self._text_encoders:
            inputs = inputs | self.family.read_tokens(self._text_encoders, inputs["text"])
        return super()._forward(inputs)


class Trainer(ABC):
    """What is being trained, as the loop, the saver and the sampler see it."""

    denoiser: Predictor
    _is_updating = False

    @abstractmethod
    def __call__(self, batches: Sequence[Tensors], rate: float) -> PendingResult: ...

    @abstractmethod
    def rehearse(self, batch: Tensors) -> Tensors:
        """Run a batch and leave no trace of it. It comes before `restore`.

        Returns its `loss`, and a sample or the norm of its `gradient`, on the CPU.
        """

    @abstractmethod
    def snapshot(self) -> tuple[Storable, Storable]:
        """The result so far, and the rest of what resuming needs."""

    @abstractmethod
    def restore(self, saved: Checkpoint) -> bool:
        """False if the optimizer starts afresh."""

    @property
    def is_whole(self) -> bool:
        """Whether the weights are still those of a finished step, after one has failed."""
        # A graph fails while it is captured, which changes nothing.
        return not self._is_updating or self.denoiser.runner.use_graphs

    def use_expert(self, expert: int) -> None:
        assert expert == 0

    def share_mix(self, mix: NoiseMix) -> None:  # noqa: B027
        """Tell any other ranks, which build their own batches."""

    @contextlib.contextmanager
    def showing(self, expert: int) -> Iterator[None]:
        """Inside, the denoiser is that expert, with the weights that would be exported."""
        yield


class AdapterTrainer(Trainer):
    """Two graphs serve any accumulation: one for each batch's shape, and one for the update."""

    denoiser: Denoiser
    _has_tried_update = False

    def __init__(self, denoiser: Denoiser, optimizer: Optimizer) -> None:
        self.denoiser, self.optimizer = denoiser, optimizer
        # Sums the gradient and the loss over the ranks, in place and between the graphs.
        self.combine: Callable[[torch.Tensor, torch.Tensor], None] | None = None

    def __call__(self, batches: Sequence[Tensors], rate: float) -> PendingResult:
        run = self.denoiser.runner
        loss = torch.stack([run(self._accumulate, batch) for batch in batches]).sum()
        if self.combine:
            self.combine(self.denoiser.adapter.gradient, loss)
        inputs = {"loss": loss, "rate": torch.full_like(loss, rate)}
        self._is_updating = True
        result = run(self._update, inputs)
        self._is_updating = False
        return PendingResult(result)

    def rehearse(self, batch: Tensors) -> Tensors:
        loss = self.denoiser.runner(self._accumulate, batch)
        gradient = self.denoiser.adapter.gradient
        sample = gradient[:: len(gradient) // _GRADIENT_SAMPLE | 1].to("cpu", copy=True)
        if not self._has_tried_update:
            # An update that is skipped takes all of the memory, and changes only the loss scale.
            scale, self._has_tried_update = self.optimizer.loss_scale.clone(), True
            self.denoiser.runner(self._update, {"loss": loss * torch.nan, "rate": loss * 0})
            self.optimizer.loss_scale.copy_(scale)
        gradient.zero_()
        return {"loss": loss.cpu(), "gradient": sample}

    def snapshot(self) -> tuple[Arrays, Arrays]:
        with self.optimizer.showing_result():
            weights = self.denoiser.adapter.weights()
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise Diverged("The adapter's weights are no longer finite")
        return weights, self.optimizer.state()

    def restore(self, saved: Checkpoint) -> bool:
        return self._load(saved.weights(), saved.optimizer() or {})

    @contextlib.contextmanager
    def showing(self, expert: int) -> Iterator[None]:
        self.use_expert(expert)
        with self.optimizer.showing_result():
            yield

    def _load(self, weights: Arrays, state: Arrays) -> bool:
        self.denoiser.adapter.load(weights)
        return self.optimizer.load(state)

    def _accumulate(self, batch: Tensors) -> torch.Tensor:
        with one_pass(self.denoiser.module):
            loss = self.denoiser.loss(batch)
            self.denoiser.adapter.add_gradient_of(loss * self.optimizer.loss_scale)
        return loss.detach()

    def _update(self, inputs: Tensors) -> torch.Tensor:
        norm, skipped = self.optimizer.update(inputs["rate"], inputs["loss"])
        return torch.stack([inputs["loss"], norm, skipped])


class Diverged(ImpastoError):
    def __init__(self, symptom: str) -> None:
        super().__init__(
            f"{symptom}, so the run was stopped. Those weights were not saved.",
            "Lower train.learning_rate. In fp16, try train.precision bf16 or fp32.",
        )
