"""Reads and writes safetensors files, a tensor at a time and without torch.

No file is memory-mapped: Windows would lock it, and count all of it as memory in use.
"""

import functools
import importlib
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
from pydantic_core import SchemaValidator, core_schema

from impasto_system.errors import Refused
from impasto_system.files import replacing

Array = np.ndarray[Any, Any]
Arrays = dict[str, Array]

# Each dtype's name in a file, and its name in numpy and torch.
DTYPE_NAMES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
    "BOOL": "bool",
}
# numpy has these only once ml_dtypes is imported, which takes too long to do for every header.
_ML_DTYPE_SIZES = {"bfloat16": 2} | dict.fromkeys(
    ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn"), 1
)
# ComfyUI's older and newer names for the scale of a layer's fp8 weight.
SCALES = ("scale_weight", "weight_scale")
_NO_WEIGHT = re.compile(
    rf"(^|\.)({'|'.join(SCALES)}|weight_scale_2|pre_quant_scale|scale_input|input_scale"
    r"|comfy_quant|scaled_fp8|spiece_model)$"
)
LONGEST_HEADER = 100_000_000
_AGAIN = "Download it again, whole."
# Files mistaken for safetensors: a pattern for the first bytes, what the file is, and advice.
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
        "is a GGUF file, which Impasto reads only as a model or a text encoder",
        "Use a .safetensors file here.",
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
_HEADER = SchemaValidator(
    core_schema.typed_dict_schema(
        {"__metadata__": core_schema.typed_dict_field(core_schema.any_schema(), required=False)},
        extra_behavior="allow",
        extras_schema=core_schema.typed_dict_schema(
            {name: core_schema.typed_dict_field(schema) for name, schema in _FIELDS.items()}
        ),
    )
)


@dataclass(frozen=True)
class _Tensor:
    dtype: str
    shape: tuple[int, ...]

    @property
    def itemsize(self) -> int:
        return _ML_DTYPE_SIZES.get(self.dtype) or np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return self.itemsize * math.prod(self.shape)


@dataclass(frozen=True)
class LazyTensor(_Tensor):
    """A tensor that is made only when it is written. `read` may give it as plain bytes."""

    read: Callable[[], Array]


@dataclass(frozen=True)
class StoredTensor(_Tensor):
    """Where a tensor lies in its file. Nothing is read until it is asked for."""

    path: Path
    offset: int
    scale: "StoredTensor | None" = None
    # The file has the two halves of its rows the other way round.
    is_swapped: bool = False
    is_transposed: bool = False

    @property
    def is_fp8(self) -> bool:
        return self.dtype.startswith("float8")

    def rows(self, start: int, end: int) -> Self:
        offset = self.offset + start * (self.nbytes // self.shape[0])
        return replace(self, shape=(end - start, *self.shape[1:]), offset=offset)

    def bits(self) -> Array:
        """Read the raw bits as integers of the same width, which torch can view as any dtype."""
        count = math.prod(self.shape)
        try:
            bits = np.fromfile(self.path, f"<i{self.itemsize}", count, offset=self.offset)
        except OSError as error:
            raise unreadable(self.path, error) from error
        if len(bits) < count:
            raise Refused(f"{self.path} changed while it was being read.", "Try again.")
        if self.is_transposed:
            return np.ascontiguousarray(bits.reshape(self.shape[::-1]).T)
        return (swap_halves(bits) if self.is_swapped else bits).reshape(self.shape)

    def values(self, dtype: str = "float32") -> Array:
        """Read the values in `dtype`, with any scale multiplied in."""
        load_dtypes([self.dtype, dtype])
        if self.is_fp8:
            # Rounding the 256 possible values is far quicker than rounding every weight.
            return np.asarray(self.fp8_table().astype(dtype)[self.bits().view(np.uint8)])
        values = self.bits().view(self.dtype)
        if self.scale:
            values = values.astype(np.float32, copy=False)
            values *= self.scale_factor()
        return values.astype(dtype, copy=False)

    def scale_factor(self) -> float:
        return float(self.scale.values().item()) if self.scale else 1.0

    def fp8_table(self) -> Array:
        """Return a 256-entry fp32 table from fp8 code to scaled value."""
        load_dtypes([self.dtype])
        codes = np.arange(256, dtype=np.uint8)
        return codes.view(self.dtype).astype(np.float32) * self.scale_factor()


@dataclass(frozen=True, kw_only=True)
class InterleavedPart(StoredTensor):
    """One part of a fused layer whose parts take turns. It is read through the whole, in fp32."""

    whole: StoredTensor
    place: int
    # The rows of one turn.
    turn: int

    @classmethod
    def all_of(cls, whole: StoredTensor, count: int, turn: int) -> list[Self]:
        shape = (whole.shape[0] // count, *whole.shape[1:])
        return [
            cls("float32", shape, whole.path, whole.offset, whole=whole, place=place, turn=turn)
            for place in range(count)
        ]

    def bits(self) -> Array:
        heads, count = self.shape[0] // self.turn, self.whole.shape[0] // self.shape[0]
        own = self.whole.values().reshape(heads, count, -1)[:, self.place]
        return np.ascontiguousarray(own).reshape(self.shape).view(np.int32)


@dataclass(frozen=True, kw_only=True)
class BankedHead(StoredTensor):
    """One head of a layout's `HeadBank`. It is read through the whole, in fp32."""

    whole: StoredTensor
    place: int

    @classmethod
    def all_of(cls, whole: StoredTensor, count: int) -> list[Self]:
        shape = (whole.shape[0] // count, *whole.shape[1:])
        return [
            cls("float32", shape, whole.path, whole.offset, whole=whole, place=place)
            for place in range(count)
        ]

    def bits(self) -> Array:
        heads = self.whole.values().reshape(-1, *self.shape)
        own: Array = heads[0] + heads[self.place] if self.place else heads[0]
        return own.view(np.int32)


Storable = Mapping[str, Array | LazyTensor]


@dataclass(frozen=True)
class Header:
    """A file's list of tensors, and its metadata."""

    path: Path
    # Each has a `dtype`, a `shape` and `data_offsets`, which count from `data_start`.
    tensors: dict[str, dict[str, Any]]
    metadata: dict[str, str]
    data_start: int
    file_size: int

    @functools.cached_property
    def listing(self) -> str:
        """All tensor names, each between line breaks: one string is much quicker to search."""
        return "\n".join(("", *self.tensors, ""))

    @property
    def is_whole(self) -> bool:
        """Whether its tensors fill the file exactly, with no gap and no overlap."""
        try:
            spans = sorted((each.offset, each.nbytes) for each in map(self.tensor, self.tensors))
        except Refused:
            return False
        starts = [*(start for start, _ in spans), self.file_size]
        return starts == [self.data_start, *(start + size for start, size in spans)]

    def tensor(self, name: str) -> StoredTensor:
        entry = self.tensors[name]
        start, end = entry["data_offsets"]
        if dtype := DTYPE_NAMES.get(entry["dtype"]):
            tensor = StoredTensor(dtype, tuple(entry["shape"]), self.path, self.data_start + start)
            if tensor.nbytes == end - start:
                return tensor
        raise damaged(self.path)

    def weights(self, prefix: str = "") -> dict[str, StoredTensor]:
        """Return the weights under `prefix`, each with its fp8 scale, by the rest of its name."""
        weights = {}
        for name in self.tensors:
            if name.startswith(prefix) and not _NO_WEIGHT.search(name):
                scales = (name.removesuffix("weight") + scale for scale in SCALES)
                scale = next((self.tensor(each) for each in scales if each in self.tensors), None)
                weights[name.removeprefix(prefix)] = replace(self.tensor(name), scale=scale)
        return weights


def read_header(path: Path) -> Header:
    """Read and check a header. If the file is not safetensors, the error says what it is."""
    try:
        with path.open("rb") as file:
            size, start = os.fstat(file.fileno()).st_size, file.read(64)
            length = int.from_bytes(start[:8], "little")
            if length > LONGEST_HEADER or start[8:9] != b"{":
                raise _not_safetensors(path, start)
            file.seek(8)
            text = file.read(length)
    except OSError as error:
        raise unreadable(path, error) from error
    if len(text) < length:
        raise cut_off(path, "even its header is not whole")
    try:
        tensors = _HEADER.validate_json(text)
        notes = dict(tensors.pop("__metadata__", None) or {})
    except (ValueError, TypeError) as error:
        raise damaged(path) from error
    end = 8 + length + max((entry["data_offsets"][1] for entry in tensors.values()), default=0)
    if size < end:
        raise cut_off(path, f"it has {size:,} of its {end:,} bytes")
    metadata = {key: note for key, note in notes.items() if isinstance(note, str)}
    return Header(path, tensors, metadata, 8 + length, size)


def locate_weights(files: Iterable[Path], prefix: str = "") -> dict[str, StoredTensor]:
    """Return the `weights` of a file, or of all the shards of one."""
    headers = map(read_header, files)
    return {name: each for header in headers for name, each in header.weights(prefix).items()}


def read_tensors(path: Path) -> Arrays:
    """Read a whole file, each tensor in its own dtype. It must hold no fp8."""
    dtypes = {entry["dtype"] for entry in read_header(path).tensors.values()}
    if unknown := [each for each in dtypes if each not in DTYPE_NAMES or each.startswith("F8")]:
        cause = f"{path} holds numbers of the type {min(unknown)}."
        raise Refused(cause, "Use a copy in fp16, bf16 or fp32.")
    load_dtypes(DTYPE_NAMES[each] for each in dtypes)
    try:
        return safetensors.numpy.load_file(path, backend="pread")
    except (safetensors.SafetensorError, OSError, ValueError) as error:
        cause = f"{path} is cut off, or is not a safetensors file ({error})."
        raise Refused(cause, _AGAIN) from error


def write_tensors(path: Path, tensors: Storable, metadata: Mapping[str, str]) -> None:
    """Write a file atomically, one lazy tensor at a time, which safetensors cannot do."""
    stored_names = {name: stored for stored, name in DTYPE_NAMES.items()}
    # The widest first, so that each is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    start = 0
    for name, tensor in ordered:
        dtype, end = stored_names[str(tensor.dtype)], start + tensor.nbytes
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": (start, end)}
        start = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            array = tensor.read() if isinstance(tensor, LazyTensor) else tensor
            file.write(np.ravel(array).view(np.uint8).data)


def swap_halves(rows: Array) -> Array:
    return np.roll(rows, len(rows) // 2, axis=0)


def damaged(path: Path) -> Refused:
    return Refused(f"{path} is damaged: its header makes no sense.", _AGAIN)


def cut_off(path: Path, how: str) -> Refused:
    return Refused(f"{path} is cut off: {how}.", _AGAIN)


def load_dtypes(names: Iterable[str]) -> None:
    if _ML_DTYPE_SIZES.keys() & names:
        importlib.import_module("ml_dtypes")


def unreadable(path: Path, error: OSError) -> Refused:
    cause = f"Could not read {path}: {error.strerror}."
    return Refused(cause, "Check the path, and that its drive is connected.")


def _not_safetensors(path: Path, start: bytes) -> Refused:
    for pattern, what, advice in _IMPOSTORS:
        if re.match(pattern, start):
            return Refused(f"{path} {what}.", advice)
    return Refused(f"{path} is cut off, or is not a safetensors file.", _AGAIN)
