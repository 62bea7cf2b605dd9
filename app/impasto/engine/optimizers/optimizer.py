"""Turns summed gradients into one update, deciding everything on the device."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from impasto.engine.adapters.flat import FlatWeights
from impasto.engine.optimizers.ema import MovingAverage
from impasto.engine.optimizers.flat import BySpan, FusedAdamW, StackedAdafactor
from impasto.engine.optimizers.prodigy import Prodigy
from impasto.engine.optimizers.schedule_free import ScheduleFree
from impasto.engine.optimizers.stepper import Stepper
from impasto.engine.tensors import Tensors
from impasto.models.tensors import Arrays
from impasto.settings.resolved import ResolvedTrain

FIRST_LOSS_SCALE = 2.0**16
_STEPS_BEFORE_GROWTH = 1000


class Optimizer:
    """Adds clipping, a guard against values that are not finite, fp16 loss scaling and EMA."""

    def __init__(self, adapter: FlatWeights, settings: ResolvedTrain, scales_loss: bool) -> None:
        master = adapter.master
        self._adapter = adapter
        self._clip_norm = settings.clip_norm
        self._scales_loss = scales_loss
        self._stepper = _stepper_for(adapter, settings)
        self._ema = MovingAverage(master, settings.ema) if settings.ema else None
        self._averages = self._stepper.averages or self._ema is not None
        self.loss_scale = master.new_full((), FIRST_LOSS_SCALE if scales_loss else 1)
        self._clean_steps = master.new_zeros(())
        # The names tell whose state a checkpoint holds. AdamW's are those of the first release.
        prefix = "" if settings.optimizer == "adamw" else f"{settings.optimizer}."
        self._moments = {prefix + name: value for name, value in self._stepper.state.items()}
        self._state = self._moments | (self._ema.state if self._ema else {})
        if scales_loss:
            self._state |= {"loss_scale": self.loss_scale, "clean_steps": self._clean_steps}

    def update(self, rate: torch.Tensor, loss: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the gradient's norm before clipping, and 1 if the step was skipped."""
        gradient = self._adapter.gradient
        norm = torch.linalg.vector_norm(gradient) / self.loss_scale
        skipped = (norm + loss).isfinite().logical_not()
        excess = (norm / self._clip_norm).clamp(min=1) if self._clip_norm else 1
        gradient.div_(self.loss_scale * excess)
        self._stepper.step(rate.to(gradient), skipped)
        if self._ema:
            self._ema.add(self._stepper.result(), skipped)
        gradient.zero_()
        self._adapter.publish()
        if self._scales_loss:
            self._adjust_loss_scale(skipped)
        return norm, skipped.float()

    @contextmanager
    def showing_result(self) -> Iterator[None]:
        """Inside, the adapter holds the weights to validate, sample and export."""
        if not self._averages:
            yield
            return
        # In RAM, since sampling may need all that is left of the card.
        trained = self._adapter.master.to("cpu", copy=True)
        try:
            self._show(self._result())
            yield
        finally:
            self._show(trained)

    def state(self) -> Arrays:
        """To be called outside `showing_result`."""
        state = self._state | ({"trained": self._adapter.master} if self._averages else {})
        return {name: value.to("cpu", copy=True).numpy() for name, value in state.items()}

    def load(self, state: Arrays) -> bool:
        """Call it after loading the result into the adapter. False if the state is another
        optimizer's: this one then starts afresh, from that result.

        In place, since graphs hold the addresses. A run may change precision or EMA as it resumes.
        """
        if not _holds(state, self._moments):
            return False
        for name in self._state.keys() & state.keys():
            self._state[name].copy_(torch.from_numpy(np.array(state[name])))
        if "trained" in state:
            self._show(torch.from_numpy(np.array(state["trained"])))
        return True

    def _result(self) -> torch.Tensor:
        result = self._stepper.result()
        return self._ema.result(result) if self._ema else result

    def _show(self, weights: torch.Tensor) -> None:
        self._adapter.master.copy_(weights)
        self._adapter.publish()

    def _adjust_loss_scale(self, skipped: torch.Tensor) -> None:
        clean = torch.where(skipped, 0, self._clean_steps + 1)
        grows = clean >= _STEPS_BEFORE_GROWTH
        self.loss_scale.mul_(torch.where(skipped, 0.5, torch.where(grows, 2.0, 1.0)))
        self._clean_steps.copy_(torch.where(grows, 0, clean))


def _stepper_for(weights: FlatWeights, settings: ResolvedTrain) -> Stepper:
    # prodigyopt and schedulefree count and sum on the host, which a graph would freeze, and
    # lion-pytorch and transformers' Adafactor need the rate there. They are the tests' references.
    match settings.optimizer:
        case "adamw":
            return FusedAdamW(weights, settings)
        case "adamw8bit" | "lion":
            return BySpan(weights, settings)
        case "adafactor":
            return StackedAdafactor(weights, settings)
        case "prodigy":
            return Prodigy(weights, settings)
        case "schedule_free":
            return ScheduleFree(weights, settings)


def _holds(state: Arrays, tensors: Tensors) -> bool:
    return all(name in state and state[name].shape == t.shape for name, t in tensors.items())
