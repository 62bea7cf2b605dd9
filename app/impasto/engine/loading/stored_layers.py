"""Frozen layers that hold their weight as its file does, and widen it only while they use it."""

import functools
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from impasto.models.tensors import StoredTensor

CAN_BE_NARROW = nn.Linear | nn.Conv2d | nn.Conv3d | nn.Embedding


def read_codes(piece: StoredTensor, device: torch.device) -> torch.Tensor:
    bits = torch.from_numpy(piece.bits())
    return bits.view(torch.uint8 if piece.is_fp8 else getattr(torch, piece.dtype)).to(device)


def fp8_table(piece: StoredTensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor | None:
    """Of each byte. A CPU looks them up four times as fast as it converts fp8."""
    return torch.from_numpy(piece.fp8_table()).to(device, dtype) if piece.is_fp8 else None


def narrow_table(table: torch.Tensor, piece: StoredTensor) -> torch.Tensor:
    """One that is only added to something. That widens 16 bits, but not fp8, which bf16 holds."""
    if table.dtype != torch.float32 or piece.scale:
        return table
    return table.to(torch.bfloat16 if piece.is_fp8 else getattr(torch, piece.dtype))


class StoredLayer(nn.Module):
    """Mixed into a layer's own class, so that it keeps its attributes and its `forward`."""

    codes: torch.Tensor
    meanings: torch.Tensor | None
    wide_type: torch.dtype
    is_streamed: bool

    @property
    def weight(self) -> torch.Tensor:
        return self._widened(self.codes)

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # A streamed block is recomputed whole.
        if self.is_streamed or not x.requires_grad:
            return super().forward(x, *args, **kwargs)
        # Autograd would keep the wide weight. The rerun stops once it has that again.
        return checkpoint(
            super().forward, x, *args, use_reentrant=False, preserve_rng_state=False, **kwargs
        )

    def _widened(self, codes: torch.Tensor) -> torch.Tensor:
        if self.meanings is None:
            return codes.to(self.wide_type)
        return self.meanings.index_select(0, codes.flatten().int()).view(codes.shape)


class _NarrowEmbedding(StoredLayer, nn.Embedding):  # type: ignore[override]
    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """Only the rows that are asked for: a whole vocabulary can take gigabytes."""
        return self._widened(self.codes[ids])


def keep_stored_dtype(
    layer: nn.Module,
    codes: torch.Tensor,
    meanings: torch.Tensor | None,
    wide_type: torch.dtype,
    is_streamed: bool,
) -> None:
    """In place, since others may hold the layer."""
    shape = layer.get_parameter("weight").shape
    del layer.weight
    own: type = type(layer)
    layer.__class__ = _narrow_class(own)
    assert isinstance(layer, StoredLayer)
    # A view would keep what it views on the card after it has moved to RAM.
    layer.register_buffer("codes", codes.view(shape).data)
    layer.register_buffer("meanings", meanings)
    layer.wide_type, layer.is_streamed = wide_type, is_streamed


@functools.cache
def _narrow_class(own: type) -> type[StoredLayer]:
    """One for all layers of a class, so that their blocks share compiled code."""
    if own is nn.Embedding:
        return _NarrowEmbedding
    return type(f"Narrow{own.__name__}", (StoredLayer, own), {})
