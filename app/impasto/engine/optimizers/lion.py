"""Lion (Chen et al., 2023): every weight moves by the same amount, in momentum's direction."""

from collections.abc import Sequence

import torch

from impasto.engine.optimizers.base import Rule, descend
from impasto.engine.tensors import Tensors


class Lion(Rule):
    def new_state(self, shape: Sequence[int], device: torch.device) -> Tensors:
        return {"momentum": torch.zeros(shape, device=device)}

    def step(
        self, weight: torch.Tensor, gradient: torch.Tensor, state: Tensors, rate: torch.Tensor
    ) -> None:
        momentum = state["momentum"]
        change = gradient.sub_(momentum)
        momentum.add_(change, alpha=1 - self.beta2)
        # The old momentum plus (1 - beta1) of the change, with no copy of the old momentum.
        update = change.mul_(self.beta2 - self.beta1).add_(momentum).sign_()
        descend(weight, update, rate, self.weight_decay)
