"""Reads ComfyUI's quantized layers, which are safetensors tensors with a description in JSON.

A weight is its code's level, times its row's scale, times its group's scale if it has one. A
packed row holds the row's scale in fp32, then a byte for each group's scale, then the codes.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from impasto.models.quantized.packed import PackedTensor, Packing, UnreadableQuantization
from impasto.models.tensors import SCALES, Array, Header, StoredTensor, load_dtypes
from impasto_system.documents import load_json

ROW_SCALE_BYTES = 4
_DESCRIPTIONS_KEY = "_quantization_metadata"
_USUAL_ROTATION = 256
# cuBLAS keeps the groups' scales in tiles of this many rows and columns.
_TILE_ROWS, _TILE_COLUMNS = 128, 4
# The ends of tensor names that give other programs' formats away.
_FOREIGN = {
    "weight_scale_inv": "block-scaled fp8 (as in Qwen's own FP8 releases)",
    ".absmax": "quantized to NF4 or FP4 by bitsandbytes",
    ".qweight": "quantized by Nunchaku (SVDQuant), GPTQ or AWQ",
    ".weight._data": "quantized by Quanto",
}
_MARKS = (*SCALES, *_FOREIGN)


class Format(NamedTuple):
    title: str
    # The dtype of the codes in the file, and that of the numbers which they stand for.
    stored: str
    levels: str
    codes_per_byte: int = 1
    # How many weights share a scale within a row, and the dtype of those scales.
    group: int = 0
    group_scales: str = ""


_FORMATS = {
    "int8_tensorwise": Format("int8", "int8", "int8"),
    "float8_e4m3fn": Format("fp8", "float8_e4m3fn", "float8_e4m3fn"),
    "float8_e5m2": Format("fp8", "float8_e5m2", "float8_e5m2"),
    "mxfp8": Format("MXFP8", "float8_e4m3fn", "float8_e4m3fn", 1, 32, "float8_e8m0fnu"),
    "nvfp4": Format("NVFP4", "uint8", "float4_e2m1fn", 2, 16, "float8_e4m3fn"),
}


@dataclass(frozen=True, kw_only=True)
class ComfyPacking(Packing):
    format: Format
    # The size of the groups of inputs that were rotated before rounding (ConvRot), or 0.
    rotation: int = 0

    @property
    def title(self) -> str:
        return f"rotated {self.format.title}" if self.rotation else self.format.title

    @property
    def groups(self) -> int:
        return self.width // self.format.group if self.format.group else 0

    @property
    def codes_start(self) -> int:
        return ROW_SCALE_BYTES + self.groups

    @property
    def row_bytes(self) -> int:
        return self.codes_start + self.width // self.format.codes_per_byte

    def decode(self, rows: Array) -> Array:
        scales = rows[:, :ROW_SCALE_BYTES].copy().view("<f4")[..., None]
        if self.groups:
            of_groups = rows[:, ROW_SCALE_BYTES : self.codes_start]
            scales = scales * levels_of(self.format.group_scales)[of_groups]
        values = levels_of(self.format.levels)[rows[:, self.codes_start :]]
        values = values.reshape(len(rows), self.groups or 1, -1)
        values *= scales
        if self.rotation:
            values = values.reshape(-1, self.rotation) @ hadamard(self.rotation)
        return np.asarray(values.reshape(len(rows), self.width))


@dataclass(frozen=True, kw_only=True)
class _ComfyTensor(PackedTensor):
    packing: ComfyPacking
    # One for the whole layer, or one for each of its rows. MXFP8 has only its groups'.
    row_scales: StoredTensor | None
    group_scales: StoredTensor | None

    def _read_rows(self, start: int, end: int) -> Array:
        packing = self.packing
        rows = np.empty((end - start, packing.row_bytes), np.uint8)
        scales = self.row_scales.values() if self.row_scales else np.ones(1, np.float32)
        scales = scales.reshape(-1, 1).view(np.uint8)
        rows[:, :ROW_SCALE_BYTES] = scales if len(scales) == 1 else scales[start:end]
        if self.group_scales:
            of_groups = _untiled(self.group_scales.bits().view(np.uint8), packing.groups)
            rows[:, ROW_SCALE_BYTES : packing.codes_start] = of_groups[start:end]
        code_bytes = packing.row_bytes - packing.codes_start
        rows[:, packing.codes_start :] = self._read_bytes(start, end, code_bytes)
        return rows


def comfy_weights(headers: Sequence[Header], prefix: str) -> dict[str, PackedTensor]:
    """Return the packed weights under a prefix, by their whole names.

    A network that has only fp8 with one scale for each layer has none: `StoredTensor` reads that.
    """
    if not any(map(_may_be_quantized, headers)):
        return {}
    layers = _Layers(headers, prefix)
    for ending, what in _FOREIGN.items():
        if any(name.endswith(ending) for name in layers.files):
            raise UnreadableQuantization(headers[0].path, what)
    weights = [name for name in layers.files if name.endswith("weight")]
    if not any(map(layers.needs_packing, weights)):
        return {}
    return {
        name: layers.packed(name)
        for name in weights
        if layers.needs_packing(name) or layers.is_scaled_fp8_matrix(name)
    }


@functools.cache
def levels_of(dtype: str) -> Array:
    """Return what each of the 256 bytes stands for: one number, or two of 4 bits, high first."""
    load_dtypes([dtype])
    codes = np.arange(256, dtype=np.uint8)[:, None]
    if dtype.startswith("float4"):
        codes = np.hstack([codes >> 4, codes & 15])
    return codes.view(dtype).astype(np.float32)


@functools.cache
def hadamard(size: int) -> Array:
    """Return ComfyUI's regular Hadamard matrix. It is symmetric and its own inverse."""
    four = 0.5 - np.eye(4, dtype=np.float32)[::-1]
    return four if size == len(four) else np.kron(hadamard(size // len(four)), four)


def _may_be_quantized(header: Header) -> bool:
    dtypes = {entry["dtype"] for entry in header.tensors.values()}
    return bool(dtypes & {"I8", "U8"}) or any(mark in header.listing for mark in _MARKS)


def _tiles(rows: int, groups: int) -> tuple[int, int]:
    return math.ceil(rows / _TILE_ROWS), math.ceil(groups / _TILE_COLUMNS)


def _untiled(scales: Array, groups: int) -> Array:
    """Put tiled scales back in rows. A tile interleaves its four runs of 32 rows."""
    across = _tiles(0, groups)[1]
    tiles = scales.reshape(-1, across, _TILE_ROWS // 4, 4, _TILE_COLUMNS)
    return tiles.transpose(0, 3, 2, 1, 4).reshape(-1, across * _TILE_COLUMNS)[:, :groups]


class _Layers:
    """The tensors of one network, whichever of its shards each is in."""

    def __init__(self, headers: Sequence[Header], prefix: str) -> None:
        self._headers, self._prefix = headers, prefix
        self.files = {
            name: header for header in headers for name in header.tensors if name.startswith(prefix)
        }

    def needs_packing(self, weight: str) -> bool:
        is_float = self.files[weight].tensors[weight]["dtype"].startswith(("F", "BF"))
        scale = self._beside(weight, *SCALES)
        return not is_float or bool(scale and math.prod(scale.shape) != 1)

    def is_scaled_fp8_matrix(self, weight: str) -> bool:
        codes = self.files[weight].tensor(weight)
        return codes.is_fp8 and len(codes.shape) == 2 and bool(self._beside(weight, *SCALES))

    def packed(self, weight: str) -> PackedTensor:
        codes, description = self.files[weight].tensor(weight), self._description(weight)
        form = _format_of(codes, description)
        odd = UnreadableQuantization(
            codes.path, f"quantized to {form.title} with {weight} in a form that is not ComfyUI's"
        )
        if codes.dtype != form.stored or len(codes.shape) != 2 or not codes.nbytes:
            raise odd
        rows, width = codes.shape[0], codes.shape[1] * form.codes_per_byte
        rotation = _rotation(description) if form.levels == "int8" else 0
        if rotation is None or width % (rotation or form.group or 1):
            raise odd
        packing = ComfyPacking(width=width, format=form, rotation=rotation)
        row_scales, group_scales = self._beside(weight, *SCALES), None
        if form.group:
            row_scales, group_scales = self._beside(weight, "weight_scale_2"), row_scales
        input_scales = self._beside(weight, "pre_quant_scale")
        tiled_bytes = math.prod(_tiles(rows, packing.groups)) * _TILE_ROWS * _TILE_COLUMNS
        if (
            (group_scales.nbytes if group_scales else 0) != tiled_bytes
            or (row_scales and row_scales.shape not in ((), (1,), (1, 1), (rows,), (rows, 1)))
            or not (row_scales or form.title == "MXFP8")
            or (input_scales and input_scales.shape != (width,))
        ):
            raise odd
        return _ComfyTensor(
            "uint8",
            (rows, width),
            codes.path,
            codes.offset,
            packing=packing,
            row_scales=row_scales,
            group_scales=group_scales,
            input_scales=input_scales,
        )

    def _beside(self, weight: str, *names: str) -> StoredTensor | None:
        siblings = (weight.removesuffix("weight") + name for name in names)
        return next((self.files[n].tensor(n) for n in siblings if n in self.files), None)

    def _description(self, weight: str) -> dict[str, Any]:
        """Return a layer's description: from the metadata as ComfyUI prefers, else its tensor."""
        layer = weight.removesuffix(".weight")
        found = self._in_metadata.get(layer) or self._in_metadata.get(layer[len(self._prefix) :])
        if not found and (tensor := self._beside(weight, "comfy_quant")):
            found = _parsed(tensor.bits().tobytes())
        return _table(_table(found).get("params")) | _table(found)

    @functools.cached_property
    def _in_metadata(self) -> dict[str, Any]:
        texts = (header.metadata.get(_DESCRIPTIONS_KEY, "") for header in self._headers)
        tables = (_table(_parsed(text.encode()).get("layers")) for text in texts)
        return {layer: each for table in tables for layer, each in table.items()}


def _format_of(codes: StoredTensor, description: dict[str, Any]) -> Format:
    name = str(description.get("format") or "")
    # ComfyUI's older files call either kind of fp8 e4m3.
    if codes.is_fp8 and (not name or name.startswith("float8")):
        name = codes.dtype
    if name in _FORMATS:
        return _FORMATS[name]
    # Undescribed codes may have been rotated, and nothing in the file would show it.
    what = f"ComfyUI's {name}" if name else f"{codes.dtype} without ComfyUI's description of it"
    raise UnreadableQuantization(codes.path, f"quantized to {what}")


def _rotation(description: dict[str, Any]) -> int | None:
    """Return the size of the rotated groups, 0 if there are none, or None if it cannot be one."""
    if not description.get("convrot"):
        return 0
    size = description.get("convrot_groupsize", _USUAL_ROTATION)
    return next((4**power for power in range(1, 7) if size == 4**power), None)


def _parsed(text: bytes) -> dict[str, Any]:
    try:
        return _table(load_json(text))
    except ValueError:
        return {}


def _table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
