"""Which family an adapter file is for, and what it does to each of that family's layers."""

import functools
import itertools
import re

import numpy as np

from impasto.adapters.reading import USE_ANOTHER, AdapterFile
from impasto.adapters.targets import layer_names
from impasto.models.key_map import KeyMap
from impasto.models.layer_names import is_text_layer, namings
from impasto.models.layouts import layouts
from impasto.models.single_file.recognition import blueprint_config
from impasto.models.specs import FamilySpec, all_specs, family_specs, spec_of_catalog_model
from impasto.models.tensors import Arrays, swap_halves
from impasto_system.errors import Refused

# A name up to the number of its innermost block. A UNet's resnets are in no family's usual layers.
_BLOCK = re.compile(r"(?!.*(resnets|samplers))(\w+\.\d+\.)+")


def families_of(file: AdapterFile) -> list[str]:
    """List the families whose names fit best, and of those the ones whose sizes fit too."""
    found, text = _named_families(file), list(filter(is_text_layer, file.layers))
    found = [each for each in found if all(map(namings()[each].knows_text, text))] or found
    if len(found) > 1:
        return [each for each in found if _fitting_variants(file, each)] or found
    return found


def variant_of(file: AdapterFile, family: str) -> FamilySpec:
    """Choose among a family's variants by the file's sizes, and then by its header."""
    fitting = _fitting_variants(file, family)
    named = [spec for spec in fitting or _variants(family) if _names_it(file, spec)]
    return (named or fitting or _variants(family))[0]


def _named_families(file: AdapterFile) -> list[str]:
    """List those whose names fit best. Where several do, a width or the header may decide."""
    scores = {
        family: sum(naming.has(_diffusers_names(name, family)[0]) for name in file.layers)
        for family, naming in namings().items()
        if family in family_specs()
    }
    if not any(scores.values()):
        # It may adapt text encoders alone.
        scores = {each: sum(map(namings()[each].knows_text, file.layers)) for each in scores}
    best = [family for family, score in scores.items() if score == max(scores.values()) > 0]
    widths = {
        _inputs(factors)
        for name, factors in file.layers.items()
        if name.endswith("attn2.to_k") and not file.obstacle
    }
    by_width = [family for family, naming in namings().items() if naming.text_width in widths]
    by_header = {spec.name for spec in all_specs().values() if _names_it(file, spec)}
    # The two UNets number their upsamplers differently, so the wrong one can score higher.
    is_unet = any(namings()[family].text_width for family in best)
    return (by_width if is_unet else []) or [f for f in best if f in by_header] or best


def _variants(family: str) -> list[FamilySpec]:
    return [spec for spec in all_specs().values() if spec.name == family]


def _fitting_variants(file: AdapterFile, family: str) -> list[FamilySpec]:
    """List those that have all of the file's blocks, and its width."""
    layers = {_diffusers_names(name, family)[0]: each for name, each in file.layers.items()}
    usual = {name: each for name, each in layers.items() if namings()[family].knows(name)}
    blocks = {block[0] for name in usual if (block := _BLOCK.match(name))}
    queries = [each for name, each in usual.items() if name.endswith(".to_q")]
    widths = set() if file.obstacle else set(map(_inputs, queries))
    fitting = []
    for spec in _variants(family):
        config = blueprint_config(spec, "full", spec.components.denoiser)
        own = {b[0] for name in layer_names(spec.layers, config) if (b := _BLOCK.match(name))}
        heads = config.get("num_attention_heads")
        is_as_wide = not heads or widths <= {heads * config["attention_head_dim"]}
        if blocks <= own and is_as_wide:
            fitting.append(spec)
    return fitting


def _inputs(factors: Arrays) -> int:
    columns: int = factors["whole" if "whole" in factors else "down"].shape[1]
    return columns * int(factors["mix"].shape[1] if "mix" in factors else 1)


@functools.cache
def _key_map(family: str) -> KeyMap | None:
    spec = family_specs()[family]
    config = blueprint_config(spec, "full", spec.components.denoiser)
    return KeyMap(layouts()[family], config) if family in layouts() else None


def _diffusers_names(name: str, family: str) -> list[str]:
    """Layers beyond the usual ones are renamed as they are in the model's own single file."""
    if family not in namings():
        return [name]
    naming, keys = namings()[family], _key_map(family)
    names = naming.in_diffusers(name)
    if keys is None or naming.has(names[0]) or is_text_layer(name):
        return names
    others = [each.removesuffix(".weight") for each in keys.ours(f"{name}.weight")]
    return others if naming.has(others[0]) else names


def published_name(layer: str, family: str) -> str:
    """Return the name that a layer of diffusers has in its publisher's file."""
    keys = _key_map(family)
    return keys.theirs(f"{layer}.weight")[0].removesuffix(".weight") if keys else layer


def require_family(file: AdapterFile, spec: FamilySpec) -> None:
    found = _named_families(file)
    if found and spec.name not in found and spec.name in namings():
        titles = " or ".join(family_specs()[family].title for family in found)
        raise Refused(
            f"{file.path} is an adapter for {titles}, and not for {spec.title}.",
            "Use it with the model that it was made for.",
        )


def by_diffusers_name(file: AdapterFile, name: str, family: str) -> dict[str, Arrays]:
    """What one of the file's layers does. A fused one is several layers in diffusers."""
    factors = file.layers[name]
    names = _diffusers_names(name, family)
    if len(names) == 1:
        is_swapped = names[0] != name and _has_swapped_halves(names[0], factors, family)
        return {names[0]: _swapped(file, name) if is_swapped else factors}
    if file.method not in ("lora", "loha"):
        raise Refused(
            f"{file.path} treats query, key and value as one layer, which for a DoRA or a LoKr "
            "cannot be cut in three.",
            "Use a LoRA or a LoHa.",
        )
    # A fourth part, after query, key and value, takes the rest of the rows.
    rows = len(factors["up"]) // 3 if len(names) == 3 else factors["down"].shape[1]
    rest = len(factors["up"]) - rows * (len(names) - 1)
    if rest <= 0 or (len(names) == 3 and rest != rows):
        cause = f"{file.path} has a layer {name} that is not query, key and value of one size."
        raise Refused(cause, "Use it with the model that it was made for.")
    edges = [*range(0, rows * len(names), rows), len(factors["up"])]
    return {
        layer: {
            factor: np.ascontiguousarray(value[start:end]) if factor.endswith("up") else value
            for factor, value in factors.items()
        }
        for layer, (start, end) in zip(names, itertools.pairwise(edges), strict=True)
    }


def _has_swapped_halves(layer: str, factors: Arrays, family: str) -> bool:
    """Tell whether it gives a shift and a scale, which diffusers has in the other order."""
    swapped = layouts()[family].swapped if family in layouts() else ()
    if layer in swapped:
        return True
    # The last block's number depends on the variant, but only there does it give just those two.
    rows = len(factors["whole" if "whole" in factors else "up"]) * len(factors.get("mix", [0]))
    return re.sub(r"\.\d+\.", ".{last}.", layer) in swapped and rows == 2 * _inputs(factors)


def _swapped(file: AdapterFile, name: str) -> Arrays:
    factors = file.layers[name]
    # A LoKr's rows come in groups, one for each row of its small factor.
    names = ["mix"] if "mix" in factors else [each for each in factors if each.endswith("up")]
    if any(len(factors[each]) % 2 for each in names):
        cause = f"{file.path} has a layer {name} that cannot be cut into a shift and a scale."
        raise Refused(cause, "Use it as it is, with the model that it was made for.")
    return factors | {each: swap_halves(factors[each]) for each in names}


def require_usable(file: AdapterFile) -> None:
    if file.obstacle:
        raise Refused(f"{file.path} holds {file.obstacle}.", USE_ANOTHER)


def _names_it(file: AdapterFile, spec: FamilySpec) -> bool:
    architecture = file.metadata.get("modelspec.architecture", "").partition("/")[0]
    model = file.config.base_model if file.config else ""
    model = model or file.metadata.get("ss_sd_model_name", "")
    return (
        spec_of_catalog_model(model) is spec
        or architecture.lower() == spec.export.architecture.lower()
        or file.metadata.get("ss_base_model_version") == spec.export.base_version
    )
