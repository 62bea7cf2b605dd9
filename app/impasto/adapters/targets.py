"""Which of a model's usual layers get the adapter."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from impasto.settings.overrides import BadSetting
from impasto.settings.schema import AdapterSettings
from impasto.settings.values import listed
from impasto_system.errors import Refused

_EXAMPLES = 5
_MOST_BLOCKS = 200
# A single-stream block has layers that serve both. FLUX.2's count as both, and FLUX.1's
# `proj_out`, four fifths of which is the feed-forward's, as that.
_PRESETS = {
    "usual": "",
    "attention": r"\b(attn\d*|attention|(self|cross)_attn|to_(q|k|v|out))\b",
    "feed_forward": r"\b(ff|ff_context|ffn|feed_forward|\w*mlp\w*)\b"
    r"|^single_transformer_blocks\.\d+\.(proj_out|attn\.to_out)$",
}


def is_wanted(layer: str, settings: AdapterSettings) -> bool:
    return (
        _holds(layer, [_PRESETS[settings.layers]])
        and _holds(layer, settings.include or [""])
        and not _holds(layer, settings.exclude)
    )


def chosen_layers(targets: Sequence[str], settings: AdapterSettings) -> list[str]:
    preset = [layer for layer in targets if _holds(layer, [_PRESETS[settings.layers]])]
    if not preset:
        cause = f"This model has no {settings.layers} layers."
        raise BadSetting("adapter.layers", cause, f"Use adapter.include. {_names(targets)}")
    for pattern in settings.include:
        if not any(_holds(layer, [pattern]) for layer in preset):
            cause = f"adapter.include = '{pattern}' matches none of the {settings.layers} layers."
            raise BadSetting("adapter.include", cause, f"Change it. {_names(preset)}")
    chosen = [layer for layer in preset if is_wanted(layer, settings)]
    if not chosen:
        cause = "adapter.exclude leaves no layer to train."
        raise BadSetting("adapter.exclude", cause, f"Exclude less. {_names(preset)}")
    return chosen


def layer_names(templates: Iterable[str], config: Mapping[str, Any]) -> Iterator[str]:
    """{<KEY} counts up to a number, {<=KEY} includes it, and {in KEY} goes through a list.

    A list of block types stands for its length, or for the places of those with attention.
    """
    for template in templates:
        if not (braces := re.search(r"\{([^{}]*)\}", template)):
            yield template
            continue
        before, after = template[: braces.start()], template[braces.end() :]
        filled = (f"{before}{each}{after}" for each in _alternatives(braces[1], config))
        yield from layer_names(filled, config)


def _alternatives(text: str, config: Mapping[str, Any]) -> Iterable[object]:
    if not (asked := re.fullmatch(r"(<=?|in )(\w+)", text)):
        return text.split(",")
    values = listed(config[asked[2]]) or []
    are_types = all(isinstance(value, str) for value in values)
    if not are_types and not all(type(n) is int and 0 <= n <= _MOST_BLOCKS for n in values):
        cause = f"The model's config is damaged: {asked[2]} is {config[asked[2]]!r}."
        raise Refused(cause, "Download or copy the model again, whole.")
    if asked[1] == "in ":
        return [n for n, name in enumerate(values) if "Attn" in name] if are_types else values
    return range((len(values) if are_types else max(values)) + (asked[1] == "<="))


def pattern_for(chosen: Sequence[str], layers: Sequence[str]) -> str:
    """Returns a short regular expression that, of `layers`, matches just the `chosen` ones."""
    wanted = set(chosen)
    return "^" + (_branches([(layer.split("."), layer in wanted) for layer in layers]) or "")


def _branches(names: Sequence[tuple[list[str], bool]]) -> str | None:
    """Each name is in parts, with whether it is wanted. Returns None if none is."""
    verdicts = {is_chosen for _, is_chosen in names}
    if len(verdicts) == 1:
        return "" if True in verdicts else None
    below: dict[str, list[tuple[list[str], bool]]] = {}
    for (first, *rest), is_chosen in names:
        below.setdefault(first + "." * bool(rest), []).append((rest, is_chosen))
    # Parts that are followed by the same pattern share it.
    by_tail: dict[str, list[str]] = {}
    for part, inner in below.items():
        if (tail := _branches(inner)) is not None:
            end = rf"\.{tail}" if part.endswith(".") else "$"
            by_tail.setdefault(end, []).append(part.removesuffix("."))
    return _any_of(
        [
            (r"\d+" if len(parts) == len(below) and parts[0].isdigit() else _any_of(parts)) + tail
            for tail, parts in by_tail.items()
        ]
    )


def _any_of(patterns: Sequence[str]) -> str:
    return patterns[0] if len(patterns) == 1 else f"({'|'.join(patterns)})"


def examples_of(layers: Sequence[str]) -> str:
    """A few that differ in more than their numbers."""
    kinds = list({re.sub(r"\d+", "", layer): layer for layer in reversed(layers)}.values())
    return ", ".join(sorted(kinds[:: -(-len(kinds) // _EXAMPLES) or 1]))


def _names(layers: Sequence[str]) -> str:
    return f"The layers have names like {examples_of(layers)}."


def _holds(layer: str, patterns: Sequence[str]) -> bool:
    return any(re.search(pattern, layer) for pattern in patterns)
