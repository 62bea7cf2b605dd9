"""LoHa (Hyeon-Woo et al., 2022): the change is `scale * (up @ down) * (mask_up @ mask_down)`."""

from typing import Any

import torch

from impasto.engine.adapters.layer import AdaptedLayer


class LohaLayer(AdaptedLayer):
    def __init__(
        self,
        base: Any,
        down: torch.Tensor,
        up: torch.Tensor,
        mask_down: torch.Tensor,
        mask_up: torch.Tensor,
        scale: float,
    ) -> None:
        super().__init__(base, scale)
        self.down, self.up, self.mask_down, self.mask_up = down, up, mask_down, mask_up

    def adapted(self, x: torch.Tensor) -> torch.Tensor:
        return self.plus(self._change, x)

    def _change(self, x: torch.Tensor) -> torch.Tensor:
        mask = self.mask_up.flatten(1) @ self.mask_down.flatten(1)
        change = (self.up.flatten(1) @ self.down.flatten(1)) * mask
        return self.product(x, change.view(-1, *self.down.shape[1:]))
