"""Stands in for torch's attention function, which every model here calls by name."""

import math
from typing import Any

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

_stock_attention = functional.scaled_dot_product_attention
_MOST_SCORES = 32 * 2**20


def use_attention(kernel: str) -> None:
    """For this whole process. Which fused kernel torch picks is `apply_policy`'s business."""
    replacement = {"math": chunked_attention, "cudnn": _attention_with_matched_gradient}
    functional.scaled_dot_product_attention = replacement.get(kernel, _stock_attention)


def chunked_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *arguments: Any,
    **options: Any,
) -> torch.Tensor:
    """Plain attention that never holds the whole matrix of scores: 1.9 GiB in FLUX.1.

    Each chunk of queries is run again in the backward pass, or autograd would keep them all.
    """
    rows = max(1, _MOST_SCORES // (math.prod(query.shape[:-2]) * key.shape[-2]))
    if rows >= query.shape[-2] or arguments or options.get("is_causal"):
        return _stock_attention(query, key, value, attn_mask, *arguments, **options)
    chunks = []
    for start in range(0, query.shape[-2], rows):
        mask, span = attn_mask, slice(start, start + rows)
        if mask is not None and mask.shape[-2] > 1:
            mask = mask[..., span, :]
        inputs = query[..., span, :], key, value, mask
        chunks.append(
            checkpoint(
                _stock_attention, *inputs, use_reentrant=False, preserve_rng_state=False, **options
            )
        )
    return torch.cat(chunks, dim=-2)


def _attention_with_matched_gradient(*arguments: Any, **options: Any) -> torch.Tensor:
    """torch 2.11 reuses cuDNN's backward plan for a gradient of other strides, and reads astray."""
    output = _stock_attention(*arguments, **options)
    if output.requires_grad and not torch.compiler.is_compiling():
        strides = output.stride()
        output.register_hook(lambda gradient: _with_strides(gradient, strides))
    return output


def _with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    if tensor.stride() == strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
