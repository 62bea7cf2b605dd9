"""Turns summed gradients into one update, deciding everything on the device."""

import numpy as np
import torch

from impasto.engine.adapters.adapter import Adapter
from impasto.runs.checkpoints import Arrays
from impasto.settings.model import TrainSettings

_FIRST_LOSS_SCALE = 2.0**16
_STEPS_BEFORE_GROWTH = 1000


class Optimizer:
    """AdamW with clipping, a guard against values that are not finite, and fp16 loss scaling."""

    def __init__(self, adapter: Adapter, settings: TrainSettings, scales_loss: bool) -> None:
        master = adapter.master
        master.grad = adapter.gradient
        self._adapter = adapter
        self._clip_norm = settings.clip_norm
        self._scales_loss = scales_loss
        # Only there does the fused kernel skip a step by itself.
        self._guards_on_device = master.device.type in ("cuda", "cpu")
        self._rate = master.new_zeros(())
        self._adamw = torch.optim.AdamW(
            [master],
            lr=self._rate,
            betas=(settings.beta1, settings.beta2),
            weight_decay=settings.weight_decay,
            fused=True,
            capturable=master.device.type == "cuda",
        )
        self._adamw.state[master] = moments = {
            "step": master.new_zeros(()),
            "exp_avg": torch.zeros_like(master),
            "exp_avg_sq": torch.zeros_like(master),
        }
        self.loss_scale = master.new_full((), _FIRST_LOSS_SCALE if scales_loss else 1)
        self._clean_steps = master.new_zeros(())
        self._state = dict(moments)
        if scales_loss:
            self._state |= {"loss_scale": self.loss_scale, "clean_steps": self._clean_steps}

    def update(self, rate: torch.Tensor, loss: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the gradient's norm before clipping, and 1 if the step was skipped."""
        gradient = self._adapter.gradient
        norm = torch.linalg.vector_norm(gradient) / self.loss_scale
        skipped = (norm + loss).isfinite().logical_not()
        excess = (norm / self._clip_norm).clamp(min=1) if self._clip_norm else 1
        gradient.div_(self.loss_scale * excess)
        self._rate.copy_(rate)
        if self._guards_on_device:
            self._adamw.found_inf = skipped.float()  # type: ignore[attr-defined]
        if self._guards_on_device or not skipped:
            self._adamw.step()
        gradient.zero_()
        self._adapter.publish()
        if self._scales_loss:
            self._adjust_loss_scale(skipped)
        return norm, skipped.float()

    def state(self) -> Arrays:
        return {name: value.to("cpu", copy=True).numpy() for name, value in self._state.items()}

    def load(self, state: Arrays) -> None:
        """In place, since graphs hold the addresses. A run may change precision as it resumes."""
        for name in self._state.keys() & state.keys():
            self._state[name].copy_(torch.from_numpy(np.array(state[name])))

    def _adjust_loss_scale(self, skipped: torch.Tensor) -> None:
        clean = torch.where(skipped, 0, self._clean_steps + 1)
        grows = clean >= _STEPS_BEFORE_GROWTH
        self.loss_scale.mul_(torch.where(skipped, 0.5, torch.where(grows, 2.0, 1.0)))
        self._clean_steps.copy_(torch.where(grows, 0, clean))
