"""What every kind of adapted layer shares."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.functional import conv2d, linear
from torch.utils.checkpoint import checkpoint

from impasto.adapters.shapes import Shape
from impasto.engine.loading.quantised import QuantisedLinear
from impasto.engine.loading.stored_layers import StoredLayer


def weight_shape(layer: nn.Module) -> Shape:
    assert isinstance(layer, nn.Linear | nn.Conv2d | QuantisedLinear)
    if isinstance(layer, StoredLayer):
        return tuple(layer.codes.shape)
    return tuple((layer if isinstance(layer, QuantisedLinear) else layer.weight).shape)


class AdaptedLayer(nn.Module):
    """A frozen layer, and `scale` times a trained change to its weight."""

    def __init__(self, base: Any, scale: float) -> None:
        super().__init__()
        self.base, self.scale, self.is_on = base, scale, True

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self.adapted(x) if self.is_on else self.base(x)
        return output

    def adapted(self, x: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def product(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """What the frozen layer would give with that weight and no bias."""
        base = self.base
        if isinstance(base, nn.Conv2d):
            return conv2d(x, weight, None, base.stride, base.padding, base.dilation)
        return linear(x, weight)

    def plus(self, change: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        """What `change` builds is not kept for the backward pass, but built again there."""
        added = checkpoint(change, x, use_reentrant=False, preserve_rng_state=False)
        return torch.add(self.base(x), added, alpha=self.scale)
