"""Turns summed gradients into one update, deciding everything on the device."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from impasto.engine.adapters.flat import FlatWeights
from impasto.engine.optimizers.adafactor import Adafactor
from impasto.engine.optimizers.adamw import AdamW, FusedAdamW
from impasto.engine.optimizers.adamw8bit import AdamW8bit
from impasto.engine.optimizers.base import BySpan, Rule, Stepper
from impasto.engine.optimizers.came import Came
from impasto.engine.optimizers.factored import Stacked
from impasto.engine.optimizers.lion import Lion
from impasto.engine.optimizers.max_norm import MaxNorm
from impasto.engine.optimizers.prodigy import Prodigy
from impasto.engine.optimizers.schedule_free import ScheduleFree
from impasto.models.tensors import Arrays
from impasto.planning.optimizers import result_is_average
from impasto.settings.schema import OptimizerName, TrainSettings

FIRST_LOSS_SCALE = 2.0**16
_STEPS_BEFORE_GROWTH = 1000


class Constructors(NamedTuple):
    # For an adapter.
    stepper: Callable[[FlatWeights, TrainSettings], Stepper]
    # For a full fine-tune. Only optimizers with `OptimizerFacts.by_tensor` have one.
    rule: type[Rule] | None = None


CONSTRUCTORS: Mapping[OptimizerName, Constructors] = {
    "adamw": Constructors(FusedAdamW, AdamW),
    "adamw8bit": Constructors(partial(BySpan, AdamW8bit), AdamW8bit),
    "adafactor": Constructors(partial(Stacked, Adafactor), Adafactor),
    "came": Constructors(partial(Stacked, Came), Came),
    "lion": Constructors(partial(BySpan, Lion), Lion),
    "prodigy": Constructors(Prodigy),
    "schedule_free": Constructors(ScheduleFree),
}


def rule_for(settings: TrainSettings) -> Rule:
    rule = CONSTRUCTORS[settings.optimizer].rule
    assert rule, f"{settings.optimizer} cannot update a model tensor by tensor."
    return rule(settings, settings.weight_decay)


class Optimizer:
    """A stepper with clipping, a guard against non-finite values, fp16 loss scaling and EMA."""

    def __init__(
        self,
        adapter: FlatWeights,
        settings: TrainSettings,
        scales_loss: bool,
        max_norm: MaxNorm | None = None,
    ) -> None:
        master, self._max_norm = adapter.master, max_norm
        self._adapter, self._clip_norm, self._scales_loss = adapter, settings.clip_norm, scales_loss
        self._stepper = CONSTRUCTORS[settings.optimizer].stepper(adapter, settings)
        self._ema = _Ema(master, settings.ema) if settings.ema else None
        self._averages = result_is_average(settings)
        self.loss_scale = master.new_full((), FIRST_LOSS_SCALE if scales_loss else 1)
        self._clean_steps = master.new_zeros(())
        # The prefix names the optimizer in a checkpoint. AdamW has none, as in the first release.
        prefix = "" if settings.optimizer == "adamw" else f"{settings.optimizer}."
        self._moments = {prefix + name: value for name, value in self._stepper.state.items()}
        self._state = self._moments | (self._ema.state if self._ema else {})
        if scales_loss:
            self._state |= {"loss_scale": self.loss_scale, "clean_steps": self._clean_steps}

    def update(self, rate: torch.Tensor, loss: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Take a step. Return the gradient's norm before clipping, and 1 if it was skipped."""
        gradient = self._adapter.gradient
        norm = torch.linalg.vector_norm(gradient) / self.loss_scale
        skipped = (norm + loss).isfinite().logical_not()
        excess = (norm / self._clip_norm).clamp(min=1) if self._clip_norm else 1
        gradient.div_(self.loss_scale * excess)
        self._stepper.step(rate.to(gradient), skipped)
        if self._max_norm:
            self._max_norm.apply(skipped)
        if self._ema:
            self._ema.add(self._stepper.result(), skipped)
        gradient.zero_()
        self._adapter.sync_working_copy()
        if self._scales_loss:
            self._adjust_loss_scale(skipped)
        return norm, skipped.float()

    @contextmanager
    def eval_weights(self) -> Iterator[None]:
        """Temporarily load the averaged weights, if any, for validation, sampling and export."""
        if not self._averages:
            yield
            return
        # In RAM, since sampling may need all the VRAM that is left.
        trained = self._adapter.master.to("cpu", copy=True)
        try:
            self._set_weights(self._result())
            yield
        finally:
            self._set_weights(trained)

    def state(self) -> Arrays:
        """Copy out what resuming needs. Call it outside `eval_weights`."""
        state = self._state | ({"trained": self._adapter.master} if self._averages else {})
        return {name: value.to("cpu", copy=True).numpy() for name, value in state.items()}

    def load(self, state: Arrays) -> bool:
        """Restore the state, after the adapter's weights. Return False for another optimizer's.

        It works in place, since graphs hold the addresses. Precision and EMA may have changed.
        """
        if any(n not in state or state[n].shape != t.shape for n, t in self._moments.items()):
            return False
        for name in self._state.keys() & state.keys():
            self._state[name].copy_(torch.from_numpy(np.array(state[name])))
        if "trained" in state:
            self._set_weights(torch.from_numpy(np.array(state["trained"])))
        return True

    def _result(self) -> torch.Tensor:
        result = self._stepper.result()
        return self._ema.result(result) if self._ema else result

    def _set_weights(self, weights: torch.Tensor) -> None:
        self._adapter.master.copy_(weights)
        self._adapter.sync_working_copy()

    def _adjust_loss_scale(self, skipped: torch.Tensor) -> None:
        clean = torch.where(skipped, 0, self._clean_steps + 1)
        grows = clean >= _STEPS_BEFORE_GROWTH
        self.loss_scale.mul_(torch.where(skipped, 0.5, torch.where(grows, 2.0, 1.0)))
        self._clean_steps.copy_(torch.where(grows, 0, clean))


class _Ema:
    """A moving average of the weights over about the last tenth of the run, up to `decay`."""

    def __init__(self, like: torch.Tensor, decay: float) -> None:
        self._decay = decay
        self._average, self._count = torch.zeros_like(like), like.new_zeros(())
        self.state = {"ema.average": self._average, "ema.count": self._count}

    def add(self, weights: torch.Tensor, skipped: torch.Tensor) -> None:
        decay = (self._count / (self._count + 9)).clamp(max=self._decay)
        self._average.lerp_(weights, torch.where(skipped, 0, 1 - decay))
        self._count.add_(skipped.logical_not())

    def result(self, weights: torch.Tensor) -> torch.Tensor:
        """Return the average, or `weights` until there is one."""
        return torch.where(self._count == 0, weights, self._average)
