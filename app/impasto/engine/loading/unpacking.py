"""Decodes the packed rows of a quantized file, on the device that holds them.

These are static tensor operations, and every constant is cached on the device by a pass's warm-up,
so a graph can capture them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding
from torch.overrides import TorchFunctionMode

from impasto.models.quantized.comfy import ROW_SCALE_BYTES, ComfyPacking, hadamard, levels_of
from impasto.models.quantized.gguf_file import GgufPacking, block_of
from impasto.models.quantized.packed import PackedTensor, Packing
from impasto.models.tensors import Array

# How many weights are decoded at once, which bounds the decoders' work space.
_CHUNK_ON_CPU, _CHUNK_ON_GPU = 2**19, 2**24


def unpack(
    codes: Tensor, packing: Packing, input_scales: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Decode rows, which may have any leading dimensions."""
    rows = codes.reshape(-1, packing.row_bytes)
    weights = rows.new_empty((len(rows), packing.width), dtype=dtype)
    step = max(1, (_CHUNK_ON_CPU if rows.is_cpu else _CHUNK_ON_GPU) // packing.width)
    for chunk, into in zip(rows.split(step), weights.split(step), strict=True):
        if isinstance(packing, ComfyPacking):
            _decode_comfy(chunk, packing, into)
        else:
            assert isinstance(packing, GgufPacking)
            _decode_gguf(chunk, packing, into)
    if input_scales is not None:
        weights *= input_scales
    return weights.view(*codes.shape[:-1], packing.width)


def read_unpacked(tensor: PackedTensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    if not tensor.can_stay_packed:
        return torch.from_numpy(tensor.values()).to(device, dtype, copy=True)
    codes = torch.from_numpy(tensor.bits()).to(device)
    return unpack(codes, tensor.packing, read_input_scales(tensor, device), dtype).view(
        tensor.shape
    )


def read_input_scales(tensor: PackedTensor, device: torch.device) -> Tensor | None:
    scales = tensor.input_scales
    return torch.from_numpy(scales.values()).to(device) if scales else None


def _decode_comfy(rows: Tensor, packing: ComfyPacking, into: Tensor) -> None:
    form, device = packing.format, rows.device
    scales = rows[:, :ROW_SCALE_BYTES].flatten().clone().view(torch.float32).view(-1, 1, 1)
    if packing.groups:
        table = _on_device(levels_of, form.group_scales, device, torch.float32)
        scales = scales * embedding(rows[:, ROW_SCALE_BYTES : packing.codes_start].int(), table)
    codes = rows[:, packing.codes_start :]
    if form.levels == "int8":
        values = codes.view(torch.int8)
    else:
        values = embedding(codes.int(), _on_device(levels_of, form.levels, device, into.dtype))
    if packing.rotation:
        # Codes are small integers, for which fp16 is more exact than bf16. A CPU is slow in both.
        dtype = torch.float32 if rows.is_cpu or into.dtype == torch.float32 else torch.float16
        rotation = _on_device(hadamard, packing.rotation, device, dtype)
        values = values.to(dtype).reshape(-1, packing.rotation) @ rotation
    shape = len(rows), packing.groups or 1, -1
    # The product is in fp32, and is rounded only as it is written.
    torch.mul(values.reshape(shape), scales, out=into.view(shape))


def _decode_gguf(rows: Tensor, packing: GgufPacking, into: Tensor) -> None:
    weights, size = block_of(packing.kind)
    # GGUF's scales are in fp16, and bf16 would round them.
    dtype = torch.float32 if into.dtype == torch.float32 else torch.float16
    decoder = gguf_decoders()[packing.kind]
    with _CachedConstants():
        values = decoder(rows.view(-1, size), weights, size, dtype)
    into.copy_(values.reshape(into.shape))


@functools.cache
def gguf_decoders() -> dict[str, Callable[..., Tensor]]:
    from diffusers.quantizers.gguf.utils import dequantize_functions

    return {kind.name: decoder for kind, decoder in dequantize_functions.items()}


class _CachedConstants(TorchFunctionMode):
    """diffusers' decoders copy their constants from the CPU in each call, which no graph can."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.tensor:
            return _constant(tuple(args[0]), **kwargs or {})
        return func(*args, **kwargs or {})


@functools.cache
def _constant(values: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, device=device, dtype=dtype)


@functools.cache
def _on_device(
    table: Callable[[Any], Array], key: object, device: torch.device, dtype: torch.dtype
) -> Tensor:
    return torch.tensor(table(key), device=device, dtype=dtype)
