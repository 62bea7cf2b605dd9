"""LoRA layers (Hu et al., 2021): the weight change is `scale * up @ down`."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import conv2d, linear

from impasto.adapters.shapes import shapes_for
from impasto.engine.adapters.layer import AdaptedLayer, weight_shape
from impasto.engine.loading.quantised import QuantisedLinear
from impasto.engine.loading.stored_layers import StoredLayer

Shapes = tuple[tuple[int, ...], tuple[int, ...]]


def factor_shapes(layer: nn.Module, rank: int) -> Shapes:
    """Of `down` and of `up`."""
    shapes = shapes_for("lora", weight_shape(layer), rank)
    return shapes["down"], shapes["up"]


class LoraLayer(AdaptedLayer):
    def __init__(self, base: Any, down: torch.Tensor, up: torch.Tensor, scale: float) -> None:
        super().__init__(base, scale)
        self.down, self.up = down, up

    def adapted(self, x: torch.Tensor) -> torch.Tensor:
        base = self.base
        if isinstance(base, nn.Conv2d):
            hidden = self.product(x, self.down)
            return torch.add(base(x), conv2d(hidden, self.up), alpha=self.scale)
        # A tuple, since torch 2.7 cannot compile a union of types.
        if isinstance(base, (QuantisedLinear, StoredLayer)) or torch.compiler.is_compiling():
            return torch.add(base(x), linear(_scaled(linear(x, self.down), self.scale), self.up))
        rows: torch.Tensor = _LoraProduct.apply(  # type: ignore[no-untyped-call]
            x.flatten(0, -2), base.weight, base.bias, self.down, self.up, self.scale
        )
        return rows.view(*x.shape[:-1], -1)


class _LoraProduct(torch.autograd.Function):
    """Adds the adapter inside the matrix products, which autograd's own backward cannot.

    That saves a pass over the activations in each direction, in each of hundreds of layers.
    """

    @staticmethod
    def forward(
        context: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        down: torch.Tensor,
        up: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        hidden = _scaled(x @ down.T, scale)
        context.save_for_backward(x, hidden)
        context.weights = weight, down, up, scale
        return linear(x, weight, bias).addmm_(hidden, up.T)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, hidden = context.saved_tensors
        weight, down, up, scale = context.weights
        of_hidden = _scaled(gradient @ up, scale)
        of_x = (gradient @ weight).addmm_(of_hidden, down) if context.needs_input_grad[0] else None
        return of_x, None, None, of_hidden.T @ x, gradient.T @ hidden, None


def _scaled(tensor: torch.Tensor, scale: float) -> torch.Tensor:
    return tensor if scale == 1 else tensor * scale
