"""What runs on the device: a training step, a validation batch and a sampling step."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from impasto.engine.adapters.adapter import Adapter
from impasto.engine.capture import Runner
from impasto.engine.families.base import Family
from impasto.engine.optimizer import Optimizer
from impasto.engine.tensors import Tensors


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


class Denoiser:
    """The adapted model. A batch adds `target`, `weight` and any `pixel_weight` to its inputs."""

    def __init__(self, family: Family, module: nn.Module, adapter: Adapter, runner: Runner) -> None:
        self.family, self.module, self.adapter, self.runner = family, module, adapter, runner

    def loss(self, batch: Tensors) -> torch.Tensor:
        errors = (self.family.predict(self.module, batch).float() - batch["target"]).square()
        if "pixel_weight" in batch:
            errors = errors * batch["pixel_weight"]
        return (errors.flatten(1).mean(1) * batch["weight"]).sum()

    def evaluate(self, batch: Tensors) -> torch.Tensor:
        with torch.no_grad():
            return self.runner(self.loss, batch)

    def predict(self, inputs: Tensors) -> torch.Tensor:
        with torch.no_grad():
            return self.runner(self._predict, inputs)

    def _predict(self, inputs: Tensors) -> torch.Tensor:
        return self.family.predict(self.module, inputs).float()


class Step:
    """Two graphs serve any accumulation: one for each batch's shape, and one for the update."""

    def __init__(self, denoiser: Denoiser, optimizer: Optimizer) -> None:
        self.denoiser, self.optimizer = denoiser, optimizer

    def __call__(self, batches: Sequence[Tensors], rate: float) -> PendingResult:
        run = self.denoiser.runner
        loss = torch.stack([run(self._accumulate, batch) for batch in batches]).sum()
        inputs = {"loss": loss, "rate": torch.full_like(loss, rate)}
        return PendingResult(run(self._update, inputs))

    def rehearse(self, batch: Tensors) -> None:
        """Run a batch and forget its gradient."""
        self.denoiser.runner(self._accumulate, batch)
        self.denoiser.adapter.gradient.zero_()

    def _accumulate(self, batch: Tensors) -> torch.Tensor:
        loss = self.denoiser.loss(batch)
        self.denoiser.adapter.add_gradient_of(loss * self.optimizer.loss_scale)
        return loss.detach()

    def _update(self, inputs: Tensors) -> torch.Tensor:
        norm, skipped = self.optimizer.update(inputs["rate"], inputs["loss"])
        return torch.stack([inputs["loss"], norm, skipped])
