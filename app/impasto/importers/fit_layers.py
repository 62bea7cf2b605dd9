"""Turns another trainer's choice of layers, and their rates, into the `adapter` settings."""

from collections.abc import Iterator, Sequence

from impasto.adapters.layer_names import expand_patterns, layer_names
from impasto.adapters.targets import examples_of, extra_weights, is_convolution
from impasto.importers.conversion import Choice, Conversion, LayerFilter, LayerName
from impasto.models.specs import FamilySpec, variants_of
from impasto_system.errors import Refused


def fit_layers(conversion: Conversion, spec: FamilySpec) -> None:
    if (wanted := conversion.layers) is None:
        return
    layers = list(dict.fromkeys(_layers_of_family(spec.name)))
    adapted = list(filter(wanted.is_adapted, layers))
    kinds = list(dict.fromkeys(layer.kind for layer in adapted if layer.kind))
    extra = [kind for kind in kinds if kind in extra_weights(spec)]
    offered = [layer for layer in layers if layer.kind in ("", *extra)]
    if not (chosen := [layer for layer in adapted if layer.kind in ("", *extra)]):
        examples = examples_of([layer.diffusers for layer in offered])
        raise Refused(
            f"{' and '.join(wanted.sources)} in {conversion.file.name} chooses none of the "
            f"layers that Impasto adapts in {spec.title}.",
            f"Correct or remove it, and import again. They have names like {examples}.",
        )
    if extra:
        conversion.choose("adapter.extra_layers", Choice(extra, list(wanted.sources)))
    if not any(is_convolution(layer.diffusers) for layer in chosen):
        for key in ("adapter.conv_rank", "adapter.conv_alpha"):
            conversion.choices.pop(key, None)
    _put_filter(conversion, wanted, chosen, offered)
    _put_rates(conversion, wanted, chosen)
    if wanted.note:
        conversion.differs("The layers that are trained do not each have a rank of their own.")
    if lacking := [kind for kind in kinds if kind not in extra]:
        named = " and ".join(filter(None, (", ".join(lacking[:-1]), lacking[-1])))
        conversion.differs(f"The {named} layers get no adapter. In {conversion.tool} they do.")


def _put_filter(
    conversion: Conversion, wanted: LayerFilter, chosen: list[LayerName], offered: list[LayerName]
) -> None:
    left = set(offered) - set(chosen)
    value: list[str] | str
    if any(not layer.kind for layer in left):
        key, value = "include", [_pattern_for(chosen, offered)]
    elif left:
        key, value = "exclude", [_pattern_for(list(left), offered)]
    elif wanted.sources:
        key, value = "layers", "usual"
    else:
        return
    conversion.choose(f"adapter.{key}", Choice(value, wanted.sources, wanted.note))


def _put_rates(conversion: Conversion, wanted: LayerFilter, chosen: list[LayerName]) -> None:
    by_rate: dict[str, list[LayerName]] = {}
    for layer in chosen:
        by_rate.setdefault(f"{wanted.rate(layer):.4g}", []).append(layer)
    by_rate.pop("1", None)
    if entries := [f"{_pattern_for(own, chosen)}={rate}" for rate, own in by_rate.items()]:
        conversion.choose("adapter.block_rates", Choice(entries, wanted.rate_sources))


def _layers_of_family(family: str) -> Iterator[LayerName]:
    """Yield the layers of all the variants, since a config seldom tells which one it is for."""
    for spec in variants_of(family):
        for kind, patterns in ({"": spec.adapted_layers} | spec.foreign.kinds).items():
            for name in expand_patterns(patterns, spec):
                yield LayerName(name, layer_names(family).as_published(name), kind)


def _pattern_for(chosen: Sequence[LayerName], layers: Sequence[LayerName]) -> str:
    """Return a short regular expression that, of `layers`, matches just the `chosen` ones."""
    wanted = set(chosen)
    names = [(layer.diffusers.split("."), layer in wanted) for layer in layers]
    return "^" + (_branches(names) or "")


def _branches(names: Sequence[tuple[list[str], bool]]) -> str | None:
    """Build a regex for the wanted names, or None if none is. `names` holds (parts, is_wanted)."""
    verdicts = {is_chosen for _, is_chosen in names}
    if len(verdicts) == 1:
        return "" if True in verdicts else None
    below: dict[str, list[tuple[list[str], bool]]] = {}
    for (first, *rest), is_chosen in names:
        below.setdefault(f"{first}." if rest else first, []).append((rest, is_chosen))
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
