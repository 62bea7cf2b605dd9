"""The loss: a weighted mean error between the prediction and the noise process's target.

    loss = sum over the rows of  weight * mean(pixel_weight * error(prediction - target))

`error(d)` is `d ** 2`, or for a row with a `threshold` c, the pseudo-Huber `sqrt(d**2 + c**2) - c`.
A row's `weight` is its timestep's, times its folder's, times `prior.weight` for a prior example,
times the row's share of the step. The shares sum to about 1 over a step's batches and ranks, so
gradients are simply added.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch

from impasto.dataset.examples.training_set import Example
from impasto.engine.families.base import Family
from impasto.engine.tensors import Tensors, stack, to_device
from impasto.engine.training.noise import NoiseProcess
from impasto.settings.loss import LossSettings

# With this threshold the error is the absolute one, and still has a gradient at zero.
_L1_THRESHOLD = 1e-8


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The inputs and target of the loss. A single row is the same without the batch dimension."""

    # What `Family.predict` is given.
    inputs: Tensors
    # None stands for the frozen model's own prediction, which preserves its prior.
    target: torch.Tensor | None
    weight: torch.Tensor
    pixel_weight: torch.Tensor | None = None
    threshold: torch.Tensor | None = None

    def pack(self) -> Tensors:
        """Return all the tensors by name, which is how a graph takes its arguments."""
        own = {"target": self.target, "weight": self.weight, "pixel_weight": self.pixel_weight}
        own["threshold"] = self.threshold
        return self.inputs | {name: tensor for name, tensor in own.items() if tensor is not None}

    @classmethod
    def unpack(cls, tensors: Tensors) -> Self:
        inputs = dict(tensors)
        target, pixel_weight = inputs.pop("target", None), inputs.pop("pixel_weight", None)
        weight, threshold = inputs.pop("weight"), inputs.pop("threshold", None)
        return cls(
            inputs=inputs,
            target=target,
            weight=weight,
            pixel_weight=pixel_weight,
            threshold=threshold,
        )

    @classmethod
    def of_rows(cls, rows: Sequence["Batch"], share: float, size: int) -> Self:
        """Stack rows that each have that share of the loss. Rows of weight 0 fill it to `size`."""
        filler = replace(rows[0], weight=torch.zeros(()))
        filled = [*rows, *[filler] * (size - len(rows))]
        return cls.unpack(stack([row.pack() for row in filled])).scaled(share)

    def scaled(self, share: float) -> Self:
        return replace(self, weight=self.weight * share)

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        return self.unpack({name: change(tensor) for name, tensor in self.pack().items()})

    def to(self, device: torch.device) -> Self:
        return self.unpack(to_device(self.pack(), device))


class Losses(NamedTuple):
    """A batch's loss, and each row's mean squared error before any weight, with no gradient."""

    total: torch.Tensor
    rows: torch.Tensor

    def pack(self) -> torch.Tensor:
        """Return both in one tensor, which is how a graph gives its result."""
        return torch.cat([self.total.detach()[None], self.rows])

    @classmethod
    def unpack(cls, tensor: torch.Tensor) -> Self:
        return cls(tensor[0], tensor[1:])


def weighted_loss(prediction: torch.Tensor, batch: Batch) -> Losses:
    assert batch.target is not None

    def row_means(errors: torch.Tensor) -> torch.Tensor:
        weighted = errors if batch.pixel_weight is None else errors * batch.pixel_weight
        return weighted.flatten(1).mean(1)

    squares = (prediction - batch.target).square()
    means = mean_squares = row_means(squares)
    if batch.threshold is not None:
        threshold = batch.threshold.view(-1, *[1] * (squares.ndim - 1))
        means = row_means((squares + threshold.square()).sqrt() - threshold)
    # A small mask must not make its picture look easy.
    covered = 1 if batch.pixel_weight is None else batch.pixel_weight.flatten(1).mean(1)
    return Losses((means * batch.weight).sum(), mean_squares.detach() / covered)


def for_training(row: Batch, family: Family, example: Example, timestep: float) -> Batch:
    """Add the training-only terms to a row: its weights, its loss function, and its prior."""
    prior, loss = family.settings.prior, family.settings.loss
    weight = torch.tensor(family.process.loss_weight(timestep) * example.loss_weight)
    if loss.function != "mse":
        threshold = _threshold(loss, family.process, timestep)
        # huber meets mse at small errors, and smooth_l1 is twice l1 at large ones.
        weight *= {"huber": 2 * threshold, "smooth_l1": 2, "l1": 1}[loss.function]
        row = replace(row, threshold=torch.tensor(threshold))
    if not example.is_prior:
        return replace(row, weight=weight)
    target = None if prior.target == "model" else row.target
    return replace(row, weight=weight * prior.weight, target=target)


def _threshold(loss: LossSettings, process: NoiseProcess, timestep: float) -> float:
    """Return c by the schedules of Khrapov et al., 2024, as sd-scripts has them."""
    if loss.function == "l1":
        return _L1_THRESHOLD
    match loss.huber_schedule:
        case "constant":
            return loss.huber_scale * loss.huber_c
        case "exponential":
            return loss.huber_scale * math.pow(loss.huber_c, timestep / process.length)
        case "snr":
            return loss.huber_c + (1 - loss.huber_c) * process.signal_share(timestep) ** 2


def pixel_weight(
    mask: torch.Tensor | None, unmasked_weight: float, frames: int, known: torch.Tensor | None
) -> torch.Tensor | None:
    """Weigh what lies outside a `mask` less, and the `known` first frames of a clip not at all."""
    weight = None if mask is None else unmasked_weight + (1 - unmasked_weight) * mask
    if known is None:
        return weight
    is_generated = (torch.arange(frames) >= known.shape[1]).float().view(1, -1, 1, 1)
    return is_generated if weight is None else weight * is_generated
