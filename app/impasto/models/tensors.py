"""Reads and writes safetensors files, a tensor at a time and without torch."""

import functools
import json
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic_core import SchemaValidator, core_schema, from_json

from impasto_system.errors import Refused
from impasto_system.files import replacing

_LONGEST_HEADER = 100_000_000
_AGAIN = "Download it again, whole."
# How a file begins, what it then is, and the remedy.
_IMPOSTORS = (
    (rb"\Z", "is empty", _AGAIN),
    (
        rb"version https://git-lfs",
        "is a Git LFS pointer, and not the weights that it points to",
        "Run `git lfs pull` in its folder, or download the file itself.",
    ),
    (
        rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]",
        "is a web page saved under a model's name",
        "Log in to the site, and use its download button rather than the page's address.",
    ),
    (
        rb'\s*\{\s*"',
        "is a server's message saved under a model's name",
        "Log in to the site, and download it again.",
    ),
    (
        rb"GGUF",
        "is a GGUF file, which Impasto cannot read",
        "Use the model's .safetensors file, in fp8 or wider. Impasto shrinks it to fit the card.",
    ),
    (
        rb"PK\x03\x04|\x80[\x02-\x05]",
        "is a pickled checkpoint or an archive. A pickle can run code, so it is not opened",
        "Download the model as .safetensors.",
    ),
)

_SIZE = core_schema.int_schema(ge=0, lt=2**63, strict=True)
_FIELDS = {
    "dtype": core_schema.str_schema(),
    "shape": core_schema.list_schema(_SIZE, max_length=32),
    "data_offsets": core_schema.list_schema(_SIZE, min_length=2, max_length=2),
}
_ENTRY = SchemaValidator(
    core_schema.typed_dict_schema(
        {name: core_schema.typed_dict_field(schema) for name, schema in _FIELDS.items()}
    )
)
_OFFSET = SchemaValidator(_SIZE)


@dataclass(frozen=True)
class Header:
    path: Path
    # Each has a `dtype`, a `shape` and `data_offsets`, which count from `data_start`.
    tensors: dict[str, dict[str, Any]]
    metadata: dict[str, str]
    data_start: int

    @functools.cached_property
    def listing(self) -> str:
        """The names, each between line breaks: one text is much quicker to search."""
        return "\n".join(("", *self.tensors, ""))

    def checked(self, name: str) -> dict[str, Any]:
        try:
            entry: dict[str, Any] = _ENTRY.validate_python(self.tensors[name])
        except ValueError as error:
            raise damaged(self.path) from error
        return entry


def read_header(path: Path) -> Header:
    header = skim_header(path)
    return replace(header, tensors={name: header.checked(name) for name in header.tensors})


def skim_header(path: Path) -> Header:
    """In half the time, for a reader that needs few entries and takes them by `checked`."""
    try:
        with path.open("rb") as file:
            size, start = os.fstat(file.fileno()).st_size, file.read(64)
            length = int.from_bytes(start[:8], "little")
            if length > _LONGEST_HEADER or start[8:9] != b"{":
                raise _not_safetensors(path, start)
            file.seek(8)
            text = file.read(length)
    except OSError as error:
        cause = f"Could not read {path}: {error.strerror}."
        raise Refused(cause, "Check the path, and that its drive is connected.") from error
    if len(text) < length:
        raise Refused(f"{path} is cut off: even its header is not whole.", _AGAIN)
    try:
        tensors = from_json(text)
        notes = dict(tensors.pop("__metadata__", None) or {})
        last = max([entry["data_offsets"][1] for entry in tensors.values()], default=0)
        end = 8 + length + _OFFSET.validate_python(last)
    except (ValueError, TypeError, LookupError) as error:
        raise damaged(path) from error
    metadata = {key: note for key, note in notes.items() if isinstance(note, str)}
    if size < end:
        raise Refused(f"{path} is cut off: it has {size:,} of its {end:,} bytes.", _AGAIN)
    return Header(path, tensors, metadata, 8 + length)


def damaged(path: Path) -> Refused:
    return Refused(f"{path} is damaged: its header makes no sense.", _AGAIN)


def _not_safetensors(path: Path, start: bytes) -> Refused:
    for pattern, what, remedy in _IMPOSTORS:
        if re.match(pattern, start):
            return Refused(f"{path} {what}.", remedy)
    return Refused(f"{path} is cut off, or is not a safetensors file.", _AGAIN)


Array = np.ndarray[Any, Any]
# By their names in a file: the name in torch, and the bytes of one value.
TYPES = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "I64": ("int64", 8),
    "I32": ("int32", 4),
    "I16": ("int16", 2),
    "I8": ("int8", 1),
    "U8": ("uint8", 1),
    "BOOL": ("bool", 1),
}
# ComfyUI's older and newer name for what a layer's fp8 weight is multiplied by.
SCALES = ("scale_weight", "weight_scale")
_NO_WEIGHT = re.compile(
    rf"(^|\.)({'|'.join(SCALES)}|scale_input|input_scale|comfy_quant|scaled_fp8|spiece_model)$"
)


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: str
    width: int
    shape: tuple[int, ...]
    offset: int
    scale: "StoredTensor | None" = None
    # The file has the two halves of its rows the other way round.
    is_swapped: bool = False
    is_transposed: bool = False

    @property
    def size(self) -> int:
        return self.width * math.prod(self.shape)

    @property
    def is_fp8(self) -> bool:
        return self.dtype.startswith("float8")

    @property
    def is_half(self) -> bool:
        return self.dtype in ("float16", "bfloat16")

    def rows(self, start: int, end: int) -> Self:
        offset = self.offset + start * (self.size // self.shape[0])
        return replace(self, shape=(end - start, *self.shape[1:]), offset=offset)

    def bits(self) -> Array:
        """As integers of the same width, since numpy has neither bf16 nor fp8."""
        count = math.prod(self.shape)
        try:
            bits = np.fromfile(self.path, f"<i{self.width}", count, offset=self.offset)
        except OSError as error:
            cause = f"Could not read {self.path}: {error.strerror}."
            raise Refused(cause, "Check that its drive is connected.") from error
        if len(bits) < count:
            raise Refused(f"{self.path} changed while it was being read.", "Try again.")
        if self.is_transposed:
            return np.ascontiguousarray(bits.reshape(self.shape[::-1]).T)
        return (swap_halves(bits) if self.is_swapped else bits).reshape(self.shape)

    def values(self) -> Array:
        """In fp32, with any scale multiplied in."""
        bits = self.bits()
        if self.is_fp8:
            values = _fp8_values(self.dtype)[bits.view(np.uint8)]
        elif self.dtype == "bfloat16":
            values = np.left_shift(bits, 16, dtype=np.int32).view(np.float32)
        else:
            values = bits.view(self.dtype).astype(np.float32, copy=False)
        if self.scale:
            values *= self.scale.values().item()
        return values

    def meanings(self) -> Array:
        """What each of the 256 bytes stands for in this fp8 tensor, in fp32."""
        return _fp8_values(self.dtype) * (self.scale.values().item() if self.scale else 1)

    def bits_in(self, dtype: str) -> Array:
        """With any scale multiplied in."""
        if self.is_fp8:
            # Rounding what the 256 bytes mean is far quicker than rounding every weight.
            return to_bits(self.meanings(), dtype)[self.bits().view(np.uint8)]
        is_as_stored = dtype == self.dtype and not self.scale
        return self.bits() if is_as_stored else to_bits(self.values(), dtype)


def stored_tensors(header: Header, prefix: str = "") -> dict[str, StoredTensor]:
    """The weights whose names begin so, without that beginning."""
    pieces = {}
    for name in header.tensors:
        if name.startswith(prefix) and not _NO_WEIGHT.search(name):
            names = (name.removesuffix("weight") + scale for scale in SCALES)
            scale = next(
                (stored_tensor(header, each) for each in names if each in header.tensors), None
            )
            pieces[name.removeprefix(prefix)] = replace(stored_tensor(header, name), scale=scale)
    return pieces


def stored_tensor(header: Header, name: str) -> StoredTensor:
    entry = header.tensors[name]
    try:
        (dtype, width), (start, end) = TYPES[entry["dtype"]], entry["data_offsets"]
        piece = StoredTensor(
            header.path, dtype, width, tuple(entry["shape"]), header.data_start + start
        )
        if start >= 0 and piece.size == end - start:
            return piece
    except (LookupError, TypeError, ValueError) as error:
        raise damaged(header.path) from error
    raise damaged(header.path)


def swap_halves(rows: Array) -> Array:
    return np.roll(rows, len(rows) // 2, axis=0)


def to_bits(values: Array, dtype: str) -> Array:
    """Rounds fp32 to the nearest value of a type, and uses `values` up."""
    if dtype != "bfloat16":
        rounded = values.astype(dtype, copy=False)
        return rounded.view(f"<i{rounded.itemsize}")
    bits = values.view(np.uint32)
    bits += (bits >> 16) & 1
    bits += 0x7FFF
    bits >>= 16
    return bits.astype(np.uint16).view(np.int16)


@functools.cache
def _fp8_values(dtype: str) -> Array:
    """What each byte means."""
    byte = np.arange(256, dtype=np.uint16)
    if dtype == "float8_e5m2":
        values = (byte << 8).view(np.float16).astype(np.float32)
        # Some are signalling NaNs, about which numpy warns when the table is scaled.
        return np.where(np.isnan(values), np.float32("nan"), values)
    # Laid into fp16's fields, whose exponent has a bias of 15 in place of 7.
    values = ((byte & 0x80) << 8 | (byte & 0x7F) << 7).view(np.float16).astype(np.float32) * 256
    values[[0x7F, 0xFF]] = np.nan
    return values


Arrays = dict[str, np.ndarray[Any, Any]]


# By their names in numpy and torch: the name in the file, and the bytes of one value.
_TYPES = {name: (stored, width) for stored, (name, width) in TYPES.items()}


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is fetched only when its turn comes. `read` may give it as plain bytes."""

    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray[Any, Any]]


Storable = Mapping[str, np.ndarray[Any, Any] | LazyTensor]


def write_tensors(path: Path, tensors: Storable, metadata: Mapping[str, str]) -> None:
    # The widest first, so that each is aligned.
    ordered = sorted(tensors, key=lambda name: -_TYPES[str(tensors[name].dtype)][1])
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    start = 0
    for name in ordered:
        (kind, width), shape = _TYPES[str(tensors[name].dtype)], tensors[name].shape
        end = start + width * math.prod(shape)
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": (start, end)}
        start = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in (tensors[name] for name in ordered):
            array = tensor.read() if isinstance(tensor, LazyTensor) else tensor
            file.write(np.ascontiguousarray(array).data)
