"""What is known of any file that a run can write: an adapter, an embedding or a model."""

import contextlib
import math
from collections import Counter
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from impasto.adapters.convert import inspect_adapter
from impasto.adapters.metadata import disclosed_by, settings_in, triggers_in
from impasto.adapters.reading import NotAnAdapter
from impasto.models.single_file.reading import recognise
from impasto.models.single_file.recognition import contents_of
from impasto.models.specs import all_specs
from impasto.models.tensors import Header, read_header
from impasto.runs.checkpoints import CheckpointMetadata
from impasto_system.errors import Refused

Facts = dict[str, Any]
_VECTOR_NAMES = {"clip_l", "clip_g", "emb_params"}


def inspect_file(path: Path) -> Facts:
    """`kind` says which it is, and so which other facts there are."""
    try:
        return {"kind": "adapter"} | inspect_adapter(path)
    except NotAnAdapter:
        header = read_header(path)
        if "impasto_format" not in header.metadata:
            facts = _embedding(header) or _model(header)
        elif not (facts := _bare_fine_tune(header)):
            raise
    if not facts:
        raise Refused(
            f"{path} is not an adapter, an embedding or a model that Impasto knows.",
            "Check that it is the file you meant.",
        )
    return {
        "discloses": disclosed_by(header.metadata),
        "triggers": triggers_in(header.metadata),
        "settings": settings_in(header.metadata),
        "obstacle": None,
    } | facts


def _embedding(header: Header) -> Facts | None:
    architecture, _, kind = header.metadata.get("modelspec.architecture", "").partition("/")
    shapes = [entry.get("shape", []) for entry in header.tensors.values()]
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
            recognise(header.path)
        except Refused as error:
            note = error.cause
    return {
        "kind": "model" if denoiser else "part of a model",
        "families": [denoiser.layout.name] if denoiser else [],
        "parts": [each.layout.title or "denoiser" for each in contents.networks],
        **_size(header),
        "note": note,
    }


def _bare_fine_tune(header: Header) -> Facts | None:
    """A family with no one-file layout exports its checkpoint's weights as they are."""
    with contextlib.suppress(KeyError, ValidationError):
        about = CheckpointMetadata.model_validate_json(header.metadata["impasto"])
        if about.method == "full":
            return {
                "kind": "model",
                "families": [about.family.partition("/")[0]],
                **_size(header),
                "triggers": list(about.triggers),
                "settings": {"steps": str(about.step), "pictures": str(about.pictures)},
            }
    return None


def _size(header: Header) -> Facts:
    by_type: Counter[str] = Counter()
    for entry in header.tensors.values():
        by_type[entry.get("dtype", "")] += math.prod(entry.get("shape", ()))
    return {"parameters": by_type.total(), "stored_as": max(by_type, key=by_type.__getitem__)}
