"""The factors that each kind of adapter gives a layer, and so its size."""

import math

from impasto.settings.schema import Settings

Shape = tuple[int, ...]
ADAPTER_METHODS = ("lora", "dora", "loha", "lokr")
# LoKr's own choice of factor is at least this in the narrowest layers of any family.
_LEAST_USUAL_FACTOR = 16


def shapes_for(
    method: str, weight: Shape, rank: int, factor: int | None = None
) -> dict[str, Shape]:
    """`weight` is `outputs, inputs` and any kernel."""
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
            return {"mix": mix} | shapes_for("lora", whole, rank)
    raise ValueError(f"{method} is not a kind of adapter")


def size_beside_lora(settings: Settings, rank: int) -> float:
    """At most the adapter's weights over those of a LoRA of that rank on the usual layers.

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
    """LoKr's split of one side, as peft makes it: diffusers loads no other."""
    if most and size % most == 0:
        return most
    limit = min(math.isqrt(size), most or size)
    return next(count for count in range(limit, 0, -1) if size % count == 0)


def rank_of_whole(shape: Shape) -> int:
    """From this rank on, LoKr's large factor is trained whole."""
    return min(math.ceil(max(shape[:2]) / 2), shape[0], math.prod(shape[1:]))
