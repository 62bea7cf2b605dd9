"""Rewrites another trainer's adapter in the form of our own exports."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from impasto.adapters import metadata
from impasto.adapters.fused import as_written
from impasto.adapters.layer_names import layer_names
from impasto.adapters.matching import (
    diffusers_layers,
    families_of,
    require_fit,
    variant_of,
    with_halves_swapped,
)
from impasto.adapters.reading import AdapterFile, read_adapter
from impasto.adapters.writing import kohya_name, layer_tensors, write_adapter
from impasto.models.specs import AdapterForm, FamilySpec, family_spec
from impasto.models.tensors import Arrays
from impasto_system.actions import action
from impasto_system.errors import Refused
from impasto_system.files import refuse_to_replace

_COMFYUI_TEXT = "text_encoders."
_NAME_THE_FAMILY = action("name its family", "option", "--family")


@dataclass(frozen=True)
class Converted:
    """What a conversion wrote, and what it could not keep."""

    family: str
    # Every family that the input fits. Converting for any of them gives the same tensors.
    families: list[str]
    method: str
    layers: int
    # The layers that this family does not have.
    left_out: list[str]
    # The layers that ComfyUI applies and diffusers ignores.
    comfyui_only: list[str]
    # The tokens of bundled embeddings, which are left out: diffusers refuses a file that has any.
    embeddings: tuple[str, ...]


def convert_adapter(path: Path, to: Path, family: str | None, overwrite: bool) -> Converted:
    refuse_to_replace(to, overwrite, inputs=[path], verb="convert")
    file = read_adapter(path)
    file.require_usable()
    spec, *alike = specs = _candidates(file, family)
    layers = diffusers_layers(file, spec)
    kept = {layer: names for layer in layers if (names := _export_names(layer, spec))}
    if not kept:
        raise Refused(f"{path} adapts no layer that {spec.title} has.", "", _NAME_THE_FAMILY)
    named = {}
    for layer, (name, *as_published) in kept.items():
        named[name] = factors = layers[layer]
        for second in as_published:
            if layer_names(spec.name).keys.is_swapped(f"{layer}."):
                factors = with_halves_swapped(file, layer, factors)
            named[second] = factors
    tensors: Arrays = {}
    for name, factors in as_written(named, spec).items():
        tensors |= _with_one_alpha(name, factors, file.alpha, spec.export.form)
    description = f"{' or '.join(each.title for each in specs)} {metadata.KINDS[file.method]}"
    header = (
        metadata.kept_by_conversion(file.metadata)
        | ({} if alike else metadata.describe_family(spec, file.method))
        | metadata.describe_adapter(spec, file.method, file.rank, file.alpha)
        | metadata.describe_triggers(metadata.triggers_in(file.metadata))
        | metadata.title_entries(to, [path.stem], description)
    )
    # fp16 would flush the small values of a bf16 file to zero.
    write_adapter(to, tensors, header, "fp16" if _suits_fp16(tensors) else "fp32")
    return Converted(
        family=spec.full_name,
        families=[each.full_name for each in specs],
        method=file.method,
        layers=len(kept),
        left_out=[layer for layer in layers if layer not in kept],
        comfyui_only=[layer for layer in kept if kept[layer][0].startswith(_COMFYUI_TEXT)],
        embeddings=file.embeddings,
    )


def _candidates(file: AdapterFile, family: str | None) -> list[FamilySpec]:
    """Return the named family, or else all that fit, provided that they convert identically."""
    if family:
        spec = family_spec(family)
        require_fit(file, spec)
        return [variant_of(file, spec) if family == spec.name else spec]
    specs = [variant_of(file, each) for each in families_of(file)]
    outcomes = set()
    for spec in specs:
        layers = diffusers_layers(file, spec)
        outcomes.add((spec.export.form, *(n for each in layers for n in _export_names(each, spec))))
    if len(outcomes) != 1:
        names = " or ".join(spec.name for spec in specs)
        cause = f"could be for {names}" if specs else "is for no family that we know"
        raise Refused(f"{file.path} {cause}.", "", _NAME_THE_FAMILY)
    return specs


def _export_names(layer: str, spec: FamilySpec) -> list[str]:
    """Return a layer's export names: none if the family lacks it, two if loaders disagree."""
    names = layer_names(spec.name)
    if names.has_text(layer):
        return [_text_name(layer, spec)]
    if not names.has(layer):
        return []
    if re.fullmatch(spec.foreign.written_twice, layer):
        return [f"{spec.export.prefix}.{layer}", kohya_name(f"unet.{names.as_published(layer)}")]
    return [names.in_export(layer)]


def _text_name(layer: str, spec: FamilySpec) -> str:
    encoder, _, path = layer.partition(".")
    if path.startswith("encoder.block."):
        return f"{_COMFYUI_TEXT}t5xxl.transformer.{path}"
    if path.startswith("layers."):
        return f"{_COMFYUI_TEXT}transformer.model.{path}"
    path = path if path == "text_projection" else f"text_model.{path}"
    if spec.export.form == "kohya":
        return f"{encoder if 'text_encoder_2' in spec.components.text else 'te'}.{path}"
    if path == "text_projection":
        return f"{_COMFYUI_TEXT}clip_{'l' if encoder == 'te1' else 'g'}.transformer.{path}"
    return f"{'text_encoder' if encoder == 'te1' else 'text_encoder_2'}.{path}"


def _with_one_alpha(name: str, factors: Arrays, alpha: float, form: AdapterForm) -> Arrays:
    """Rescale a layer to the file's one alpha, since diffusers uses one for a whole UNet."""
    if "whole" in factors:
        return layer_tensors(name, factors, 1, 1, form)
    rank = len(factors["down"])
    unscaled = factors | {"up": factors["up"] * np.float32(rank / alpha)}
    return layer_tensors(name, unscaled, rank, alpha, form)


def _suits_fp16(tensors: Arrays) -> bool:
    peaks = (float(np.abs(tensor).max()) for tensor in tensors.values())
    return all(peak == 0 or peak >= float(np.finfo(np.float16).smallest_normal) for peak in peaks)
