"""A quantized weight, read as rows of bytes of which each can be decoded alone.

Whatever the file's format, a layer then holds one tensor, which can be split, swapped or indexed
by row without being decoded.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from impasto.models.tensors import Array, StoredTensor, load_dtypes, swap_halves
from impasto_system.errors import Refused

USE_ANOTHER = "Use a copy in 16 bits, in GGUF, or in ComfyUI's fp8, int8 or NVFP4."


class UnreadableQuantization(Refused):
    """A file is quantized in a way that has no decoder. `what` is worded to follow "is"."""

    def __init__(self, path: object, what: str) -> None:
        super().__init__(f"{path} is {what}, which Impasto cannot read.", USE_ANOTHER)
        self.what = what


@dataclass(frozen=True, kw_only=True)
class Packing(ABC):
    """How a row of bytes stands for `width` weights."""

    width: int

    @property
    @abstractmethod
    def title(self) -> str: ...

    @property
    @abstractmethod
    def row_bytes(self) -> int: ...

    @property
    def decodes_on_device(self) -> bool:
        """Whether the engine has a decoder in torch, and need not widen the weight as it loads."""
        return True

    @abstractmethod
    def decode(self, rows: Array) -> Array:
        """Return the rows' weights in fp32."""


@dataclass(frozen=True, kw_only=True)
class PackedTensor(StoredTensor):
    """A weight whose `shape` is that of its values, while its `bits` are the packed rows."""

    packing: Packing
    # Where it begins, if it is a part of a fused layer.
    first_row: int = 0
    # AWQ's factor for each input, which the stored weights were divided by.
    input_scales: StoredTensor | None = None

    @property
    def place(self) -> tuple[Path, int, int]:
        return self.path, self.offset, self.first_row

    @property
    def row_count(self) -> int:
        return self._rows_of(math.prod(self.shape))

    @property
    def nbytes(self) -> int:
        return self.row_count * self.packing.row_bytes

    @property
    def can_stay_packed(self) -> bool:
        return self.packing.decodes_on_device and not self.is_transposed

    def is_packed_as(self, other: StoredTensor | None) -> bool:
        return (
            isinstance(other, PackedTensor)
            and other.packing == self.packing
            and bool(other.input_scales) == bool(self.input_scales)
        )

    def rows(self, start: int, end: int) -> Self:
        first_row = self.first_row + self._rows_of(start * math.prod(self.shape[1:]))
        return replace(self, shape=(end - start, *self.shape[1:]), first_row=first_row)

    def bits(self) -> Array:
        rows = self._read_rows(self.first_row, self.first_row + self.row_count)
        if self.is_swapped and len(rows) % 2:
            raise self._split_within_a_block()
        return swap_halves(rows) if self.is_swapped else rows

    def values(self, dtype: str = "float32") -> Array:
        load_dtypes([dtype])
        values = self.packing.decode(self.bits())
        if self.input_scales:
            values *= self.input_scales.values()
        if self.is_transposed:
            values = np.ascontiguousarray(values.reshape(self.shape[::-1]).T)
        return values.reshape(self.shape).astype(dtype, copy=False)

    def _read_rows(self, start: int, end: int) -> Array:
        return self._read_bytes(start, end, self.packing.row_bytes)

    def _read_bytes(self, start: int, end: int, row_bytes: int) -> Array:
        shape, offset = (end - start, row_bytes), self.offset + start * row_bytes
        return StoredTensor("uint8", shape, self.path, offset).bits().view(np.uint8)

    def _rows_of(self, weights: int) -> int:
        rows, rest = divmod(weights, self.packing.width)
        if rest:
            raise self._split_within_a_block()
        return rows

    def _split_within_a_block(self) -> Refused:
        return UnreadableQuantization(self.path, "quantized in blocks that span several layers")


def title_of(tensors: Iterable[PackedTensor]) -> str | None:
    """Name the quantization that most of these weights have, if there are any."""
    counts: Counter[str] = Counter()
    for tensor in tensors:
        counts[tensor.packing.title] += math.prod(tensor.shape)
    if not counts:
        return None
    ((commonest, _),) = counts.most_common(1)
    return f"{commonest} (mixed)" if len(counts) > 1 else commonest
