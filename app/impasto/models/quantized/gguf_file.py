"""Reads GGUF files. The `gguf` library knows the types and decodes them.

Its reader is not used. It maps the file, and makes several arrays for each token of a text
encoder's vocabulary, which takes seconds. The library is imported only once a file needs it.
"""

import functools
import math
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from impasto.models.quantized.packed import PackedTensor, Packing, UnreadableQuantization
from impasto.models.tensors import (
    DTYPE_NAMES,
    LONGEST_HEADER,
    Array,
    Header,
    StoredTensor,
    cut_off,
    damaged,
    unreadable,
)
from impasto_system.errors import Refused

ARCHITECTURE_KEY = "general.architecture"
# The types that diffusers decodes in torch.
ON_DEVICE = frozenset(
    ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K")
) | {"IQ4_NL", "IQ4_XS"}
_MAGIC, _VERSIONS = b"GGUF", (2, 3)
_USUAL_ALIGNMENT = 32
# ComfyUI-GGUF reshapes a tensor whose rows are not whole blocks, and records its shape here.
_SHAPE_KEY = "comfy.gguf.orig_shape."
_MOST_DIMENSIONS = 8
# A value's type is its place in this text, which holds `struct`'s code for each kind of number.
_VALUE_TYPES = "BbHhIif?saQqd"
_STRING, _ARRAY = "s", "a"


@dataclass(frozen=True, kw_only=True)
class GgufPacking(Packing):
    # The name of a `GGMLQuantizationType`.
    kind: str

    @property
    def title(self) -> str:
        return f"GGUF {self.kind}"

    @property
    def row_bytes(self) -> int:
        weights, size = block_of(self.kind)
        return self.width // weights * size

    @property
    def decodes_on_device(self) -> bool:
        return self.kind in ON_DEVICE

    def decode(self, rows: Array) -> Array:
        import gguf

        return gguf.dequantize(rows, gguf.GGMLQuantizationType[self.kind])


class GgufHeader(Header):
    """A header in safetensors' terms. A `dtype` may also be one of GGUF's quantized types."""

    def tensor(self, name: str) -> StoredTensor:
        entry = self.tensors[name]
        kind, shape = entry["dtype"], tuple(entry["shape"])
        if kind in DTYPE_NAMES:
            return super().tensor(name)
        if not _has_decoder(kind):
            raise UnreadableQuantization(self.path, f"quantized to GGUF's type {kind}")
        block, row = block_of(kind)[0], math.prod(shape[1:])
        packing = GgufPacking(kind=kind, width=block if row % block or not row else row)
        offset = self.data_start + entry["data_offsets"][0]
        return PackedTensor("uint8", shape, self.path, offset, packing=packing)


def is_gguf(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError as error:
        raise unreadable(path, error) from error


def read_gguf_header(path: Path) -> GgufHeader:
    try:
        with path.open("rb") as file:
            header = _Parser(path, file).header()
    except OSError as error:
        raise unreadable(path, error) from error
    except (ValueError, TypeError, LookupError, ZeroDivisionError) as error:
        raise damaged(path) from error
    ends = (entry["data_offsets"][1] for entry in header.tensors.values())
    if header.file_size < (end := header.data_start + max(ends, default=0)):
        raise cut_off(path, f"it has {header.file_size:,} of its {end:,} bytes")
    return header


@functools.cache
def block_of(kind: str) -> tuple[int, int]:
    """Return how many weights a type's block holds, and in how many bytes."""
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]


@functools.cache
def _has_decoder(kind: str) -> bool:
    try:
        weights, size = block_of(kind)
        GgufPacking(kind=kind, width=weights).decode(np.zeros((1, size), np.uint8))
    except (KeyError, NotImplementedError):
        return False
    return True


class _Parser:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file, self._size = path, file, os.fstat(file.fileno()).st_size

    def header(self) -> GgufHeader:
        self._file.seek(len(_MAGIC))
        if self._number("I") not in _VERSIONS:
            cause = f"{self._path} is in a version of GGUF that Impasto cannot read."
            raise Refused(cause, "Use another copy of the model.")
        tensor_count, field_count = self._number("Q"), self._number("Q")
        fields = {self._text(): self._value() for _ in range(field_count)}
        tensors = dict(self._entry(fields) for _ in range(tensor_count))
        end = self._file.tell()
        padding = -end % abs(int(fields.get("general.alignment", _USUAL_ALIGNMENT)))
        metadata = {key: value for key, value in fields.items() if isinstance(value, str)}
        return GgufHeader(self._path, tensors, metadata, end + padding, self._size)

    def _entry(self, fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        import gguf

        name, dimensions = self._text(), self._number("I")
        if dimensions > _MOST_DIMENSIONS:
            raise ValueError("No weight has so many dimensions.")
        stored = [self._number("Q") for _ in range(dimensions)][::-1]
        shape = [abs(int(size)) for size in fields.get(_SHAPE_KEY + name, stored)]
        number, start = self._number("I"), self._number("Q")
        if number not in gguf.GGML_QUANT_SIZES:
            return name, {"dtype": str(number), "shape": shape, "data_offsets": [start, start]}
        kind = gguf.GGMLQuantizationType(number).name
        weights, size = block_of(kind)
        blocks, rest = divmod(math.prod(stored), weights)
        if rest or math.prod(shape) != math.prod(stored):
            raise ValueError("The shape does not match the blocks.")
        return name, {"dtype": kind, "shape": shape, "data_offsets": [start, start + blocks * size]}

    def _value(self) -> Any:
        """Read a value. Of an array, only one that is short enough to be a shape is kept."""
        kind = _VALUE_TYPES[self._number("I")]
        if kind != _ARRAY:
            return self._text() if kind == _STRING else self._number(kind)
        kind, count = _VALUE_TYPES[self._number("I")], self._number("Q")
        if kind == _ARRAY:
            raise ValueError("llama.cpp does not nest arrays.")
        if kind == _STRING:
            for _ in range(count):
                self._read(self._number("Q"))
        elif count <= _MOST_DIMENSIONS:
            return [self._number(kind) for _ in range(count)]
        else:
            self._read(count * struct.calcsize(f"<{kind}"))
        return None

    def _text(self) -> str:
        return self._read(self._number("Q")).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._read(struct.calcsize(f"<{code}")))[0]

    def _read(self, count: int) -> bytes:
        if count > LONGEST_HEADER:
            raise ValueError("No header is so long.")
        if len(content := self._file.read(count)) < count:
            raise cut_off(self._path, "even its header is not whole")
        return content
