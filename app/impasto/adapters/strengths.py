"""Folds strengths into an adapter, so that at strength 1 it draws as it did with them."""

import math
from dataclasses import replace

from impasto.adapters.block_strengths import Block, as_text, block_of, blocks_of, strengths_of
from impasto.adapters.layer_names import layer_names, plain_name
from impasto.adapters.loaded import LoadedAdapter
from impasto.adapters.shapes import scaled_by
from impasto.adapters.slider_tag import without_direction
from impasto.models.specs import FamilySpec
from impasto_system.errors import Refused

# Far beyond any use, and far below what would overflow.
_STRONGEST = 1000


def require_strength(strength: float) -> None:
    if math.isnan(strength) or abs(strength) > _STRONGEST:
        raise Refused(f"The strength cannot be {strength:g}.", "Use a number such as 0.8.")


def layer_of_diff(key: str, spec: FamilySpec) -> str:
    """Return diffusers' name for the layer of a diff, or for its first part if it is fused."""
    return layer_names(spec.name).in_diffusers(plain_name(key.rpartition(".")[0]))[0]


def blocks_in(adapter: LoadedAdapter) -> list[Block]:
    of_diffs = (layer_of_diff(key, adapter.spec) for key in adapter.diffs)
    return blocks_of([*adapter.layers, *of_diffs], adapter.spec)


def at_strength(adapter: LoadedAdapter, strength: float, blocks: str = "") -> LoadedAdapter:
    """Scale the whole and each block. Layers at strength 0 are dropped."""
    require_strength(strength)
    spec, by_block = adapter.spec, strengths_of(blocks_in(adapter), blocks)
    if adapter.method == "dora" and {strength * each for each in by_block.values()} - {0, 1}:
        # Its lengths are set after its change is added, so the two are not in proportion.
        raise Refused(
            f"{adapter.sources[0].name} is a DoRA, which can be saved only at strengths 0 and 1.",
            "Merge it into its model, and extract a LoRA from the result.",
        )

    def scale_of(layer: str) -> float:
        return strength * by_block[block_of(layer, spec)]

    layers = {
        n: scaled_by(each, scale) for n, each in adapter.layers.items() if (scale := scale_of(n))
    }
    if not layers:
        raise Refused("At these strengths nothing is left.", "Give some block a strength above 0.")
    scales = {key: scale_of(layer_of_diff(key, spec)) for key in adapter.diffs}
    diffs = {key: adapter.diffs[key] * scale for key, scale in scales.items() if scale}
    told = [f"Scaled by {strength:g}."] if strength != 1 else []
    told += [f"Strengths by block: {rules}."] if (rules := as_text(by_block)) else []
    is_turned = any(strength * each < 0 for each in by_block.values())
    header = without_direction(adapter.header) if is_turned else adapter.header
    history = (*adapter.history, *told)
    return replace(adapter, layers=layers, diffs=diffs, header=header, history=history)
