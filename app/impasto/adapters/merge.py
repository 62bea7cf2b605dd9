"""Adds an adapter's change to its model's weights, and writes the model as one file."""

import functools
import math
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from impasto.adapters.matching import by_diffusers_name, require_family, require_usable
from impasto.adapters.metadata import title_entries, triggers_in
from impasto.adapters.reading import read_adapter
from impasto.models.folder import ModelFolder
from impasto.models.layer_names import is_text_layer
from impasto.models.layouts import layouts
from impasto.models.lookup import describe_model, fetch_model, normalise_source
from impasto.models.single_file.reading import open_alone
from impasto.models.single_file.writing import (
    deferred,
    size_of,
    stored_component,
    type_to_write,
    write_model_file,
)
from impasto.models.tensors import Array, Arrays, StoredTensor, to_bits
from impasto_system.errors import Refused
from impasto_system.files import refuse_to_replace

_ANIMAS_CONDITIONER = "llm_adapter."
_ITS_OWN_MODEL = "Use the model that it was made for."


@dataclass(frozen=True)
class Merged:
    family: str
    layers: int
    # Those that the file does not hold, such as a separate text encoder's.
    left_out: list[str]
    # The tokens of the adapter's bundled embeddings, for which a model has no place.
    embeddings: tuple[str, ...]


def merge_adapter(
    path: Path, source: str, to: Path, strength: float = 1, overwrite: bool = False
) -> Merged:
    if not math.isfinite(strength):
        raise Refused(f"The strength cannot be {strength}.", "Use a number such as 0.8.")
    refuse_to_replace(to, overwrite)
    file, source = read_adapter(path), normalise_source(source)
    model = open_alone(Path(source)) if Path(source).is_file() else describe_model(source)
    require_usable(file)
    require_family(file, model.spec)
    denoiser = _denoiser(model)
    # A file's separate parts are not needed, and so are not fetched.
    model = model if model.checkpoint else fetch_model(source)
    names = [denoiser, *(n for n in layouts()[model.spec.name].bundled if n not in model.missing)]
    stored = {name: stored_component(model, name) for name in names}
    read = {path, *(piece.path for pieces in stored.values() for piece in pieces.values())}
    refuse_to_replace(to, overwrite, inputs=read, verb="merge")
    components = {name: deferred(pieces) for name, pieces in stored.items()}
    left_out, count = [], 0
    for stored_layer in file.layers:
        for layer, factors in by_diffusers_name(file, stored_layer, model.spec.name).items():
            component, name = _place(layer, denoiser)
            if not (piece := stored.get(component, {}).get(name)):
                left_out.append(layer)
                continue
            if _shape_of_change(factors) != (piece.shape[0], math.prod(piece.shape[1:])):
                raise Refused(f"{layer} in {path} does not fit this model.", _ITS_OWN_MODEL)
            merged = functools.partial(_merged, piece, factors, strength)
            components[component][name] = replace(components[component][name], read=merged)
            count += 1
    if not count:
        raise Refused(f"{path} adapts no layer that {model.spec.title} has.", _ITS_OWN_MODEL)
    _check_space(to, sum(map(size_of, components.values())))
    metadata = title_entries(to, [path.stem], f"{model.spec.title} with a merged adapter")
    if triggers := triggers_in(file.metadata):
        metadata["modelspec.trigger_phrase"] = ", ".join(triggers)
    write_model_file(to, model, components, metadata)
    return Merged(model.spec.full_name, count, left_out, file.embeddings)


def _denoiser(model: ModelFolder) -> str:
    spec = model.spec
    if spec.name not in layouts() or model.has_random_weights:
        raise Refused(f"{model.path} cannot be written as one file.", "Use the adapter as it is.")
    if model.checkpoint or not spec.components.experts:
        return spec.components.denoiser
    raise Refused(
        f"{spec.title} has two experts, each with its own adapter.",
        "Name the file of the expert that this adapter is for.",
    )


def _place(layer: str, denoiser: str) -> tuple[str, str]:
    """The component, and the weight in it."""
    if layer.startswith(_ANIMAS_CONDITIONER):
        return "text_conditioner", f"{layer.removeprefix(_ANIMAS_CONDITIONER)}.weight"
    if not is_text_layer(layer):
        return denoiser, f"{layer}.weight"
    encoder, _, path = layer.partition(".")
    component = "text_encoder" if encoder == "te1" else f"text_encoder_{encoder[2:]}"
    return component, f"{path}.weight" if path == "text_projection" else f"text_model.{path}.weight"


def _shape_of_change(factors: Arrays) -> tuple[int, int]:
    first, last = (factors.get("whole", factors.get(name)) for name in ("up", "down"))
    assert first is not None
    assert last is not None
    rows, columns = factors["mix"].shape if "mix" in factors else (1, 1)
    return rows * len(first), columns * last[0].size


def _merged(piece: StoredTensor, factors: Arrays, strength: float) -> Array:
    weight, change = piece.values(), _change(factors).reshape(piece.shape)
    if "magnitude" in factors:
        change += weight
        axes = (0, *range(2, change.ndim))
        lengths = np.sqrt(np.square(change).sum(axes, keepdims=True)).clip(min=1e-12)
        change *= factors["magnitude"].reshape(lengths.shape) / lengths
        change -= weight
    change *= strength
    weight += change
    return to_bits(weight, type_to_write(piece))


def _change(factors: Arrays) -> Array:
    flat = {name: value.reshape(len(value), -1) for name, value in factors.items()}
    change: Array = flat["whole"] if "whole" in flat else flat["up"] @ flat["down"]
    if "mask_up" in flat:
        change *= flat["mask_up"] @ flat["mask_down"]
    return np.kron(flat["mix"], change) if "mix" in flat else change


def _check_space(to: Path, needed: int) -> None:
    free = shutil.disk_usage(next(folder for folder in to.parents if folder.exists())).free
    if needed > free:
        raise Refused(
            f"{to} needs {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} are free.",
            "Free some space, or choose another folder with --out.",
        )
