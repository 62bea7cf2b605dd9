"""Chooses, by the user's preset and filters, which of a model's layers get the adapter."""

import math
import re
from collections.abc import Sequence
from typing import Protocol

from impasto.models.specs import FamilySpec, Patterns
from impasto.settings.adapter import AdapterSettings, split_block_rate
from impasto.settings.overrides import BadSetting

_EXAMPLES = 5
# Single-stream blocks fuse attention and feed-forward layers. FLUX.2's are in both presets.
# FLUX.1's `proj_out` is four fifths feed-forward, and is in that preset.
_PRESETS = {
    "usual": "",
    "attention": r"\b(attn\d*|attention|(self|cross)_attn|to_(q|k|v|out))\b",
    "feed_forward": r"\b(ff|ff_context|ffn|feed_forward|\w*mlp\w*)\b"
    r"|^single_transformer_blocks\.\d+\.(proj_out|attn\.to_out)$",
}
_CONVOLUTION = re.compile(r"(\.resnets\.\d+\.conv[12]|samplers\.\d+\.conv|^conv_(in|out))$")


class AdapterSizes(Protocol):
    """A run's settings or a checkpoint's metadata."""

    @property
    def rank(self) -> int: ...
    @property
    def alpha(self) -> float: ...
    @property
    def conv_rank(self) -> int | None: ...
    @property
    def conv_alpha(self) -> float | None: ...


def is_convolution(layer: str) -> bool:
    """Tell a UNet's 3x3 convolutions by their diffusers names. `adapter.conv_rank` is theirs."""
    return bool(_CONVOLUTION.search(layer))


def rank_and_alpha(layer: str, sizes: AdapterSizes) -> tuple[int, float]:
    if sizes.conv_rank and is_convolution(layer):
        return sizes.conv_rank, sizes.conv_alpha or sizes.conv_rank
    return sizes.rank, sizes.alpha


def scale_of(layer: str, sizes: AdapterSizes) -> float:
    rank, alpha = rank_and_alpha(layer, sizes)
    return alpha / rank


def extra_weights(spec: FamilySpec) -> dict[str, float]:
    """Return the kinds that `adapter.extra_layers` can add, and their million weights per rank."""
    return spec.footprint.extra_weights_per_rank


def extra_kinds(spec: FamilySpec, settings: AdapterSettings) -> list[str]:
    """List the kinds of layer that the settings add to the family's usual ones."""
    wanted = {*settings.extra_layers, *(["convolution"] if settings.conv_rank else [])}
    return [kind for kind in extra_weights(spec) if kind in wanted]


def extra_patterns(spec: FamilySpec, settings: AdapterSettings) -> Patterns:
    return tuple(each for kind in extra_kinds(spec, settings) for each in spec.foreign.kinds[kind])


def block_rate(layer: str, settings: AdapterSettings) -> float:
    """Return the factor that `adapter.block_rates` puts on a layer's learning rate."""
    entries = map(split_block_rate, reversed(settings.block_rates))
    return next((factor for pattern, factor in entries if re.search(pattern, layer)), 1)


def is_wanted(layer: str, settings: AdapterSettings) -> bool:
    return (
        matches_any(layer, [_PRESETS[settings.layers]])
        and matches_any(layer, settings.include or [""])
        and not matches_any(layer, settings.exclude)
        and block_rate(layer, settings) > 0
    )


def chosen_layers(targets: Sequence[str], settings: AdapterSettings) -> list[str]:
    """Filter the layers, and refuse a preset or a filter that leaves none."""
    preset = [layer for layer in targets if re.search(_PRESETS[settings.layers], layer)]
    names = f"The layers have names like {examples_of(preset or targets)}."
    if not preset:
        cause = f"This model has no {settings.layers} layers."
        raise BadSetting("adapter.layers", cause, f"Use adapter.include. {names}")
    for pattern in settings.include:
        if not any(re.search(pattern, layer) for layer in preset):
            cause = f"adapter.include = '{pattern}' matches none of the {settings.layers} layers."
            raise BadSetting("adapter.include", cause, f"Change it. {names}")
    for pattern, _ in map(split_block_rate, settings.block_rates):
        if not any(re.search(pattern, layer) for layer in preset):
            cause = f"'{pattern}' in adapter.block_rates matches none of the layers."
            raise BadSetting("adapter.block_rates", cause, f"Change it. {names}")
    chosen = [layer for layer in preset if is_wanted(layer, settings)]
    if not chosen and not any(block_rate(layer, settings) for layer in preset):
        cause = "adapter.block_rates leaves no layer to train."
        raise BadSetting("adapter.block_rates", cause, f"Give some a factor above 0. {names}")
    if not chosen:
        cause = "adapter.exclude leaves no layer to train."
        raise BadSetting("adapter.exclude", cause, f"Exclude less. {names}")
    return chosen


def examples_of(layers: Sequence[str]) -> str:
    """Name a few layers that differ in more than their numbers."""
    kinds = list({re.sub(r"\d+", "", layer): layer for layer in reversed(layers)}.values())
    return ", ".join(sorted(kinds[:: math.ceil(len(kinds) / _EXAMPLES) or 1]))


def matches_any(layer: str, patterns: Sequence[str]) -> bool:
    return any(re.search(pattern, layer) for pattern in patterns)
