"""Chooses, by the user's preset and filters, which of a model's usual layers get the adapter."""

import math
import re
from collections.abc import Sequence

from impasto.settings.adapter import AdapterSettings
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


def is_wanted(layer: str, settings: AdapterSettings) -> bool:
    return (
        matches_any(layer, [_PRESETS[settings.layers]])
        and matches_any(layer, settings.include or [""])
        and not matches_any(layer, settings.exclude)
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
    chosen = [layer for layer in preset if is_wanted(layer, settings)]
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
