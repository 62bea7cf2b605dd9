"""The attention kernels that come in packages of their own: flash-attn and AITER."""

import importlib
from collections.abc import Callable

import torch

# Query, key and value as batch, tokens, heads, head size; and the scale.
Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, float], torch.Tensor]

_DEVICE = "cuda"
_LARGEST_HEAD = 256


def load_kernel(name: str) -> Kernel:
    return {"flash_attn": _flash_attn, "aiter": _aiter}[name]()


def can_serve(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, grouped: bool) -> bool:
    """Tell whether these kernels take such tensors, given in torch's layout: heads first."""
    return (
        query.device.type == _DEVICE
        and query.dtype == key.dtype == value.dtype
        and query.dtype in (torch.float16, torch.bfloat16)
        and query.ndim == key.ndim == 4
        and key.shape == value.shape
        and query.shape[0] == key.shape[0]
        and (query.shape[1] == key.shape[1] or grouped)
        and query.shape[3] % 8 == 0
        and query.shape[3] <= _LARGEST_HEAD
        and query.stride(3) == key.stride(3) == value.stride(3) == 1
    )


def _flash_attn() -> Kernel:
    attend = importlib.import_module("flash_attn").flash_attn_func
    return lambda query, key, value, scale: attend(query, key, value, softmax_scale=scale)


def _aiter() -> Kernel:
    package = importlib.import_module("aiter")
    if not hasattr(package, "flash_attn_func"):
        # On Windows it has only its Triton kernels.
        package = importlib.import_module("aiter.ops.triton.attention.mha")
    attend = package.flash_attn_func
    # Its backward pass needs `return_lse`, and is faster when it need not be deterministic.
    return lambda query, key, value, scale: attend(
        query, key, value, softmax_scale=scale, return_lse=True, deterministic=False
    )[0]
