"""Joins the adapters of query, key and value into one, for loaders that know only the fused layer.

The `down` factors are stacked, and the `up` factors lie along a diagonal, so the change is exact.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from impasto.adapters.layer_names import layer_names
from impasto.adapters.shapes import method_of
from impasto.models.specs import FamilySpec
from impasto.models.tensors import Arrays, swap_halves
from impasto_system.errors import Refused

# The kinds of adapter that can be joined, and cut apart again.
FUSABLE_METHODS = ("lora", "loha")
_PARTS = 3


def as_written(layers: Mapping[str, Arrays], spec: FamilySpec) -> Mapping[str, Arrays]:
    """Turn layers by their export names into a file's. They differ only with `export.fuses`."""
    if not spec.export.fuses:
        return layers
    keys, prefix = layer_names(spec.name).keys, f"{spec.export.prefix}."
    grouped: dict[str, dict[int, Arrays]] = defaultdict(dict)
    for name, factors in layers.items():
        ours = name.removeprefix(prefix)
        theirs, place = keys.theirs(ours)
        grouped[theirs][place] = (
            _swapped(factors, spec) if keys.is_swapped_in_blocks(ours) else factors
        )
    return {
        prefix + name: _joined(parts, spec) if len(keys.ours(name)) > 1 else parts[0]
        for name, parts in grouped.items()
    }


def diagonal_parts(factors: Arrays) -> list[Arrays] | None:
    """Return the query's, key's and value's own factors, or None if they share theirs."""
    if method_of(factors.keys() - {"alpha"}) not in FUSABLE_METHODS:
        return None
    parts: list[Arrays] = [{} for _ in range(_PARTS)]
    for up, down in _pairs(factors):
        if any(side % _PARTS for side in (*factors[up].shape, len(factors[down]))):
            return None
        blocks = [np.hsplit(rows, _PARTS) for rows in np.split(factors[up], _PARTS)]
        for place, own_down in enumerate(np.split(factors[down], _PARTS)):
            parts[place] |= {up: blocks[place].pop(place).copy(), down: own_down}
            if np.any(blocks[place]):
                return None
    return parts


def _pairs(factors: Arrays) -> list[tuple[str, str]]:
    return [(kind, kind.replace("up", "down")) for kind in ("up", "mask_up") if kind in factors]


def _require_fusable(factors: Arrays, spec: FamilySpec) -> None:
    if method_of(factors) not in FUSABLE_METHODS:
        cause = f"{spec.title}'s query, key and value are one layer in ComfyUI."
        raise Refused(
            f"{cause} A DoRA or a LoKr of each cannot be joined.", "Use a LoRA or a LoHa."
        )


def _swapped(factors: Arrays, spec: FamilySpec) -> Arrays:
    """Put the two halves of a layer's outputs in the publisher's order."""
    _require_fusable(factors, spec)
    return factors | {up: swap_halves(factors[up]) for up, _ in _pairs(factors)}


def _joined(parts: Mapping[int, Arrays], spec: FamilySpec) -> Arrays:
    """Join factors by their places. A part that is missing, or of a lower rank, gets zeros."""
    first = next(iter(parts.values()))
    _require_fusable(first, spec)
    if len({(len(each["up"]), each["down"].shape[1:]) for each in parts.values()}) > 1:
        cause = f"The adapter's query, key and value differ in size, and {spec.title}'s do not."
        raise Refused(cause, "Use it with the model that it was made for.")
    downs = [down for _, down in _pairs(first)]
    # Parts that were cut from one layer go back together at its rank.
    is_shared = all(np.array_equal(each[n], first[n]) for each in parts.values() for n in downs)
    is_shared &= len(parts) == _PARTS
    joined = {}
    for up, down in _pairs(first):
        rows, rank = len(first[up]), max(len(each[down]) for each in parts.values())
        joined_rank = rank if is_shared else _PARTS * rank
        joined[up] = np.zeros((_PARTS * rows, joined_rank), first[up].dtype)
        joined[down] = np.zeros((joined_rank, *first[down].shape[1:]), first[down].dtype)
        for place, each in parts.items():
            start = 0 if is_shared else place * rank
            own = slice(start, start + len(each[down]))
            joined[up][place * rows : (place + 1) * rows, own] = each[up]
            joined[down][own] = each[down]
    return joined
