"""Writes a model as the one file that ComfyUI reads, tensor by tensor and without torch."""

import functools
import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from impasto import __version__
from impasto.models.distilled import distilled_spec
from impasto.models.folder import ModelFolder
from impasto.models.key_map import KeyMap
from impasto.models.layouts import Layout, layouts
from impasto.models.quantized.packed import PackedTensor
from impasto.models.single_file.lineage import DISTILLED, derivative_of
from impasto.models.single_file.recognition import DISTILLED_KEY, VARIANT_KEY
from impasto.models.specs import FamilySpec, overlay
from impasto.models.tensors import Array, LazyTensor, StoredTensor, swap_halves, write_tensors
from impasto.settings.schema import ModelSettings
from impasto_system.errors import Refused

# A component's weights, by their names in diffusers.
Component = dict[str, LazyTensor]


def write_model_file(
    path: Path,
    model: ModelFolder,
    components: Mapping[str, Component],
    metadata: Mapping[str, str] | None = None,
) -> None:
    spec = model.spec
    tensors: dict[str, LazyTensor | Array] = {}
    for name, component in components.items():
        keys = KeyMap(layout_of(spec, name), model.config(name))
        prefix = spec.single_file.get(name, keys.layout.prefix)
        tensors |= {prefix + key: value for key, value in as_published(keys, component).items()}
    layout = layouts()[spec.name]
    for name, values in layout.constants.items():
        tensors.setdefault(layout.prefix + name, np.array(values, np.float32))
    if mark := layout.variant_marks.get(spec.variant or ""):
        tensors.setdefault(layout.prefix + mark, np.zeros(0, np.float32))
    for_comfyui = overlay(layout.metadata, layout.variant_metadata.get(spec.variant or "", {}))
    is_few_step = bool(distilled_spec(model, ModelSettings()))
    header = {
        "format": "pt",
        "impasto_version": __version__,
        VARIANT_KEY: spec.full_name,
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": spec.architecture(is_few_step),
        "modelspec.implementation": spec.export.implementation,
        "modelspec.title": path.stem,
        **{key: json.dumps(value) for key, value in for_comfyui.items()},
    }
    # Record the distillation, since the new file's name may not show it.
    if (derivative := derivative_of(model)) and derivative.what == DISTILLED:
        header[DISTILLED_KEY] = "true"
    if spec.objective == "diffusion":
        header["modelspec.prediction_type"] = "v" if model.predicts_v else "epsilon"
        if model.predicts_v:
            tensors["v_pred"] = np.zeros(0, np.float32)
        if model.config("scheduler").get("rescale_betas_zero_snr"):
            tensors["ztsnr"] = np.zeros(0, np.float32)
    write_tensors(path, tensors, header | dict(metadata or {}))


def layout_of(spec: FamilySpec, component: str) -> Layout:
    """Return the layout of the denoiser, or of a part that is bundled in its file."""
    own = layouts()[spec.name]
    return layouts()[own.bundled[component]] if component in own.bundled else own


def dtype_to_write(stored: StoredTensor) -> str:
    """Return the stored dtype, or bf16 for a quantized one, which is too coarse for a merge."""
    return "bfloat16" if stored.is_fp8 or isinstance(stored, PackedTensor) else stored.dtype


def lazy_tensors(tensors: Mapping[str, StoredTensor]) -> Component:
    """Wrap stored tensors, so that each is read only when it is written."""

    def lazy(stored: StoredTensor) -> LazyTensor:
        dtype = dtype_to_write(stored)
        return LazyTensor(dtype, stored.shape, functools.partial(stored.values, dtype))

    return {name: lazy(each) for name, each in tensors.items() if not name.endswith("position_ids")}


def total_bytes(component: Component) -> int:
    return sum(tensor.nbytes for tensor in component.values())


def as_published(keys: KeyMap, component: Component) -> dict[str, LazyTensor]:
    """Rename, fuse and reshape a component's tensors as its publisher's file has them."""
    fused: dict[str, dict[int, str]] = defaultdict(dict)
    for name in component:
        theirs, place = keys.theirs(name)
        fused[theirs][place] = name
    return {
        theirs: _fuse(keys, theirs, {name: component[name] for _, name in sorted(names.items())})
        for theirs, names in fused.items()
    }


def _fuse(keys: KeyMap, theirs: str, parts: Component) -> LazyTensor:
    (ours, first), *others = parts.items()
    is_transposed = theirs in keys.layout.transposed
    shape = (sum(p.shape[0] for p in parts.values()), *first.shape[1:]) if others else first.shape
    if any(part.dtype != first.dtype for _, part in others):
        raise Refused(f"The parts of {theirs} are stored in different types.", "Use another model.")

    def read() -> Array:
        values = np.concatenate([p.read() for p in parts.values()]) if others else first.read()
        if keys.is_head_bank(theirs):
            heads = values.reshape(len(parts), -1)
            heads[1:] -= heads[0]
        if is_transposed:
            return values.T
        return swap_halves(values) if keys.is_swapped(ours) else values

    shape = shape[::-1] if is_transposed else keys.their_shape(ours, shape)
    return LazyTensor(first.dtype, shape, read)
