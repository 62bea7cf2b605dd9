"""Adafactor (Shazeer and Stern, 2018) at a given rate, with no momentum or parameter scaling."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch.linalg import vector_norm

from impasto.engine.optimizers.base import Rule, Stepper, descend, is_decayed, numbered
from impasto.engine.tensors import Tensors

_EPSILON = 1e-30
_FORGETTING = -0.8


class Adafactor(Rule):
    def new_state(self, shape: Sequence[int], device: torch.device) -> Tensors:
        return _new_state(1, shape, device)

    def step(
        self, weight: torch.Tensor, gradient: torch.Tensor, state: Tensors, rate: torch.Tensor
    ) -> None:
        descend(weight, _update(gradient, state).view(weight.shape), rate, self.weight_decay)


class StackedAdafactor(Stepper):
    """Steps all weights of one shape together: an adapter has thousands, in a dozen shapes."""

    def _new_state(self) -> Tensors:
        weights, device = self._weights, self._master.device
        self._views, self._gradients = weights.split(self._master), weights.split(self._gradient)
        self._stacks: dict[tuple[torch.Size, float, bool], list[str]] = defaultdict(list)
        for name, view in self._views.items():
            kind = view.shape, weights.rate_factors[name], is_decayed(name, self._settings)
            self._stacks[kind].append(name)
        self._states = {
            (shape, factor, decays): _new_state(len(names), shape, device)
            for (shape, factor, decays), names in self._stacks.items()
        }
        return numbered(list(self._states.values()))

    def _move(self, rate: torch.Tensor) -> None:
        for (shape, factor, decays), names in self._stacks.items():
            views = [self._views[name] for name in names]
            stack = torch.stack(views)
            gradient = torch.stack([self._gradients[name] for name in names])
            update = _update(gradient, self._states[shape, factor, decays]).view(stack.shape)
            descend(stack, update, rate * factor, self._settings.weight_decay if decays else 0)
            torch._foreach_copy_(views, stack.unbind())


def _new_state(count: int, shape: Sequence[int], device: torch.device) -> Tensors:
    """Make the state of `count` weights. A conv kernel has a row per output, a vector one row."""
    rows = shape[0] if len(shape) > 1 else 1
    return {
        "step": torch.zeros((), device=device),
        "rows": torch.zeros(count, rows, 1, device=device),
        "columns": torch.zeros(count, 1, math.prod(shape) // rows, device=device),
    }


def _update(gradient: torch.Tensor, state: Tensors) -> torch.Tensor:
    """Update the factored second moment, and turn `gradient` into the update in place."""
    rows, columns = state["rows"], state["columns"]
    update = gradient.reshape(len(rows), rows.shape[1], columns.shape[2])
    share = state["step"].add_(1) ** _FORGETTING
    rows.mul_(1 - share).add_(share * (_mean_square(update, 2) + _EPSILON))
    columns.mul_(1 - share).add_(share * (_mean_square(update, 1) + _EPSILON))
    update.mul_(rows.rsqrt() * rows.mean(1, keepdim=True).sqrt()).mul_(columns.rsqrt())
    return update.div_(_mean_square(update, 2).mean(1, keepdim=True).sqrt().clamp(min=1))


def _mean_square(values: torch.Tensor, dim: int) -> torch.Tensor:
    # The norm needs no copy of the values.
    norm: torch.Tensor = vector_norm(values, dim=dim, keepdim=True)
    return norm.square() / values.shape[dim]
