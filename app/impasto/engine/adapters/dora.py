"""DoRA (Liu et al., 2024): LoRA turns each column of the weight, and `magnitude` is its length.

Columns, as in the paper, and not rows, as in peft: versions of ComfyUI divide rows by different
norms, and columns by the same one.
"""

from typing import Any

import torch
from torch import nn

from impasto.engine.adapters.lora import LoraLayer
from impasto.engine.loading.quantised import QuantisedLinear, dequantize

# A column of zeros has no direction, and stays zero.
_LEAST_SQUARE = 1e-24


def column_lengths(layer: nn.Module) -> torch.Tensor:
    """One for each input, in fp32. A streamed layer's block must be on the card."""
    weight = _frozen_weight(layer, torch.float32)
    return _sum_columns(weight.square()).clamp(min=_LEAST_SQUARE).sqrt()


class DoraLayer(LoraLayer):
    """`magnitude` is in fp32: in 16 bits, many steps would pass before it moved at all."""

    frozen_lengths: torch.Tensor

    def __init__(
        self,
        base: Any,
        down: torch.Tensor,
        up: torch.Tensor,
        magnitude: torch.Tensor,
        scale: float,
    ) -> None:
        super().__init__(base, down, up, scale)
        self.magnitude = magnitude
        # The magnitudes start as the frozen weight's.
        self.register_buffer("frozen_lengths", magnitude.detach().clone())

    def adapted(self, x: torch.Tensor) -> torch.Tensor:
        # The paper leaves the lengths out of the gradient, in its section 4.3.
        with torch.no_grad():
            lengths = self._lengths()
        # Less one, since 16 bits are too coarse for a gain near it.
        excess = (self.magnitude / lengths - 1).to(x.dtype)
        return super().adapted(torch.addcmul(x, x, excess))

    def _lengths(self) -> torch.Tensor:
        """Of the columns of `weight + scale * up @ down`, which is never built."""
        up, down = self.up.flatten(1), self.down.flatten(1).float()
        weight = _frozen_weight(self.base, up.dtype).flatten(1)
        overlap = 2 * (up.T @ weight).float() + self.scale * (up.T.float() @ up.float()) @ down
        growth = _sum_columns((self.scale * down * overlap).view(self.down.shape))
        return (self.frozen_lengths.square() + growth).clamp(min=_LEAST_SQUARE).sqrt()


def _frozen_weight(layer: Any, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(layer, QuantisedLinear):
        return dequantize(layer.codes, layer.scales, layer.levels, dtype).to(dtype)
    weight: torch.Tensor = layer.weight.detach().to(dtype)
    return weight


def _sum_columns(weight: torch.Tensor) -> torch.Tensor:
    return weight.sum([0, *range(2, weight.ndim)], keepdim=True)
