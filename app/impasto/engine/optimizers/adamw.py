"""AdamW (Loshchilov and Hutter, 2019) in plain operations, for a compiler to fuse."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from impasto.engine.tensors import Tensors

EPSILON = 1e-8


@dataclass(frozen=True)
class AdamW:
    beta1: float
    beta2: float
    weight_decay: float

    def new_state(self, shape: Sequence[int], device: torch.device) -> Tensors:
        return {
            "step": torch.zeros((), device=device),
            "exp_avg": torch.zeros(shape, device=device),
            "exp_avg_sq": torch.zeros(shape, device=device),
        }

    def step(
        self, weight: torch.Tensor, gradient: torch.Tensor, state: Tensors, rate: torch.Tensor
    ) -> None:
        step = state["step"].add_(1)
        update = self._advance(gradient, state["exp_avg"], state["exp_avg_sq"], step)
        descend(weight, update, rate, self.weight_decay)

    def _advance(
        self, gradient: torch.Tensor, mean: torch.Tensor, square: torch.Tensor, step: torch.Tensor
    ) -> torch.Tensor:
        """Moves both moments, and turns `gradient` into the update."""
        mean.lerp_(gradient, 1 - self.beta1)
        square.mul_(self.beta2).addcmul_(gradient, gradient, value=1 - self.beta2)
        size = gradient.copy_(square).div_(1 - torch.pow(self.beta2, step)).sqrt_().add_(EPSILON)
        return size.mul_(1 - torch.pow(self.beta1, step)).reciprocal_().mul_(mean)


def descend(
    weight: torch.Tensor, update: torch.Tensor, rate: torch.Tensor, weight_decay: float
) -> None:
    if weight_decay:
        weight.mul_(1 - rate * weight_decay)
    weight.addcmul_(update, -rate)
