"""Adds an adapter's change to its model's weights, and writes the model as one file."""

import functools
import itertools
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from impasto.adapters.layer_names import ANIMA_CONDITIONER, is_text_layer
from impasto.adapters.matching import ITS_OWN_MODEL, diffusers_layers, require_fit
from impasto.adapters.metadata import title_entries, triggers_in
from impasto.adapters.model_weights import only_denoiser, open_model, with_weights
from impasto.adapters.reading import read_adapter
from impasto.adapters.shapes import change_shape
from impasto.adapters.strengths import require_strength
from impasto.models.folder import ModelFolder
from impasto.models.layouts import layouts
from impasto.models.single_file import writing
from impasto.models.tensors import Array, Arrays, StoredTensor
from impasto_system.actions import action
from impasto_system.errors import Refused
from impasto_system.files import free_bytes, refuse_to_replace
from impasto_system.progress import SILENT, Reporter


@dataclass(frozen=True)
class Merged:
    """What a merge wrote, and what it could not keep."""

    family: str
    layers: int
    # The layers that the model's file does not hold, such as a separate text encoder's.
    left_out: list[str]
    # The tokens of the adapter's bundled embeddings, for which a model has no place.
    embeddings: tuple[str, ...]


def merge_adapter(
    path: Path, source: str, to: Path, strength: float, overwrite: bool, reporter: Reporter = SILENT
) -> Merged:
    require_strength(strength)
    refuse_to_replace(to, overwrite)
    file, model = read_adapter(path), open_model(source)
    require_fit(file, model.spec)
    denoiser = _denoiser(model)
    model = with_weights(model, source, reporter)
    names = [denoiser, *(n for n in layouts()[model.spec.name].bundled if n not in model.missing)]
    stored = {name: model.tensors(name) for name in names}
    read = {path, *(tensor.path for tensors in stored.values() for tensor in tensors.values())}
    refuse_to_replace(to, overwrite, inputs=read, verb="merge")
    components = {name: writing.lazy_tensors(tensors) for name, tensors in stored.items()}
    layers, done = diffusers_layers(file, model.spec), itertools.count()
    left_out: list[str] = []

    def merge_layer(weight: StoredTensor, factors: Arrays) -> Array:
        reporter.progress("Merging", next(done), len(layers) - len(left_out))
        return _merged(weight, factors, strength)

    for layer, factors in layers.items():
        component, name = _place(layer, denoiser)
        if not (weight := stored.get(component, {}).get(name)):
            left_out.append(layer)
        elif change_shape(factors) == (weight.shape[0], math.prod(weight.shape[1:])):
            merged = functools.partial(merge_layer, weight, factors)
            components[component][name] = replace(components[component][name], read=merged)
        else:
            raise Refused(f"{layer} in {path} does not fit this model.", ITS_OWN_MODEL)
    if not (count := len(layers) - len(left_out)):
        raise Refused(f"{path} adapts no layer that {model.spec.title} has.", ITS_OWN_MODEL)
    _check_space(to, sum(map(writing.total_bytes, components.values())))
    metadata = title_entries(to, [path.stem], f"{model.spec.title} with a merged adapter")
    if triggers := triggers_in(file.metadata):
        metadata["modelspec.trigger_phrase"] = ", ".join(triggers)
    writing.write_model_file(to, model, components, metadata)
    return Merged(model.spec.full_name, layers=count, left_out=left_out, embeddings=file.embeddings)


def _denoiser(model: ModelFolder) -> str:
    spec = model.spec
    if spec.name not in layouts() or model.has_random_weights:
        raise Refused(f"{model.path} cannot be written as one file.", "Use the adapter as it is.")
    return only_denoiser(model)


def _place(layer: str, denoiser: str) -> tuple[str, str]:
    """Return a layer's component, and the name of its weight there."""
    if layer.startswith(ANIMA_CONDITIONER):
        return "text_conditioner", f"{layer.removeprefix(ANIMA_CONDITIONER)}.weight"
    if not is_text_layer(layer):
        return denoiser, f"{layer}.weight"
    encoder, _, path = layer.partition(".")
    component = "text_encoder" if encoder == "te1" else f"text_encoder_{encoder[2:]}"
    return component, f"{path}.weight" if path == "text_projection" else f"text_model.{path}.weight"


def _merged(stored: StoredTensor, factors: Arrays, strength: float) -> Array:
    weight, change = stored.values(), weight_change(factors).reshape(stored.shape)
    if "magnitude" in factors:
        change += weight
        axes = (0, *range(2, change.ndim))
        lengths = np.sqrt(np.square(change).sum(axes, keepdims=True)).clip(min=1e-12)
        change *= factors["magnitude"].reshape(lengths.shape) / lengths
        change -= weight
    change *= strength
    weight += change
    return weight.astype(writing.dtype_to_write(stored), copy=False)


def weight_change(factors: Arrays) -> Array:
    """Multiply the factors out into a matrix. A DoRA's magnitudes are not applied."""
    flat = {name: value.reshape(len(value), -1) for name, value in factors.items()}
    change: Array = flat["whole"] if "whole" in flat else flat["up"] @ flat["down"]
    if "mask_up" in flat:
        change *= flat["mask_up"] @ flat["mask_down"]
    return np.kron(flat["mix"], change) if "mix" in flat else change


def _check_space(to: Path, needed: int) -> None:
    free = free_bytes(to.parent)
    if needed > free:
        cause = f"{to} needs {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} are free."
        raise Refused(cause, "Free some space.", action("write elsewhere", "option", "--out"))
