"""LoKr (Yeh et al., 2024): the change is `scale * kron(mix, up @ down)`, or `kron(mix, whole)`.

It is never built. One small layer serves each group of the inputs, and `mix` combines the groups.
"""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import conv2d, linear

from impasto.engine.adapters.layer import AdaptedLayer


class LokrLayer(AdaptedLayer):
    def __init__(
        self,
        base: Any,
        mix: torch.Tensor,
        scale: float,
        down: torch.Tensor | None = None,
        up: torch.Tensor | None = None,
        whole: torch.Tensor | None = None,
    ) -> None:
        super().__init__(base, scale)
        first = down if whole is None else whole
        assert first is not None
        self.mix, self.first, self.up = mix, first, up

    def adapted(self, x: torch.Tensor) -> torch.Tensor:
        is_convolution = isinstance(self.base, nn.Conv2d)
        return self.plus(self._convolved if is_convolution else self._multiplied, x)

    def _multiplied(self, x: torch.Tensor) -> torch.Tensor:
        hidden = linear(x.unflatten(-1, (self.mix.shape[1], -1)), self.first)
        mixed = linear(hidden.mT, self.mix).mT
        return (mixed if self.up is None else linear(mixed, self.up)).flatten(-2)

    def _convolved(self, x: torch.Tensor) -> torch.Tensor:
        batch = len(x)
        hidden = self.product(x.reshape(batch * self.mix.shape[1], -1, *x.shape[2:]), self.first)
        mixed = self.mix @ hidden.reshape(batch, self.mix.shape[1], -1)
        mixed = mixed.reshape(-1, *hidden.shape[1:])
        output = mixed if self.up is None else conv2d(mixed, self.up)
        return output.reshape(batch, -1, *output.shape[2:])
