"""Prodigy (Mishchenko and Defazio, 2024): AdamW that finds its own rate.

The learning rate is `distance`, a growing lower bound on the distance to the solution.
"""

import math

import torch

from impasto.engine.optimizers.base import EPSILON, Stepper, descend
from impasto.engine.tensors import Tensors

# Ten times the paper's, so short runs ramp up sooner, and still far below any adapter's rate.
_FIRST_DISTANCE = 1e-5


class Prodigy(Stepper):
    """Prodigy with bias correction, decoupled decay, and the safeguard for a warm-up."""

    def _new_state(self) -> Tensors:
        return {
            "step": self._master.new_zeros(()),
            "distance": self._master.new_full((), _FIRST_DISTANCE),
            "progress": self._master.new_zeros(()),
            "start": torch.zeros_like(self._master),
            "gradient_sum": torch.zeros_like(self._master),
            "exp_avg": torch.zeros_like(self._master),
            "exp_avg_sq": torch.zeros_like(self._master),
        }

    def _move(self, rate: torch.Tensor) -> None:
        state, beta1, beta2 = self.state, self._settings.beta1, self._settings.beta2
        torch.where(state["step"] == 0, self._master, state["start"], out=state["start"])
        step, distance = state["step"].add_(1), state["distance"]
        rate = rate * distance * (1 - torch.pow(beta2, step)).sqrt() / (1 - torch.pow(beta1, step))
        estimate = self._estimate_distance(rate)
        scaled = self._gradient.mul_(distance)
        state["exp_avg"].lerp_(scaled, 1 - beta1)
        state["exp_avg_sq"].mul_(beta2).addcmul_(scaled, scaled, value=1 - beta2)
        distance.clamp_(min=estimate)
        update = state["exp_avg"] / state["exp_avg_sq"].sqrt().add_(distance * EPSILON)
        for place, factor, decay in self._spans:
            descend(self._master[place], update[place], rate * factor, decay)

    def _estimate_distance(self, rate: torch.Tensor) -> torch.Tensor:
        state, memory = self.state, math.sqrt(self._settings.beta2)
        growth = state["distance"] / _FIRST_DISTANCE
        agreement = (state["start"] - self._master).mul_(self._gradient).sum()
        progress = state["progress"].mul_(memory).add_(growth * rate * agreement)
        state["gradient_sum"].mul_(memory).addcmul_(self._gradient, growth * state["distance"])
        total = state["gradient_sum"].abs().sum()
        return torch.where(total > 0, progress / total, 0)
