"""Turns another trainer's choice of layers into `adapter.include`."""

from collections.abc import Iterator, Sequence

from impasto.adapters.layer_names import expand_patterns, layer_names
from impasto.adapters.targets import examples_of
from impasto.importers.conversion import Choice, Conversion, LayerName
from impasto.models.specs import FamilySpec, variants_of
from impasto_system.errors import Refused


def fit_layers(conversion: Conversion, spec: FamilySpec) -> None:
    if (wanted := conversion.layers) is None:
        return
    layers = list(dict.fromkeys(_layers_of_family(spec.name)))
    usual = [layer.diffusers for layer in layers if not layer.kind]
    adapted = list(filter(wanted.is_adapted, layers))
    chosen = [layer.diffusers for layer in adapted if not layer.kind]
    if not chosen:
        raise Refused(
            f"{' and '.join(wanted.sources)} in {conversion.file.name} chooses none of the "
            f"layers that Impasto adapts in {spec.title}.",
            f"Correct or remove it, and import again. They have names like {examples_of(usual)}.",
        )
    if len(chosen) < len(usual):
        choice = Choice([_pattern_for(chosen, usual)], wanted.sources, wanted.note)
        conversion.choose("adapter.include", choice)
    elif wanted.sources:
        conversion.choose("adapter.layers", Choice("usual", wanted.sources, wanted.note))
    if wanted.note:
        conversion.differs("All layers that are trained have the same rank and learning rate.")
    if kinds := list(dict.fromkeys(layer.kind for layer in adapted if layer.kind)):
        named = " and ".join(filter(None, (", ".join(kinds[:-1]), kinds[-1])))
        conversion.differs(f"The {named} layers get no adapter. In {conversion.tool} they do.")


def _layers_of_family(family: str) -> Iterator[LayerName]:
    """Yield the layers of all the variants, since a config seldom tells which one it is for."""
    for spec in variants_of(family):
        for kind, patterns in ({"": spec.adapted_layers} | spec.foreign.kinds).items():
            for name in expand_patterns(patterns, spec):
                yield LayerName(name, layer_names(family).as_published(name), kind)


def _pattern_for(chosen: Sequence[str], layers: Sequence[str]) -> str:
    """Return a short regular expression that, of `layers`, matches just the `chosen` ones."""
    wanted = set(chosen)
    return "^" + (_branches([(layer.split("."), layer in wanted) for layer in layers]) or "")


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
