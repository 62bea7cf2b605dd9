"""Fits a vision-language model into a card's memory, with the planner's weight types."""

from typing import NamedTuple

from impasto.captioning.models import Size
from impasto.planning.plan import BYTES_PER_WEIGHT, WeightType
from impasto_backends.policy import Dtype

BATCH_SIZE = 4
# In 16 bits: a batch's key-value cache and activations, and one dequantized layer.
_WORKING_GIB = 1.5
# A quantized layer has a scale for each 64 weights.
_SCALES_PER_WEIGHT = 1 / 64


class Fit(NamedTuple):
    """How the language model's blocks are kept, as in `Plan`. The vision tower stays whole."""

    weights: WeightType = "full"
    stream: float = 0

    def vram_gib(self, size: Size, dtype: Dtype) -> float:
        slots = 2 / size.blocks if self.stream else 0
        rest = size.other_weights * 1e6 * _bytes(dtype) / 2**30 + _WORKING_GIB * _bytes(dtype) / 2
        return self._blocks_gib(size, dtype) * (1 - self.stream + slots) + rest

    def ram_gib(self, size: Size, dtype: Dtype) -> float:
        return self._blocks_gib(size, dtype) * self.stream

    def _blocks_gib(self, size: Size, dtype: Dtype) -> float:
        each: float = _bytes(dtype)
        if self.weights != "full":
            each = BYTES_PER_WEIGHT[self.weights] + each * _SCALES_PER_WEIGHT
        return size.block_weights * 1e6 * each / 2**30


# A default model must fit in one of these. Block swap comes last: each token waits for its copies.
FAITHFUL = Fit(), Fit("int8")
_ALL = *FAITHFUL, *(Fit("nf4", stream) for stream in (0, 0.25, 0.5, 0.75, 1))


def fits(size: Size, dtype: Dtype, vram_gib: float, ram_gib: float) -> list[Fit]:
    """List the ways in which a model fits, the best first."""
    return [
        fit
        for fit in _ALL
        if fit.vram_gib(size, dtype) <= vram_gib and fit.ram_gib(size, dtype) <= ram_gib
    ]


def _bytes(dtype: Dtype) -> int:
    return 4 if dtype == "fp32" else 2
