"""AdamW with each moment in one byte, and a scale for each block of them.

The second moment is kept as a logarithm, and the first as a multiple of the second's root. So a
small gradient is as exact as a large one beside it, and no update exceeds AdamW's by much.
"""

import math
from collections.abc import Sequence

import torch
from torch.nn import functional

from impasto.engine.optimizers.adamw import AdamW
from impasto.engine.optimizers.base import descend
from impasto.engine.tensors import Tensors

_BLOCK = 256
# Levels per doubling of a gradient's size, so that a byte spans a range of 2.5 million to 1.
_LEVELS = 12
_LOWEST_LEVEL = -60 * _LEVELS


class AdamW8bit(AdamW):
    def new_state(self, shape: Sequence[int], device: torch.device) -> Tensors:
        blocks = math.ceil(math.prod(shape) / _BLOCK)
        return {
            "step": torch.zeros((), device=device),
            "ratio": torch.zeros(blocks, _BLOCK, dtype=torch.int8, device=device),
            "ratio_unit": torch.zeros(blocks, 1, device=device),
            "level": torch.zeros(blocks, _BLOCK, dtype=torch.uint8, device=device),
            "level_base": torch.full((blocks, 1), float(_LOWEST_LEVEL), device=device),
        }

    def step(
        self, weight: torch.Tensor, gradient: torch.Tensor, state: Tensors, rate: torch.Tensor
    ) -> None:
        step = state["step"].add_(1)
        mean, square = _unpack(state)
        update = self._advance(_in_blocks(gradient), mean, square, step)
        update = update.flatten()[: weight.numel()].view(weight.shape)
        descend(weight, update, rate, self.weight_decay)
        _pack(mean, square, state)


def _in_blocks(values: torch.Tensor) -> torch.Tensor:
    flat, missing = values.flatten(), -values.numel() % _BLOCK
    return (functional.pad(flat, (0, missing)) if missing else flat).view(-1, _BLOCK)


def _unpack(state: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
    size = state["level"].float().add_(state["level_base"]).div_(_LEVELS).exp2_()
    mean = state["ratio"].float().mul_(state["ratio_unit"]).mul_(size)
    return mean, size.square_()


def _pack(mean: torch.Tensor, square: torch.Tensor, state: Tensors) -> None:
    dither = _dither(state["step"])
    level = square.log2_().mul_(_LEVELS / 2).add_(dither).floor_().clamp_(min=_LOWEST_LEVEL)
    base = state["level_base"].copy_(level.amax(1, keepdim=True) - 255)
    state["level"].copy_(level.sub_(base).clamp_(min=0))
    ratio = mean.div_(level.add_(base).div_(_LEVELS).exp2_())
    largest = torch.linalg.vector_norm(ratio, math.inf, dim=1, keepdim=True)
    unit = state["ratio_unit"].copy_(largest.clamp(min=1e-30) / 127)
    state["ratio"].copy_(ratio.div_(unit).add_(dither).floor_().clamp_(-127, 127))


def _dither(step: torch.Tensor) -> torch.Tensor:
    """Return an offset to round by: multiples of the golden ratio, which cover 0 to 1 evenly.

    A step moves a moment by far less than one level, which rounding to the nearest would undo.
    """
    return (step.long() * 40503 % 65536 + 0.5) / 65536
