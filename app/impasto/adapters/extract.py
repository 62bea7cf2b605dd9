"""Makes a LoRA of the difference between a fine-tune and its base, one weight at a time."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from impasto.adapters.convert import Converted, write_result
from impasto.adapters.layer_names import layer_names, plain_name
from impasto.adapters.loaded import LoadedAdapter
from impasto.adapters.low_rank import as_matrix, leading_svd
from impasto.adapters.metadata import credit_entries
from impasto.adapters.model_weights import only_denoiser, open_model, with_weights
from impasto.adapters.shrink import Loss, percent, require_rank
from impasto.models.folder import ModelFolder
from impasto.models.public_names import hub_id_of
from impasto.models.specs import FamilySpec
from impasto.models.tensors import Array, StoredTensor
from impasto_system.errors import Refused
from impasto_system.files import refuse_to_replace
from impasto_system.progress import SILENT, Reporter

USUAL_RANK = 32
_ITS_BASE = "Name the model that the fine-tune was trained from."


@dataclass(frozen=True)
class Extracted(Converted):
    """Its `loss` is of the whole difference."""

    # The share of the difference that no rank can hold: in biases, norms and embeddings.
    beyond_reach: float
    # Whether a model is stored in 8 bits or fewer, so that its rounding counts as difference.
    is_rounded: bool


class _Pair(NamedTuple):
    """A tensor in both models, named as an adapter's layers are."""

    name: str
    tuned: StoredTensor
    base: StoredTensor

    def difference(self) -> Array:
        values = self.tuned.values()
        values -= self.base.values()
        return values


def usual_name(tuned: str) -> str:
    name = re.sub(r"\.(safetensors|sft|gguf)$", "", Path(tuned).absolute().name, flags=re.I)
    return f"{name}-lora.safetensors"


def extract_adapter(
    tuned: str, base: str, to: Path, rank: int, overwrite: bool, reporter: Reporter = SILENT
) -> Extracted:
    require_rank(rank)
    refuse_to_replace(to, overwrite)
    reporter.progress("Reading")
    models = _open_both(tuned, base, reporter)
    spec, pairs = models[1].spec, list(_pairs(*models))
    read = {tensor.path for pair in pairs for tensor in (pair.tuned, pair.base)}
    refuse_to_replace(to, overwrite, inputs=read, verb="compare")
    layers, spectra, wholes = {}, {}, {}
    for pair in _with_progress(pairs, reporter):
        difference, layer = pair.difference(), pair.name.removesuffix(".weight")
        if not (energy := _energy(difference, pair.name)):
            continue
        wholes[layer] = energy
        if _can_adapt(pair, spec):
            svd = leading_svd(as_matrix(difference), rank)
            layers[layer], spectra[layer] = svd.factors(rank, pair.base.shape[1:]), svd.energies
    if not layers:
        raise Refused(f"{tuned} and {base} differ in no layer that a LoRA can change.", _ITS_BASE)
    loss, rank = Loss.of(spectra, wholes, rank), max(len(f["down"]) for f in layers.values())
    adapter = LoadedAdapter(
        sources=(Path(tuned),),
        specs=(spec,),
        method="lora",
        rank=rank,
        alpha=float(rank),
        layers=layers,
        header=credit_entries(model=hub_id_of(base, spec) or ""),
        history=(f"Extracted from a fine-tune, with {percent(loss.kept)} of its difference.",),
    )
    denoiser = spec.components.denoiser
    return Extracted(
        **vars(write_result(adapter, to, loss, reporter)),
        beyond_reach=sum(wholes[n] for n in wholes.keys() - layers) / sum(wholes.values()),
        is_rounded=any(model.quantization(denoiser) for model in models)
        or any(pair.tuned.is_fp8 or pair.base.is_fp8 for pair in pairs),
    )


def _open_both(tuned: str, base: str, reporter: Reporter) -> tuple[ModelFolder, ModelFolder]:
    first, second = open_model(tuned), open_model(base)
    if first.spec.name != second.spec.name:
        cause = f"{tuned} is a model of {first.spec.title}, and {base} of {second.spec.title}."
        raise Refused(cause, _ITS_BASE)
    for model in (first, second):
        only_denoiser(model)
        if model.has_random_weights:
            raise Refused(f"{model.path} has no weights.", "Name a trained model.")
    return with_weights(first, tuned, reporter), with_weights(second, base, reporter)


def _pairs(tuned: ModelFolder, base: ModelFolder) -> Iterator[_Pair]:
    """Pair the denoisers' tensors, and those of the trainable text encoders that both have."""
    components = base.spec.components
    prefixes = {components.denoiser: ""} | {
        component: f"{name}."
        for name, component in components.trainable_text.items()
        if _has_its_own(tuned, component) and _has_its_own(base, component)
    }
    for component, prefix in prefixes.items():
        theirs = base.tensors(component)
        for name, tensor in tuned.tensors(component).items():
            if name not in theirs:
                continue
            if tensor.shape != theirs[name].shape:
                raise Refused(f"The two models differ in the size of {name}.", _ITS_BASE)
            yield _Pair(plain_name(prefix + name) if prefix else name, tensor, theirs[name])


def _has_its_own(model: ModelFolder, component: str) -> bool:
    """Tell a model's own encoder from one that the library found for it."""
    part = model.parts.get(component)
    return part.place == model.checkpoint if part else model.has_tensors(component)


def _with_progress(pairs: Sequence[_Pair], reporter: Reporter) -> Iterator[_Pair]:
    done, total = 0, sum(pair.base.nbytes for pair in pairs)
    for pair in pairs:
        reporter.progress("Extracting", 100 * done // total, 100)
        yield pair
        done += pair.base.nbytes


def _energy(difference: Array, name: str) -> float:
    flat = difference.ravel()
    # In float64 without a copy of the whole: a sum of millions drifts in float32.
    energy = float(np.einsum("i,i", flat, flat, dtype=np.float64))
    if not np.isfinite(energy):
        raise Refused(f"A model has values in {name} that are not finite.", "Use another save.")
    return energy


def _can_adapt(pair: _Pair, spec: FamilySpec) -> bool:
    """Tell whether it is the weight of a linear layer or of a 2D convolution that loaders know."""
    names, (layer, _, kind) = layer_names(spec.name), pair.name.rpartition(".")
    is_known = names.has(layer) or names.has_text(layer)
    return kind == "weight" and len(pair.base.shape) in (2, 4) and is_known
