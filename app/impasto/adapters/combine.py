"""Adds LoRAs up exactly, by laying their ranks side by side."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from impasto.adapters.loaded import LoadedAdapter
from impasto.adapters.low_rank import as_matrix, lora_factors
from impasto.adapters.metadata import kept_by_combining
from impasto.adapters.shapes import change_shape
from impasto.adapters.strengths import at_strength, layer_of_diff
from impasto.models.tensors import Arrays
from impasto_system.errors import Refused

T = TypeVar("T")


def combined(adapters: Sequence[LoadedAdapter], weights: Sequence[float]) -> LoadedAdapter:
    """Return the LoRA that draws as these do together, each with its weight as its strength."""
    for adapter, weight in zip(adapters, weights, strict=True):
        adapter.require_lora("combined with others")
        if not weight:
            raise Refused(f"{adapter.sources[0].name} has the weight 0.", "Leave it out.")
    adapters = list(map(at_strength, adapters, weights))
    parts = defaultdict(list)
    for adapter in adapters:
        for name, factors in adapter.layers.items():
            parts[name].append(factors)
    layers = {name: _side_by_side(name, each) for name, each in parts.items()}
    rank = max(len(factors["down"]) for factors in layers.values())
    listed = ", ".join(f"{weight:g}" for weight in weights)
    return LoadedAdapter(
        sources=_union(each.sources for each in adapters),
        specs=adapters[0].specs,
        method="lora",
        rank=rank,
        alpha=float(rank),
        layers=layers,
        header=kept_by_combining([each.header for each in adapters]),
        triggers=_union(each.triggers for each in adapters),
        diffs=_summed_diffs(adapters),
        left_out=_union(each.left_out for each in adapters),
        embeddings=_union(each.embeddings for each in adapters),
        history=(f"Combined from {len(adapters)} LoRAs, with the weights {listed}.",),
    )


def _side_by_side(name: str, parts: Sequence[Arrays]) -> Arrays:
    if len(set(map(change_shape, parts))) > 1:
        raise _misfit(name)
    # Some trainers store a 1x1 convolution as a linear layer.
    inputs = max((each["down"].shape[1:] for each in parts), key=len)
    up = np.hstack([as_matrix(each["up"]) for each in parts])
    return lora_factors(up, np.vstack([as_matrix(each["down"]) for each in parts]), inputs)


def _summed_diffs(adapters: Sequence[LoadedAdapter]) -> Arrays:
    """Add up the diffs of each weight under one key, since ComfyUI applies only one of several."""
    sums: Arrays = {}
    keys: dict[tuple[str, bool], str] = {}
    for adapter in adapters:
        for key, values in adapter.diffs.items():
            # kohya's names do not show where dots were.
            layer = layer_of_diff(key, adapter.spec).replace(".", "_")
            first = keys.setdefault((layer, key.endswith("_b")), key)
            if first in sums and sums[first].shape != values.shape:
                raise _misfit(key)
            sums[first] = sums[first] + values if first in sums else values
    return sums


def _misfit(name: str) -> Refused:
    cause = f"These adapters are for models of different sizes: they disagree about {name}."
    return Refused(cause, "Combine only adapters that were made for the same model.")


def _union(groups: Iterable[Iterable[T]]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(each for group in groups for each in group))
