"""The factors that each kind of adapter gives a layer, and so its size."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

from impasto.models.tensors import Arrays
from impasto.settings.schema import Settings

T = TypeVar("T")
Shape = tuple[int, ...]
ADAPTER_METHODS = ("lora", "dora", "loha", "lokr")
_METHODS = {
    ("down", "up"): "lora",
    ("down", "magnitude", "up"): "dora",
    ("down", "mask_down", "mask_up", "up"): "loha",
    ("down", "mix", "up"): "lokr",
    ("mix", "whole"): "lokr",
}
# LoKr's default factor is at least this, even in the narrowest layers of any family.
_LEAST_USUAL_FACTOR = 16


def shapes_for(method: str, weight: Shape, rank: int, factor: int | None) -> dict[str, Shape]:
    """Return the factors' shapes for a weight of `outputs, inputs` and any kernel."""
    outputs, inputs, *kernel = weight
    ones = (1,) * len(kernel)
    down, up = (rank, inputs, *kernel), (outputs, rank, *ones)
    match method:
        case "lora":
            return {"down": down, "up": up}
        case "dora":
            return {"down": down, "up": up, "magnitude": (1, inputs, *ones)}
        case "loha":
            return {"down": down, "up": up, "mask_down": down, "mask_up": up}
        case "lokr":
            mix = group_count(outputs, factor), group_count(inputs, factor)
            whole = outputs // mix[0], inputs // mix[1], *kernel
            if rank >= rank_of_whole(whole):
                return {"mix": mix, "whole": whole}
            return {"mix": mix} | shapes_for("lora", whole, rank, None)
    raise ValueError(f"{method} is not a kind of adapter")


def method_of(factors: Iterable[str]) -> str:
    """Return the method that has factors of these names, or "" if none has."""
    return _METHODS.get(tuple(sorted(factors)), "")


def by_layer(weights: Mapping[str, T]) -> dict[str, dict[str, T]]:
    """Group the entries named `LAYER.FACTOR` by layer."""
    layers: dict[str, dict[str, T]] = defaultdict(dict)
    for name, value in weights.items():
        layer, _, factor = name.rpartition(".")
        layers[layer][factor] = value
    return dict(layers)


def change_shape(factors: Arrays) -> tuple[int, int]:
    """Return the rows and columns of the weight change. The columns include any kernel."""
    up, down = (factors["whole" if "whole" in factors else kind] for kind in ("up", "down"))
    rows, columns = factors["mix"].shape[:2] if "mix" in factors else (1, 1)
    return rows * len(up), columns * down[0].size


def scaled_by(factors: Arrays, scale: float) -> Arrays:
    """Return factors whose change is that many times as large."""
    kind = "whole" if "whole" in factors else "up"
    return factors | {kind: factors[kind] * scale}


def size_relative_to_lora(settings: Settings, rank: int) -> float:
    """Bound the adapter's size, as a multiple of a LoRA of that rank on the usual layers.

    What a filter saves depends on the model's layers, so it is not counted.
    """
    # DoRA's magnitudes and LoKr's small factor each take about half of what one rank does.
    match settings.train.method:
        case "dora":
            return 1 + 1 / rank
        case "loha":
            return 2
        case "lokr":
            factor = min(settings.adapter.factor or _LEAST_USUAL_FACTOR, _LEAST_USUAL_FACTOR)
            # The divisor that is found may be well below the factor that was asked for.
            return min(2 / factor, 1) + 0.5 / rank
    return 1


def group_count(size: int, most: int | None) -> int:
    """Factor one side of a weight for LoKr as peft does, since diffusers loads no other split."""
    if most and size % most == 0:
        return most
    limit = min(math.isqrt(size), most or size)
    return next(count for count in range(limit, 0, -1) if size % count == 0)


def rank_of_whole(shape: Shape) -> int:
    """Return the lowest rank at which LoKr's large factor is a full matrix, and not low-rank."""
    return min(math.ceil(max(shape[:2]) / 2), shape[0], math.prod(shape[1:]))
