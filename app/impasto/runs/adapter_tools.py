"""Tells what an adapter file is, and writes another trainer's in our form."""

import contextlib
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from impasto.catalog.adapter_names import Naming, is_text_layer, namings
from impasto.catalog.families import FamilySpec, family_spec
from impasto.runs.adapter_family import (
    by_diffusers_name,
    families_of,
    require_family,
    require_usable,
)
from impasto.runs.adapter_file import AdapterFile, read_adapter
from impasto.runs.adapter_forms import (
    describe_adapter,
    layer_tensors,
    write_adapter,
)
from impasto.runs.checkpoints import Arrays
from impasto_common.documents import load_json
from impasto_common.errors import Refused
from impasto_common.files import refuse_to_replace

_TAGS = 10
SETTING_KEYS = {
    "model": "ss_sd_model_name",
    "resolution": "ss_resolution",
    "prediction": "modelspec.prediction_type",
    "learning_rate": "ss_learning_rate",
    "optimizer": "ss_optimizer",
    "steps": "ss_steps",
    "epochs": "ss_epoch",
    "pictures": "ss_num_train_images",
    "clip_skip": "ss_clip_skip",
}


@dataclass(frozen=True)
class Converted:
    family: str
    method: str
    layers: int
    # Those for which ComfyUI and diffusers share no name.
    left_out: list[str]


def inspect_adapter(path: Path) -> dict[str, Any]:
    file = read_adapter(path)
    return {
        "families": families_of(file),
        "method": file.method or None,
        "rank": file.rank,
        "alpha": file.alpha,
        "factor": file.factor,
        "layers": len(file.layers),
        "text_layers": sum(map(is_text_layer, file.layers)),
        "triggers": triggers_in(file.metadata),
        "tags": _commonest_tags(file.metadata),
        "settings": settings_in(file.metadata),
        "obstacle": file.obstacle,
    }


def triggers_in(metadata: Mapping[str, str]) -> list[str]:
    """ai-toolkit notes its trigger only as the one tag of a folder that is named after it."""
    words = metadata.get("modelspec.trigger_phrase", "").split(",")
    for folder, tags in _tags_by_folder(metadata).items():
        if tags == {(word := folder.removeprefix("1_")): 1} and word != folder:
            words += word.split(",")
    return list(dict.fromkeys(filter(None, map(str.strip, words))))


def settings_in(metadata: Mapping[str, str]) -> dict[str, str]:
    """sd-scripts writes None for one that was not set."""
    found = {name: metadata.get(key, "None") for name, key in SETTING_KEYS.items()}
    return {name: value for name, value in found.items() if value != "None"}


def convert_adapter(path: Path, to: Path, family: str | None, overwrite: bool) -> Converted:
    refuse_to_replace(to, overwrite, inputs=[path], verb="convert")
    file = read_adapter(path)
    require_usable(file)
    spec = family_spec(family or _only_family(file))
    require_family(file, spec)
    if spec.name not in namings():
        raise Refused(f"Impasto cannot convert adapters for {spec.title}.", "Use it as it is.")
    tensors: Arrays = {}
    left_out, count = [], 0
    for stored in file.layers:
        for layer, factors in by_diffusers_name(file, stored, spec.name).items():
            if name := _export_name(layer, spec, namings()[spec.name]):
                tensors |= _with_one_alpha(name, factors, file.alpha, spec)
                count += 1
            else:
                left_out.append(layer)
    if not tensors:
        raise Refused(f"{path} adapts no layer that {spec.title} has.", "Name another --family.")
    ours = describe_adapter(spec.full_name, file.method, file.rank, file.alpha)
    metadata = {key: value for key, value in file.metadata.items() if "_hash" not in key}
    metadata |= {key: str(value) for key, value in ours.items() if value is not None}
    # fp16 would flush the small values of a bf16 file to zero.
    write_adapter(to, tensors, metadata, "fp16" if _suits_fp16(tensors) else "fp32")
    return Converted(spec.full_name, file.method, count, left_out)


def _only_family(file: AdapterFile) -> str:
    found = families_of(file)
    if len(found) != 1:
        cause = f"could be for {' or '.join(found)}" if found else "is for no family that we know"
        raise Refused(f"{file.path} {cause}.", "Name its family with --family.")
    return found[0]


def _export_name(layer: str, spec: FamilySpec, naming: Naming) -> str | None:
    if not is_text_layer(layer):
        return naming.in_export(layer) if naming.knows(layer) else None
    clip = re.fullmatch(r"te([12])\.(encoder\.layers\..*)", layer)
    if not clip:
        return None
    if spec.export.form == "kohya":
        encoder = f"te{clip[1]}" if "text_encoder_2" in spec.components.text else "te"
    else:
        encoder = "text_encoder" if clip[1] == "1" else "text_encoder_2"
    return f"{encoder}.text_model.{clip[2]}"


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


def _commonest_tags(metadata: Mapping[str, str]) -> list[str]:
    counts = sum(map(Counter, _tags_by_folder(metadata).values()), Counter[str]())
    return [tag for tag, _ in counts.most_common(_TAGS)]


def _tags_by_folder(metadata: Mapping[str, str]) -> dict[str, dict[str, int]]:
    with contextlib.suppress(KeyError, ValueError, TypeError, AttributeError, OverflowError):
        return {
            folder: {tag.strip(): int(count) for tag, count in tags.items()}
            for folder, tags in load_json(metadata["ss_tag_frequency"]).items()
        }
    return {}
