"""Describes any file that a run can write: an adapter, an embedding or a model."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from impasto.adapters.layer_names import is_text_layer
from impasto.adapters.matching import families_of
from impasto.adapters.metadata import commonest_tags, disclosed_by, settings_in, triggers_in
from impasto.adapters.reading import AdapterFile, NotAnAdapter, read_adapter
from impasto.models.layouts import Network
from impasto.models.quantized.files import locate_network, read_model_header
from impasto.models.quantized.gguf_file import is_gguf
from impasto.models.single_file.reading import recognise
from impasto.models.single_file.recognition import contents_of
from impasto.models.specs import all_specs
from impasto.models.tensors import Header, read_header
from impasto.runs.checkpoints import CheckpointMetadata
from impasto.settings.schema import ModelSettings
from impasto_system.errors import Refused

Facts = dict[str, Any]
_VECTOR_NAMES = {"clip_l", "clip_g", "emb_params"}


def inspect_file(path: Path) -> Facts:
    """Describe a file. `kind` says what it is, and so which other facts there are."""
    facts: Facts | None
    try:
        is_model = path.is_file() and is_gguf(path)
        facts = _model(read_model_header(path)) if is_model else _adapter(read_adapter(path))
    except NotAnAdapter:
        header = read_header(path)
        if "impasto_format" not in header.metadata:
            facts = _embedding(header) or _model(header)
        elif not (facts := _bare_fine_tune(header)):
            raise
    if not facts:
        cause = f"{path} is not an adapter, an embedding or a model that Impasto knows."
        raise Refused(cause, "Check that it is the file you meant.")
    metadata = read_model_header(path).metadata
    return {
        "discloses": disclosed_by(metadata),
        "triggers": triggers_in(metadata),
        "settings": settings_in(metadata),
        "obstacle": None,
    } | facts


def _adapter(file: AdapterFile) -> Facts:
    return {
        "kind": "adapter",
        "families": [spec.name for spec in families_of(file)],
        "method": file.method or None,
        "rank": file.rank,
        "alpha": file.alpha,
        "alpha_from": file.config and file.config.origin,
        "factor": file.factor,
        "layers": len(file.layers),
        "text_layers": sum(map(is_text_layer, file.layers)),
        "diffs": len(file.diffs),
        "tags": commonest_tags(file.metadata),
        "obstacle": file.obstacle,
    }


def _embedding(header: Header) -> Facts | None:
    architecture, _, kind = header.metadata.get("modelspec.architecture", "").partition("/")
    shapes = [entry["shape"] for entry in header.tensors.values()]
    is_named = kind == "textual-inversion" or header.tensors.keys() <= _VECTOR_NAMES
    if not (is_named and shapes and all(shapes)):
        return None
    specs = all_specs().values()
    families = {spec.name for spec in specs if spec.export.architecture == architecture}
    return {"kind": "embedding", "families": sorted(families), "tokens": math.prod(shapes[0][:-1])}


def _model(header: Header) -> Facts | None:
    contents = contents_of(header.path)
    if not contents.networks:
        return None
    denoiser, note = contents.denoiser, None
    if denoiser:
        try:
            recognise(header.path, ModelSettings())
        except Refused as error:
            note = error.cause
    return {
        "kind": "model" if denoiser else "part of a model",
        "families": [denoiser.layout.name] if denoiser else [],
        "parts": [each.layout.title or "denoiser" for each in contents.networks],
        **(_quantized_size(contents.networks) or _size(header)),
        "note": note,
    }


def _quantized_size(networks: Sequence[Network]) -> Facts | None:
    if not (quantization := next(filter(None, (each.quantization for each in networks)), None)):
        return None
    readable = (each for each in networks if not each.obstacle)
    weights = (t for each in readable for t in locate_network(each.files, each.prefix).values())
    return {"parameters": sum(math.prod(t.shape) for t in weights), "stored_as": quantization}


def _bare_fine_tune(header: Header) -> Facts | None:
    """Describe a fine-tune exported as a raw checkpoint, as when its family has no layout."""
    try:
        metadata = CheckpointMetadata.model_validate_json(header.metadata["impasto"])
    except (KeyError, ValueError):
        return None
    if metadata.method != "full":
        return None
    return {
        "kind": "model",
        "families": [metadata.family.partition("/")[0]],
        **_size(header),
        "triggers": list(metadata.triggers),
        "settings": {"steps": str(metadata.step), "pictures": str(metadata.pictures)},
    }


def _size(header: Header) -> Facts:
    by_type: Counter[str] = Counter()
    for entry in header.tensors.values():
        by_type[entry["dtype"]] += math.prod(entry["shape"])
    return {"parameters": by_type.total(), "stored_as": max(by_type, key=by_type.__getitem__)}
