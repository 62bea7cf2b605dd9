"""Identifies an adapter file's family, and maps its layers to that family's in diffusers."""

import re
from pathlib import Path

import numpy as np

from impasto.adapters.fused import FUSABLE_METHODS, diagonal_parts
from impasto.adapters.layer_names import LayerNames, adapted_layers, is_text_layer, layer_names
from impasto.adapters.reading import AdapterFile
from impasto.adapters.shapes import change_shape
from impasto.models.key_map import fused_rows
from impasto.models.specs import FamilySpec, blueprint_config, family_specs, variants_of
from impasto.models.tensors import Arrays, swap_halves
from impasto_system.errors import Refused

ITS_OWN_MODEL = "Use it with the model that it was made for."
# Layers whose input is as wide as the model. A key or a value is so only in self-attention.
_OF_FULL_WIDTH = (".to_q", ".attention.to_k", ".attention.to_v", ".feed_forward.w1")
# A name up to the number of its innermost block.
_BLOCK = re.compile(r"(\w+\.\d+\.)+")


def families_of(file: AdapterFile) -> list[FamilySpec]:
    """List the families whose layer names fit best, narrowed by text layers and by sizes."""
    found, text = _named_families(file), list(filter(is_text_layer, file.layers))
    found = [spec for spec in found if all(map(layer_names(spec.name).has_text, text))] or found
    found = [spec for spec in found if _fitting_variants(file, spec)] or found
    return [spec for spec in found if not spec.foreign.gives_way] or found


def variant_of(file: AdapterFile, family: FamilySpec) -> FamilySpec:
    """Choose among a family's variants by the file's sizes, and then by its header."""
    fitting = _fitting_variants(file, family) or variants_of(family.name)
    return next((spec for spec in fitting if _header_names(file, spec)), fitting[0])


def require_fit(file: AdapterFile, spec: FamilySpec) -> None:
    """Refuse a file that is for another family, or whose change cannot be reproduced."""
    found = {family.name for family in _named_families(file)}
    if found and spec.name not in found and spec.adapted_layers:
        titles = " or ".join(family.title for family in families_of(file))
        cause = f"{file.path} is an adapter for {titles}, and not for {spec.title}."
        raise Refused(cause, ITS_OWN_MODEL)
    file.require_usable()


def diffusers_layers(file: AdapterFile, spec: FamilySpec) -> dict[str, Arrays]:
    """Return the file's factors by diffusers' layer names, with fused layers split."""
    names = layer_names(spec.name)
    layers: dict[str, Arrays] = {}
    for stored, factors in file.layers.items():
        first, *others = parts = names.in_diffusers(stored)
        if others and spec.export.fuses and (own := diagonal_parts(factors)):
            # A part that had no adapter is all zeros, from which training could never start.
            layers |= {n: each for n, each in zip(parts, own, strict=True) if each["down"].any()}
        elif others:
            layers |= dict(zip(parts, _cut(file, stored, len(parts)), strict=True))
        elif first != stored and _has_swapped_halves(first, factors, names):
            layers[first] = with_halves_swapped(file.path, stored, factors)
        else:
            layers[first] = factors
    return layers


def _named_families(file: AdapterFile) -> list[FamilySpec]:
    """List the families whose names fit best. Where several do, a width or the header decides."""
    # Of two families with the same layer names, the derived one is rarer, so it goes last.
    families = sorted(map(layer_names, family_specs()), key=lambda names: names.keys.layout.like)
    scores = [sum(f.has(f.in_diffusers(name)[0]) for name in file.layers) for f in families]
    if not any(scores):
        scores = [sum(map(names.has_text, file.layers)) for names in families]
    specs = [names.spec for names in families]
    best = [spec for spec, score in zip(specs, scores, strict=True) if score == max(scores) > 0]
    # SD1.5 and SDXL number their blocks differently, so the wrong one can score higher.
    if any(spec.foreign.text_width for spec in best):
        widths = _input_widths(file, file.layers, "attn2.to_k")
        if by_width := [spec for spec in specs if spec.foreign.text_width in widths]:
            return by_width
    named = [spec for spec in best if any(_header_names(file, v) for v in variants_of(spec.name))]
    return named or best


def _fitting_variants(file: AdapterFile, family: FamilySpec) -> list[FamilySpec]:
    """List the variants that have all of the file's blocks, and its width."""
    names = layer_names(family.name)
    layers = {names.in_diffusers(name)[0]: each for name, each in file.layers.items()}
    usual = {name: factors for name, factors in layers.items() if names.is_adapted(name)}
    blocks, widths = _blocks(list(usual)), _input_widths(file, usual, *_OF_FULL_WIDTH)
    fitting = []
    for spec in variants_of(family.name):
        config = blueprint_config(spec, "full", spec.components.denoiser)
        heads = config.get("num_attention_heads")
        width = heads and config.get("hidden_size", heads * config["attention_head_dim"])
        is_as_wide = not width or widths <= {width}
        if is_as_wide and blocks <= _blocks(adapted_layers(spec)):
            fitting.append(spec)
    return fitting


def _blocks(layers: list[str]) -> set[str]:
    return {block[0] for layer in layers if (block := _BLOCK.match(layer))}


def _input_widths(file: AdapterFile, layers: dict[str, Arrays], *endings: str) -> set[int]:
    if file.obstacle:
        return set()
    return {change_shape(factors)[1] for name, factors in layers.items() if name.endswith(endings)}


def _header_names(file: AdapterFile, spec: FamilySpec) -> bool:
    architecture = file.metadata.get("modelspec.architecture", "").partition("/")[0]
    model = (file.config and file.config.base_model) or file.metadata.get("ss_sd_model_name", "")
    return (
        any(each.hub_id == model and each.variant == spec.variant for each in spec.models)
        or architecture.lower() in (spec.architecture(each).lower() for each in (False, True))
        or file.metadata.get("ss_base_model_version") == spec.export.base_version
    )


def _cut(file: AdapterFile, name: str, parts: int) -> list[Arrays]:
    """Split a fused layer by the rows of its `up` factors."""
    what = "an MLP's gate and input" if parts == 2 else "query, key and value"
    if file.method not in FUSABLE_METHODS:
        raise Refused(
            f"{file.path} treats {what} as one layer, which for a DoRA or a LoKr "
            "cannot be cut apart.",
            "Use a LoRA or a LoHa.",
        )
    factors = file.layers[name]
    spans = fused_rows(parts, *change_shape(factors))
    rows = [end - start for start, end in spans]
    if len(set(rows[:3])) > 1 or min(rows) <= 0:
        cause = f"{file.path} has a layer {name} that is not {what} of one size."
        raise Refused(cause, ITS_OWN_MODEL)
    ups = {kind: matrix for kind, matrix in factors.items() if kind.endswith("up")}
    return [
        factors | {kind: np.ascontiguousarray(up[start:end]) for kind, up in ups.items()}
        for start, end in spans
    ]


def _has_swapped_halves(layer: str, factors: Arrays, names: LayerNames) -> bool:
    """Tell whether diffusers has the two halves of a layer's outputs the other way round."""
    swapped, (outputs, inputs) = names.keys.layout.swapped, change_shape(factors)
    # The last block's number varies by variant, but only its layer outputs just those two.
    is_last = re.sub(r"\.\d+\.", ".{last}.", layer) in swapped and outputs == 2 * inputs
    return layer in swapped or is_last or names.keys.is_swapped_in_blocks(layer)


def with_halves_swapped(path: Path, name: str, factors: Arrays) -> Arrays:
    """Turn a layer's shift and scale from the publisher's order to diffusers', or back."""
    # A LoKr's rows come in groups, one for each row of its small factor.
    kinds = ["mix"] if "mix" in factors else [kind for kind in factors if kind.endswith("up")]
    if any(len(factors[kind]) % 2 for kind in kinds):
        cause = f"{path} has a layer {name} that cannot be cut into a shift and a scale."
        raise Refused(cause, "Use it as it is, with the model that it was made for.")
    return factors | {kind: swap_halves(factors[kind]) for kind in kinds}
