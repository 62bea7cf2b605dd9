"""Frozen layers that hold their weight as its file has it, and widen it only while in use."""

import functools
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from impasto.engine.loading.unpacking import read_input_scales, unpack
from impasto.engine.tensors import read_tensor
from impasto.models.quantized.packed import PackedTensor, Packing
from impasto.models.tensors import StoredTensor

_STORABLE_LAYERS = nn.Linear | nn.Conv2d | nn.Conv3d | nn.Embedding


def can_stay_as_stored(tensor: StoredTensor, dtype: torch.dtype) -> bool:
    """Tell whether a weight takes less room as its file has it than in `dtype`."""
    is_half = tensor.dtype in ("float16", "bfloat16") and not tensor.scale
    return (tensor.is_fp8 or is_half) and tensor.itemsize < dtype.itemsize


def can_hold(layer: nn.Module, tensor: StoredTensor) -> bool:
    """Tell whether a layer can work with its weight as stored."""
    if isinstance(layer, nn.Embedding) and isinstance(tensor, PackedTensor):
        return tensor.row_count == layer.num_embeddings
    return isinstance(layer, _STORABLE_LAYERS)


def read_codes(tensor: StoredTensor, device: torch.device) -> torch.Tensor:
    """Read a weight unconverted, and fp8 as plain bytes."""
    codes = read_tensor(tensor)
    return (codes.view(torch.uint8) if tensor.is_fp8 else codes).to(device)


class StoredLayer(nn.Module):
    """A mix-in that keeps the weight as stored. The layer keeps its attributes and `forward`."""

    codes: torch.Tensor
    # A table from fp8 code to value. A CPU looks values up four times as fast as it converts fp8.
    fp8_table: torch.Tensor | None
    # For a quantized file's weight, whose codes are packed rows.
    packing: Packing | None = None
    input_scales: torch.Tensor | None
    weight_shape: tuple[int, ...]
    compute_dtype: torch.dtype
    is_swapped: bool

    @property
    def weight(self) -> torch.Tensor:
        return self._dequantize(self.codes).view(self.weight_shape)

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # A swapped block is already under gradient checkpointing as a whole.
        if self.is_swapped or not x.requires_grad:
            return super().forward(x, *args, **kwargs)
        # Checkpoint, or autograd would keep the upcast weight. The rerun stops after the upcast.
        return checkpoint(
            super().forward, x, *args, use_reentrant=False, preserve_rng_state=False, **kwargs
        )

    def _dequantize(self, codes: torch.Tensor) -> torch.Tensor:
        if self.packing:
            return unpack(codes, self.packing, self.input_scales, self.compute_dtype)
        if self.fp8_table is None:
            return codes.to(self.compute_dtype)
        return self.fp8_table.index_select(0, codes.flatten().int()).view(codes.shape)


class _StoredEmbedding(StoredLayer, nn.Embedding):  # type: ignore[override]
    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        # Only the rows that are asked for: a whole vocabulary can take gigabytes.
        return self._dequantize(self.codes[ids])


def keep_stored_dtype(
    layer: nn.Module,
    codes: torch.Tensor,
    fp8_table: torch.Tensor | None,
    dtype: torch.dtype,
    is_swapped: bool,
) -> None:
    """Make a layer a `StoredLayer` that computes in `dtype`. In place, since others may hold it."""
    del layer.weight
    own: type = type(layer)
    layer.__class__ = _stored_class(own)
    assert isinstance(layer, StoredLayer)
    # Store `data`, since a view would keep its base in VRAM after a move to RAM.
    layer.register_buffer("codes", codes.data)
    layer.register_buffer("fp8_table", fp8_table)
    layer.weight_shape, layer.compute_dtype, layer.is_swapped = codes.shape, dtype, is_swapped


def mark_as_packed(layer: nn.Module, tensor: PackedTensor) -> None:
    """Tell a `StoredLayer` that its codes are this tensor's packed rows."""
    assert isinstance(layer, StoredLayer)
    layer.packing, layer.weight_shape = tensor.packing, tensor.shape
    layer.register_buffer("input_scales", read_input_scales(tensor, layer.codes.device))


@functools.cache
def _stored_class(own: type) -> type[StoredLayer]:
    if own is nn.Embedding:
        return _StoredEmbedding
    return type(f"Stored{own.__name__}", (StoredLayer, own), {})
