"""AdamW (Loshchilov and Hutter, 2019)."""

from collections.abc import Sequence

import torch
from torch.optim.adamw import adamw

from impasto.engine.optimizers.base import EPSILON, Rule, Stepper, descend
from impasto.engine.tensors import Tensors


class AdamW(Rule):
    """AdamW in plain operations, for a compiler to fuse."""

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
        """Update both moments, and turn `gradient` into the update in place."""
        mean.lerp_(gradient, 1 - self.beta1)
        square.mul_(self.beta2).addcmul_(gradient, gradient, value=1 - self.beta2)
        size = gradient.copy_(square).div_(1 - torch.pow(self.beta2, step)).sqrt_().add_(EPSILON)
        return size.mul_(1 - torch.pow(self.beta1, step)).reciprocal_().mul_(mean)


class FusedAdamW(Stepper):
    """AdamW by torch's own kernel."""

    def _new_state(self) -> Tensors:
        return AdamW(self._settings, 0).new_state(self._master.shape, self._master.device)

    def step(self, rate: torch.Tensor, skipped: torch.Tensor) -> None:
        # Only on CUDA and the CPU does the fused kernel skip a step by itself.
        if self._master.device.type in ("cuda", "cpu"):
            self._move(rate, skipped.float())
        elif not skipped:
            self._move(rate)

    def _move(self, rate: torch.Tensor, skipped: torch.Tensor | None = None) -> None:
        # Each call increments `step`, so all spans but the first get a copy.
        steps = [self.state["step"], *(self.state["step"].clone() for _ in self._spans[1:])]
        for (place, factor, decay), step in zip(self._spans, steps, strict=True):
            adamw(
                params=[self._master[place]],
                grads=[self._gradient[place]],
                exp_avgs=[self.state["exp_avg"][place]],
                exp_avg_sqs=[self.state["exp_avg_sq"][place]],
                max_exp_avg_sqs=[],
                state_steps=[step],
                capturable=self._master.is_cuda,
                fused=True,
                found_inf=skipped,
                amsgrad=False,
                beta1=self._settings.beta1,
                beta2=self._settings.beta2,
                lr=rate * factor,
                weight_decay=decay,
                eps=EPSILON,
                maximize=False,
            )
