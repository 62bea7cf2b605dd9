"""An adapter in memory, by diffusers' layer names: what the tools load, change and save."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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

_COMFYUI_TEXT = "text_encoders."
_NAME_THE_FAMILY = action("name its family", "option", "--family")


@dataclass(frozen=True)
class LoadedAdapter:
    # The files that it was made from. Their names count as private.
    sources: tuple[Path, ...]
    # Every family that it fits. Saving it for any of them gives the same tensors.
    specs: tuple[FamilySpec, ...]
    method: str
    rank: int
    alpha: float
    # In fp32, with every scale multiplied in.
    layers: Mapping[str, Arrays]
    # The entries of the header that are still true, and not private.
    header: Mapping[str, str]
    triggers: tuple[str, ...] = ()
    diffs: Arrays = field(default_factory=dict)
    # The sources' layers that the family lacks, and the tokens of their bundled embeddings.
    left_out: tuple[str, ...] = ()
    embeddings: tuple[str, ...] = ()
    # A sentence for the header on each thing that was done to it.
    history: tuple[str, ...] = ()

    @property
    def spec(self) -> FamilySpec:
        return self.specs[0]

    @property
    def comfyui_only(self) -> list[str]:
        """The layers that ComfyUI applies and diffusers ignores."""
        names = {layer: _export_names(layer, self.spec)[0] for layer in self.layers}
        return [layer for layer, name in names.items() if name.startswith(_COMFYUI_TEXT)]

    def require_lora(self, verb: str) -> None:
        """Refuse an adapter whose change is not a product of two thin factors."""
        if self.method != "lora":
            path, kind = self.sources[0], metadata.KINDS[self.method]
            raise Refused(
                f"{path.name} is a {kind}, which cannot be {verb}.",
                "Merge it into its model, and extract a LoRA from the result.",
            )


def load_adapters(paths: Sequence[Path], family: str | None) -> list[LoadedAdapter]:
    """Read files that are all for one family, which is found from them unless it is named."""
    read = list(map(read_adapter, paths))
    # Training cannot use diffs, but the tools keep them.
    files = [file.without_diffs() for file in read]
    for file in files:
        file.require_usable()
    specs = tuple(_candidates(files, family))
    return [_loaded(file, specs) for file in read]


def save_adapter(adapter: LoadedAdapter, to: Path) -> None:
    """Write it in the form of our own exports."""
    spec, *alike = adapter.specs
    named = {}
    for layer, factors in _with_namesakes_of_one_rank(adapter).items():
        name, *as_published = _export_names(layer, spec)
        named[name] = factors
        for second in as_published:
            is_swapped = layer_names(spec.name).keys.is_swapped(f"{layer}.")
            source = adapter.sources[0]
            named[second] = with_halves_swapped(source, layer, factors) if is_swapped else factors
    tensors = dict(adapter.diffs)
    for name, factors in as_written(named, spec).items():
        tensors |= _with_one_alpha(name, factors, adapter.alpha, spec.export.form)
    title = f"{' or '.join(each.title for each in adapter.specs)} {metadata.KINDS[adapter.method]}"
    header = (
        dict(adapter.header)
        | ({} if alike else metadata.describe_family(spec, adapter.method))
        | metadata.describe_adapter(spec, adapter.method, adapter.rank, adapter.alpha)
        | metadata.describe_triggers(adapter.triggers)
        | metadata.credit_entries(description=" ".join(adapter.history))
        | metadata.title_entries(to, [path.stem for path in adapter.sources], title)
    )
    # fp16 would flush the small values of a bf16 file to zero.
    write_adapter(to, tensors, header, "fp16" if _suits_fp16(tensors) else "fp32")


def _loaded(file: AdapterFile, specs: tuple[FamilySpec, ...]) -> LoadedAdapter:
    spec = specs[0]
    layers = diffusers_layers(file, spec)
    kept = {layer: factors for layer, factors in layers.items() if _export_names(layer, spec)}
    if not kept:
        raise Refused(f"{file.path} adapts no layer that {spec.title} has.", "", _NAME_THE_FAMILY)
    return LoadedAdapter(
        sources=(file.path,),
        specs=specs,
        method=file.method,
        rank=file.rank,
        alpha=file.alpha,
        layers=kept,
        header=metadata.kept_by_conversion(file.metadata),
        triggers=tuple(metadata.triggers_in(file.metadata)),
        diffs=file.diffs,
        left_out=tuple(layer for layer in layers if layer not in kept),
        embeddings=file.embeddings,
    )


def _candidates(files: Sequence[AdapterFile], family: str | None) -> list[FamilySpec]:
    """Return the named family, or else all that fit, provided that they convert identically."""
    first = files[0]
    if family:
        spec = family_spec(family)
        for file in files:
            require_fit(file, spec)
        return [variant_of(first, spec) if family == spec.name else spec]
    specs = [variant_of(first, each) for each in _common_families(files)]
    outcomes = set()
    for spec in specs:
        layers = [layer for file in files for layer in diffusers_layers(file, spec)]
        outcomes.add((spec.export.form, *(n for each in layers for n in _export_names(each, spec))))
    if len(outcomes) != 1:
        names = " or ".join(spec.name for spec in specs)
        raise Refused(f"{first.path} could be for {names}.", "", _NAME_THE_FAMILY)
    return specs


def _common_families(files: Sequence[AdapterFile]) -> list[FamilySpec]:
    found = {file.path: families_of(file) for file in files}
    if unknown := [path for path, specs in found.items() if not specs]:
        raise Refused(f"{unknown[0]} is for no family that we know.", "", _NAME_THE_FAMILY)
    first, *others = found.values()
    if common := [spec for spec in first if all(spec in specs for specs in others)]:
        return common
    each = (f"{p.name} is for {' or '.join(s.title for s in specs)}" for p, specs in found.items())
    cause = f"These adapters are for different families: {', and '.join(each)}."
    raise Refused(cause, "Combine only adapters that were made for the same model.")


def _with_namesakes_of_one_rank(adapter: LoadedAdapter) -> dict[str, Arrays]:
    """Pad with zeros the ranks of a layer, such as `proj_out`, and of those whose names end so.

    peft finds a layer's rank by the end of its name, so diffusers cannot load them otherwise.
    """
    layers = dict(adapter.layers)
    for short in [name for name in layers if "." not in name and adapter.method == "lora"]:
        namesakes = [name for name in layers if f".{name}".endswith(f".{short}")]
        rank = max(len(layers[name]["down"]) for name in namesakes)
        for name in namesakes:
            up, down = layers[name]["up"], layers[name]["down"]
            more, rest = (0, rank - len(down)), [(0, 0)] * down.ndim
            layers[name] = {
                "down": np.pad(down, [more, *rest[1:]]),
                "up": np.pad(up, [(0, 0), more, *[(0, 0)] * (up.ndim - 2)]),
            }
    return layers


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
