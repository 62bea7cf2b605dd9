"""What transformers share: latents `B, C, 1, H, W` as patch tokens, positions, and attention."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import functional
from torch.nn.functional import pixel_shuffle, pixel_unshuffle


def as_tokens(latents: torch.Tensor, patch: int) -> torch.Tensor:
    return pixel_unshuffle(latents[:, :, 0], patch).flatten(2).mT


def as_latents(tokens: torch.Tensor, like: torch.Tensor, patch: int) -> torch.Tensor:
    return pixel_shuffle(tokens.mT.unflatten(2, grid_size(like, patch)), patch).unsqueeze(2)


def grid_size(latents: torch.Tensor, patch: int) -> tuple[int, int]:
    """Count the rows and columns of patches."""
    return latents.shape[3] // patch, latents.shape[4] // patch


def positions(latents: torch.Tensor, patch: int, place: int = 0) -> torch.Tensor:
    """Return each token's position: its picture's place, its row and its column."""
    rows, columns = grid_size(latents, patch)
    return grid_points([(place, place + 1), (0, rows), (0, columns)], latents.device)


def grid_points(spans: Iterable[tuple[int, int]], device: torch.device) -> torch.Tensor:
    """Return `points, axes`, given each axis's start and end. The last axis runs fastest."""
    axes = [torch.arange(*span, device=device) for span in spans]
    return torch.stack(torch.meshgrid(axes, indexing="ij"), dim=-1).flatten(0, -2)


def attend(*qkv: torch.Tensor, **options: Any) -> torch.Tensor:
    """Attend over query, key and value of `B, tokens, heads, width`, and join the heads."""
    query, key, value = (each.transpose(1, 2) for each in qkv)
    # Looked up at each call, since `use_attention` replaces it.
    mixed = functional.scaled_dot_product_attention(query, key, value, **options)
    return mixed.transpose(1, 2).flatten(2)
