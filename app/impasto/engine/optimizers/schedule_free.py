"""Schedule-free AdamW (Defazio et al., 2024): averaging replaces learning rate decay.

The paper's z takes the steps, x is their average and the result, and gradients are taken at y,
between the two. `master` holds y and the state holds x, from which z follows.
"""

import torch

from impasto.engine.optimizers.base import EPSILON, Stepper
from impasto.engine.tensors import Tensors


class ScheduleFree(Stepper):
    def _new_state(self) -> Tensors:
        return {
            "step": self._master.new_zeros(()),
            "peak_rate": self._master.new_zeros(()),
            "total_weight": self._master.new_zeros(()),
            "average": torch.zeros_like(self._master),
            "exp_avg_sq": torch.zeros_like(self._master),
        }

    def result(self) -> torch.Tensor:
        return torch.where(self.state["step"] == 0, self._master, self.state["average"])

    def _move(self, rate: torch.Tensor) -> None:
        state, beta1, beta2 = self.state, self._settings.beta1, self._settings.beta2
        average, gradient = state["average"].copy_(self.result()), self._gradient
        step = state["step"].add_(1)
        square = state["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        update = gradient.div_((square / (1 - torch.pow(beta2, step))).sqrt_().add_(EPSILON))
        lead = (self._master - average).div_(1 - beta1)  # z - x
        for place, factor, decay in self._spans:
            update[place].add_(self._master[place], alpha=decay)
            lead[place].addcmul_(update[place], -rate * factor)
        weight = state["peak_rate"].clamp_(min=rate).square()
        share = torch.where(weight > 0, weight / state["total_weight"].add_(weight), 0)
        average.addcmul_(lead, share)
        torch.addcmul(average, lead, (1 - share) * (1 - beta1), out=self._master)
