"""Adafactor (Shazeer and Stern, 2018) at a given rate, with no momentum or parameter scaling."""

from collections.abc import Sequence

import torch

from impasto.engine.optimizers.factored import (
    FactoredRule,
    clip_size,
    divide_by_root,
    track_squares,
)
from impasto.engine.tensors import Tensors

_EPSILON = 1e-30
_FORGETTING = -0.8


class Adafactor(FactoredRule):
    def new_stacked_state(self, count: int, shape: Sequence[int], device: torch.device) -> Tensors:
        step = torch.zeros((), device=device)
        return {"step": step} | super().new_stacked_state(count, shape, device)

    def _update(self, gradient: torch.Tensor, state: Tensors) -> torch.Tensor:
        squares = state["rows"], state["columns"]
        track_squares(gradient, *squares, state["step"].add_(1) ** _FORGETTING, _EPSILON)
        return clip_size(divide_by_root(gradient, *squares))
