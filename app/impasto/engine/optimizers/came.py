"""CAME (Luo et al., 2023): Adafactor with momentum, which slows where the two disagree."""

from collections.abc import Sequence

import torch

from impasto.engine.optimizers.factored import (
    FactoredRule,
    clip_size,
    divide_by_root,
    track_squares,
)
from impasto.engine.tensors import Tensors

_GRADIENT_EPSILON, _RESIDUAL_EPSILON = 1e-30, 1e-16
_BETA3 = 0.9999


class Came(FactoredRule):
    def new_stacked_state(self, count: int, shape: Sequence[int], device: torch.device) -> Tensors:
        squares = super().new_stacked_state(count, shape, device)
        state = squares | {"momentum": squares["rows"] * squares["columns"]}
        # As in the authors' code, a vector moves by its momentum alone.
        if len(shape) > 1:
            state |= {f"residual_{name}": value.clone() for name, value in squares.items()}
        return state

    def _update(self, gradient: torch.Tensor, state: Tensors) -> torch.Tensor:
        squares = state["rows"], state["columns"]
        track_squares(gradient, *squares, 1 - self.beta2, _GRADIENT_EPSILON)
        update = clip_size(divide_by_root(gradient, *squares))
        momentum = state["momentum"].lerp_(update, 1 - self.beta1)
        if "residual_rows" not in state:
            return momentum
        residuals = state["residual_rows"], state["residual_columns"]
        track_squares(update.sub_(momentum), *residuals, 1 - _BETA3, _RESIDUAL_EPSILON)
        return divide_by_root(update.copy_(momentum), *residuals)
