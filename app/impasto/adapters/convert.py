"""Tells what an adapter file is, and writes another trainer's in our form."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from impasto.adapters.matching import (
    by_diffusers_name,
    families_of,
    published_name,
    require_family,
    require_usable,
    variant_of,
)
from impasto.adapters.metadata import (
    commonest_tags,
    disclosed_by,
    kept_by_conversion,
    settings_in,
    title_entries,
    triggers_in,
)
from impasto.adapters.reading import AdapterFile, read_adapter
from impasto.adapters.writing import (
    FAMILY_KEYS,
    KINDS,
    describe_adapter,
    describe_triggers,
    layer_tensors,
    write_adapter,
)
from impasto.models.layer_names import is_text_layer, namings
from impasto.models.specs import FamilySpec, family_spec
from impasto.models.tensors import Arrays
from impasto_system.errors import Refused
from impasto_system.files import refuse_to_replace

_COMFYUI_TEXT = "text_encoders."


@dataclass(frozen=True)
class Converted:
    family: str
    # Several, where the file does not tell them apart and they all give this same file.
    families: list[str]
    method: str
    layers: int
    # Those that this family does not have.
    left_out: list[str]
    # Those that ComfyUI applies and diffusers passes over.
    comfyui_only: list[str]
    # The tokens of bundled embeddings, which are left out: diffusers refuses a file that has any.
    embeddings: tuple[str, ...]


@dataclass(frozen=True)
class _Layer:
    name: str
    factors: Arrays
    # None if the family has no such layer, and two if each loader needs its own.
    stored_as: list[str]


def inspect_adapter(path: Path) -> dict[str, Any]:
    file = read_adapter(path)
    return {
        "families": families_of(file),
        "method": file.method or None,
        "rank": file.rank,
        "alpha": file.alpha,
        "alpha_from": file.config and file.config.origin,
        "factor": file.factor,
        "layers": len(file.layers),
        "text_layers": sum(map(is_text_layer, file.layers)),
        "discloses": disclosed_by(file.metadata),
        "triggers": triggers_in(file.metadata),
        "tags": commonest_tags(file.metadata),
        "settings": settings_in(file.metadata),
        "obstacle": file.obstacle,
    }


def convert_adapter(path: Path, to: Path, family: str | None, overwrite: bool) -> Converted:
    refuse_to_replace(to, overwrite, inputs=[path], verb="convert")
    file = read_adapter(path)
    require_usable(file)
    specs = _candidates(file, family)
    spec, layers = specs[0], list(_layers(file, specs[0]))
    tensors: Arrays = {}
    for layer in layers:
        for name in layer.stored_as:
            tensors |= _with_one_alpha(name, layer.factors, file.alpha, spec)
    if not tensors:
        raise Refused(f"{path} adapts no layer that {spec.title} has.", "Name another --family.")
    # fp16 would flush the small values of a bf16 file to zero.
    dtype = "fp16" if _suits_fp16(tensors) else "fp32"
    write_adapter(to, tensors, _metadata(file, specs, to), dtype)
    kept = {layer.name: layer.stored_as[0] for layer in layers if layer.stored_as}
    return Converted(
        spec.full_name,
        [each.full_name for each in specs],
        file.method,
        len(kept),
        [layer.name for layer in layers if not layer.stored_as],
        [name for name, stored in kept.items() if stored.startswith(_COMFYUI_TEXT)],
        file.embeddings,
    )


def _candidates(file: AdapterFile, family: str | None) -> list[FamilySpec]:
    """Return the family, or all that it may be if the choice changes no tensor."""
    if family:
        spec = family_spec(family)
        require_family(file, spec)
        if spec.name not in namings():
            raise Refused(f"Impasto cannot convert adapters for {spec.title}.", "Use it as it is.")
        return [variant_of(file, family) if family == spec.name else spec]
    found = families_of(file)
    specs = [variant_of(file, each) for each in found]
    outcomes = {
        (spec.export.form, *(name for layer in _layers(file, spec) for name in layer.stored_as))
        for spec in specs
    }
    if len(outcomes) != 1:
        cause = f"could be for {' or '.join(found)}" if found else "is for no family that we know"
        raise Refused(f"{file.path} {cause}.", "Name its family with --family.")
    # Of two that share their names, one was made from the other, and is the rarer.
    return sorted(specs, key=lambda spec: list(namings()).index(spec.name))


def _layers(file: AdapterFile, spec: FamilySpec) -> Iterator[_Layer]:
    for stored in file.layers:
        for name, factors in by_diffusers_name(file, stored, spec.name).items():
            yield _Layer(name, factors, _export_names(name, spec))


def _export_names(layer: str, spec: FamilySpec) -> list[str]:
    naming = namings()[spec.name]
    if is_text_layer(layer):
        return _text_names(layer, spec) if naming.knows_text(layer) else []
    if not naming.has(layer):
        return []
    if naming.knows(layer):
        return [naming.in_export(layer)]
    published = published_name(layer, spec.name)
    names = [f"{naming.prefix}.{published if naming.original else layer}"]
    if re.fullmatch(naming.unshared, layer):
        names.append("lora_unet_" + published.replace(".", "_"))
    return names


def _text_names(layer: str, spec: FamilySpec) -> list[str]:
    number, path = layer[2], layer[4:]
    if path.startswith("encoder.block."):
        return [f"{_COMFYUI_TEXT}t5xxl.transformer.{path}"]
    if path.startswith("layers."):
        return [f"{_COMFYUI_TEXT}transformer.model.{path}"]
    path = path if path == "text_projection" else f"text_model.{path}"
    if spec.export.form == "kohya":
        return [f"te{number if 'text_encoder_2' in spec.components.text else ''}.{path}"]
    if path == "text_projection":
        return [f"{_COMFYUI_TEXT}clip_{'l' if number == '1' else 'g'}.transformer.{path}"]
    return [f"{'text_encoder' if number == '1' else 'text_encoder_2'}.{path}"]


def _metadata(file: AdapterFile, specs: list[FamilySpec], to: Path) -> dict[str, str]:
    ours = describe_adapter(specs[0].full_name, file.method, file.rank, file.alpha)
    if len(specs) > 1:
        ours = {key: value for key, value in ours.items() if key not in FAMILY_KEYS}
    description = f"{' or '.join(spec.title for spec in specs)} {KINDS[file.method]}"
    return (
        kept_by_conversion(file.metadata)
        | {key: str(value) for key, value in ours.items() if value is not None}
        | describe_triggers(triggers_in(file.metadata))
        | title_entries(to, [file.path.stem], description)
    )


def _with_one_alpha(name: str, factors: Arrays, alpha: float, spec: FamilySpec) -> Arrays:
    """diffusers gives every layer of a UNet the commonest alpha."""
    if "whole" in factors:
        return layer_tensors(name, factors, 1, 1, spec.export.form)
    rank = len(factors["down"])
    unscaled = factors | {"up": factors["up"] * np.float32(rank / alpha)}
    return layer_tensors(name, unscaled, rank, alpha, spec.export.form)


def _suits_fp16(tensors: Arrays) -> bool:
    peaks = (float(np.abs(tensor).max()) for tensor in tensors.values())
    return all(peak == 0 or peak >= float(np.finfo(np.float16).smallest_normal) for peak in peaks)
