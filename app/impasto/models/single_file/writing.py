"""Writes a model as the one file that ComfyUI reads, tensor by tensor and without torch."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from impasto import __version__
from impasto.models.folder import ModelFolder
from impasto.models.key_map import KeyMap, network_tensors
from impasto.models.layouts import Layout, layouts
from impasto.models.single_file.lineage import DISTILLED, derivative_of
from impasto.models.single_file.recognition import DISTILLED_KEY, VARIANT_KEY
from impasto.models.specs import FamilySpec
from impasto.models.tensors import (
    TYPES,
    Array,
    LazyTensor,
    StoredTensor,
    read_header,
    stored_tensors,
    swap_halves,
    write_tensors,
)
from impasto_system.errors import Refused

# By their names in diffusers. Each is read as integers of its type's width.
Component = dict[str, LazyTensor]


def layout_of(spec: FamilySpec, component: str) -> Layout:
    own = layouts()[spec.name]
    return layouts()[own.bundled[component]] if component in own.bundled else own


def stored_component(model: ModelFolder, component: str) -> dict[str, StoredTensor]:
    if component in model.missing:
        raise model.lack()
    if network := model.parts.get(component):
        return network_tensors(network, model.config(component))
    weights, folder = model.weights(component), model.folder_of(component)
    if not weights.is_safetensors:
        raise Refused(f"The weights in {folder} are pickled.", "Use a copy in .safetensors files.")
    keys = KeyMap(layout_of(model.spec, component), model.config(component))
    return {
        keys.usual(name): piece
        for file in weights.files
        for name, piece in stored_tensors(read_header(folder / file)).items()
    }


def type_to_write(piece: StoredTensor) -> str:
    """fp8 is widened: it is too coarse to hold a change, and its scales would be lost."""
    return "bfloat16" if piece.is_fp8 else piece.dtype


def deferred(pieces: Mapping[str, StoredTensor]) -> Component:
    def read(piece: StoredTensor) -> Array:
        return piece.values(type_to_write(piece))

    return {
        name: LazyTensor(type_to_write(piece), piece.shape, functools.partial(read, piece))
        for name, piece in pieces.items()
        if not name.endswith("position_ids")
    }


def size_of(component: Component) -> int:
    widths = dict(TYPES.values())
    return sum(widths[tensor.dtype] * math.prod(tensor.shape) for tensor in component.values())


def write_model_file(
    path: Path,
    model: ModelFolder,
    components: Mapping[str, Component],
    metadata: Mapping[str, str] | None = None,
) -> None:
    spec = model.spec
    tensors: dict[str, LazyTensor] = {}
    for name, component in components.items():
        keys = KeyMap(layout_of(spec, name), model.config(name))
        prefix = spec.single_file.get(name, keys.layout.prefix)
        tensors |= {prefix + key: value for key, value in as_published(keys, component).items()}
    about = {
        "format": "pt",
        "impasto_version": __version__,
        VARIANT_KEY: spec.full_name,
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": spec.export.architecture,
        "modelspec.implementation": spec.export.implementation,
        "modelspec.title": path.stem,
    }
    # The new file's name may not say so.
    if (derivative := derivative_of(model)) and derivative.what == DISTILLED:
        about[DISTILLED_KEY] = "true"
    if spec.objective == "diffusion":
        scheduler = model.config("scheduler")
        predicts_v = scheduler.get("prediction_type") == "v_prediction"
        about["modelspec.prediction_type"] = "v" if predicts_v else "epsilon"
        marks = {"v_pred": predicts_v, "ztsnr": scheduler.get("rescale_betas_zero_snr")}
        empty = LazyTensor("float32", (0,), lambda: np.zeros(0, np.float32))
        tensors |= {mark: empty for mark, is_set in marks.items() if is_set}
    write_tensors(path, tensors, about | dict(metadata or {}))


def as_published(keys: KeyMap, component: Component) -> dict[str, LazyTensor]:
    fused: dict[str, dict[int, str]] = defaultdict(dict)
    for name in component:
        theirs, place = keys.theirs(name)
        fused[theirs][place] = name
    return {
        theirs: _joined(
            keys, theirs, {names[place]: component[names[place]] for place in sorted(names)}
        )
        for theirs, names in fused.items()
    }


def _joined(keys: KeyMap, theirs: str, parts: Component) -> LazyTensor:
    (ours, first), *others = parts.items()
    is_transposed = theirs in keys.layout.transposed
    shape = (sum(p.shape[0] for p in parts.values()), *first.shape[1:]) if others else first.shape
    if any(part.dtype != first.dtype for _, part in others):
        raise Refused(f"The parts of {theirs} are stored in different types.", "Use another model.")

    def read() -> Array:
        bits = (
            np.concatenate([part.read().view(part.dtype) for part in parts.values()])
            if others
            else first.read()
        )
        return bits.T if is_transposed else swap_halves(bits) if keys.is_swapped(ours) else bits

    return LazyTensor(
        first.dtype, shape[::-1] if is_transposed else keys.their_shape(ours, shape), read
    )
