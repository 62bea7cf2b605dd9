"""Adafactor (Shazeer and Stern, 2018) at a given rate, with no momentum or parameter scaling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.linalg import vector_norm

from impasto.engine.optimizers.adamw import descend
from impasto.engine.tensors import Tensors

_EPSILON = 1e-30
_FORGETTING = -0.8


@dataclass(frozen=True)
class Adafactor:
    """A kernel counts as a matrix with a row for each output, and a vector as one row."""

    weight_decay: float
    # The first dimension lists weights that have nothing to do with each other.
    stacked: bool = False

    def new_state(self, shape: Sequence[int], device: torch.device) -> Tensors:
        count, rows, columns = self._as_matrices(shape)
        return {
            "step": torch.zeros((), device=device),
            "rows": torch.zeros(count, rows, 1, device=device),
            "columns": torch.zeros(count, 1, columns, device=device),
        }

    def step(
        self, weight: torch.Tensor, gradient: torch.Tensor, state: Tensors, rate: torch.Tensor
    ) -> None:
        update = gradient.reshape(self._as_matrices(weight.shape))
        share = state["step"].add_(1) ** _FORGETTING
        rows, columns = state["rows"], state["columns"]
        rows.mul_(1 - share).add_(share * (_mean_square(update, 2) + _EPSILON))
        columns.mul_(1 - share).add_(share * (_mean_square(update, 1) + _EPSILON))
        update.mul_(rows.rsqrt() * rows.mean(1, keepdim=True).sqrt()).mul_(columns.rsqrt())
        update.div_(_mean_square(update, 2).mean(1, keepdim=True).sqrt().clamp(min=1))
        descend(weight, update.view(weight.shape), rate, self.weight_decay)

    def _as_matrices(self, shape: Sequence[int]) -> tuple[int, int, int]:
        count, each = (shape[0], shape[1:]) if self.stacked else (1, shape)
        rows = each[0] if len(each) > 1 else 1
        return count, rows, math.prod(each) // rows


def _mean_square(values: torch.Tensor, dim: int) -> torch.Tensor:
    """By way of the norm, which needs no copy of the values."""
    norm: torch.Tensor = vector_norm(values, dim=dim, keepdim=True)
    return norm.square() / values.shape[dim]
