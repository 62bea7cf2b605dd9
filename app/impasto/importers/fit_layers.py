"""Turns another trainer's choice of layers into `adapter.include`."""

from collections.abc import Iterator

from impasto.adapters.targets import examples_of, layer_names, pattern_for
from impasto.importers.conversion import Choice, Conversion, LayerName, rules
from impasto.models.key_map import KeyMap
from impasto.models.layouts import layouts
from impasto.models.single_file.recognition import blueprint_config
from impasto.models.specs import FamilySpec, all_specs
from impasto_system.errors import Refused


def fit_layers(conversion: Conversion, spec: FamilySpec) -> None:
    if (wanted := conversion.layers) is None:
        return
    layers = list(dict.fromkeys(_layers_of_family(spec)))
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
        choice = Choice([pattern_for(chosen, usual)], wanted.sources, wanted.note)
        conversion.choose("adapter.include", choice)
    elif wanted.sources:
        conversion.choose("adapter.layers", Choice("usual", wanted.sources, wanted.note))
    if wanted.note:
        conversion.differs("All layers that are trained have the same rank and learning rate.")
    if kinds := list(dict.fromkeys(layer.kind for layer in adapted if layer.kind)):
        named = " and ".join(filter(None, (", ".join(kinds[:-1]), kinds[-1])))
        conversion.differs(f"The {named} layers get no adapter. In {conversion.tool} they do.")


def _layers_of_family(like: FamilySpec) -> Iterator[LayerName]:
    """Goes through all sizes of the family, since a config seldom tells which one it is for."""
    others = rules()["other_layers"].get(like.name, {})
    for spec in (spec for spec in all_specs().values() if spec.name == like.name):
        config = blueprint_config(spec, "full", spec.components.denoiser)
        keys = KeyMap(layouts()[spec.name], config)
        for kind, templates in ({"": spec.layers} | others).items():
            for name in layer_names(templates, config):
                yield LayerName(
                    name, keys.theirs(f"{name}.weight")[0].removesuffix(".weight"), kind
                )
