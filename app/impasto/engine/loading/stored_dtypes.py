"""Loads what is not itself trained, keeping weights in RAM in their file's narrower type."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from impasto.engine.loading.loader import fp8_scales, load, meta_model, weight_tensors
from impasto.engine.loading.placement import Placement, type_of
from impasto.models.folder import ModelFolder
from impasto.models.tensors import StoredTensor


def load_frozen(
    model: ModelFolder,
    component: str,
    device: torch.device,
    dtype: torch.dtype,
    placement: Placement | None = None,
) -> Any:
    if placement or device.type == "cpu":
        told = with_stored_types(placement or Placement(), model, component, device, dtype)
        placement = told if placement or told.narrow else None
    return load(model, component, device, dtype, placement)


def with_stored_types(
    placement: Placement,
    model: ModelFolder,
    component: str,
    device: torch.device,
    dtype: torch.dtype,
) -> Placement:
    """The placement, told which weights their file has in a narrower type than `dtype`."""
    if not any(map(_can_stay, model.stored_pieces(component))):
        return placement
    empty = meta_model(model, component)
    scales = fp8_scales(model, component, empty, device)
    narrow = _narrow_pieces(model, component, empty, dtype)
    experts = set(model.spec.components.experts.values())
    # Experts take turns in the same layers, so a layer stays narrow only if all have it alike.
    for other in experts - {component} if component in experts else ():
        shared = scales.keys() & fp8_scales(model, other, empty, device).keys()
        scales = {layer: scales[layer] for layer in shared}
        theirs = _narrow_pieces(model, other, empty, dtype)
        narrow = {
            name: piece
            for name, piece in narrow.items()
            if name in theirs and theirs[name].dtype == piece.dtype
        }
    return replace(placement, fp8_scales=scales, narrow=narrow)


def _narrow_pieces(
    model: ModelFolder, component: str, empty: nn.Module, dtype: torch.dtype
) -> dict[str, StoredTensor]:
    names = {name for name, _ in empty.named_parameters()} | {model.spec.position_table}
    return {
        name: piece
        for name, piece in weight_tensors(model, component, empty).items()
        if name in names
        and _can_stay(piece)
        and piece.itemsize < type_of(empty, name, dtype).itemsize
    }


def _can_stay(piece: StoredTensor) -> bool:
    return piece.is_fp8 or (piece.dtype in ("float16", "bfloat16") and not piece.scale)
