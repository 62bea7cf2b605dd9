"""What the optimizers share that keep a matrix's statistics by row and by column."""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch.linalg import vector_norm

from impasto.engine.adapters.flat import FlatWeights
from impasto.engine.optimizers.base import Rule, Stepper, descend, is_decayed, numbered
from impasto.engine.tensors import Tensors
from impasto.settings.schema import TrainSettings


class FactoredRule(Rule):
    """A rule for a stack of matrices. A conv kernel has a row per output, and a vector one row."""

    def new_state(self, shape: Sequence[int], device: torch.device) -> Tensors:
        return self.new_stacked_state(1, shape, device)

    def step(
        self, weight: torch.Tensor, gradient: torch.Tensor, state: Tensors, rate: torch.Tensor
    ) -> None:
        rows, columns = state["rows"], state["columns"]
        matrices = gradient.reshape(len(rows), rows.shape[1], columns.shape[2])
        descend(weight, self._update(matrices, state).view(weight.shape), rate, self.weight_decay)

    def new_stacked_state(self, count: int, shape: Sequence[int], device: torch.device) -> Tensors:
        """Make the state of `count` weights of one shape."""
        rows = shape[0] if len(shape) > 1 else 1
        return {
            "rows": torch.zeros(count, rows, 1, device=device),
            "columns": torch.zeros(count, 1, math.prod(shape) // rows, device=device),
        }

    @abstractmethod
    def _update(self, gradient: torch.Tensor, state: Tensors) -> torch.Tensor:
        """Advance the state, and return the update. `gradient` may be overwritten."""


class Stacked(Stepper):
    """Steps all weights of one shape together: an adapter has thousands, in a dozen shapes."""

    def __init__(
        self, rule: type[FactoredRule], weights: FlatWeights, settings: TrainSettings
    ) -> None:
        self._rule = rule
        super().__init__(weights, settings)

    def _new_state(self) -> Tensors:
        weights, device = self._weights, self._master.device
        self._views, self._gradients = weights.split(self._master), weights.split(self._gradient)
        self._stacks: dict[tuple[torch.Size, float, bool], list[str]] = defaultdict(list)
        for name, view in self._views.items():
            kind = view.shape, weights.rate_factors[name], is_decayed(name, self._settings)
            self._stacks[kind].append(name)
        rule = self._rule(self._settings, 0)
        self._states = {
            (shape, factor, decays): rule.new_stacked_state(len(names), shape, device)
            for (shape, factor, decays), names in self._stacks.items()
        }
        return numbered(list(self._states.values()))

    def _move(self, rate: torch.Tensor) -> None:
        for (shape, factor, decays), names in self._stacks.items():
            views = [self._views[name] for name in names]
            stack = torch.stack(views)
            gradient = torch.stack([self._gradients[name] for name in names])
            rule = self._rule(self._settings, self._settings.weight_decay if decays else 0)
            rule.step(stack, gradient, self._states[shape, factor, decays], rate * factor)
            torch._foreach_copy_(views, stack.unbind())


def track_squares(
    values: torch.Tensor,
    rows: torch.Tensor,
    columns: torch.Tensor,
    share: torch.Tensor | float,
    epsilon: float,
) -> None:
    """Move the running mean squares of the rows and columns that share of the way to `values`'."""
    rows.mul_(1 - share).add_(share * (_mean_square(values, 2) + epsilon))
    columns.mul_(1 - share).add_(share * (_mean_square(values, 1) + epsilon))


def divide_by_root(values: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Divide in place by the root of the mean squares that the rows and columns approximate."""
    return values.mul_(rows.rsqrt() * rows.mean(1, keepdim=True).sqrt()).mul_(columns.rsqrt())


def clip_size(update: torch.Tensor) -> torch.Tensor:
    """Scale each matrix down in place, to a root mean square of at most 1."""
    return update.div_(_mean_square(update, 2).mean(1, keepdim=True).sqrt().clamp(min=1))


def _mean_square(values: torch.Tensor, dim: int) -> torch.Tensor:
    # The norm needs no copy of the values.
    norm: torch.Tensor = vector_norm(values, dim=dim, keepdim=True)
    return norm.square() / values.shape[dim]
