"""Gives a new adapter the weight change of an adapter file."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import nn

from impasto.adapters.matching import by_diffusers_name
from impasto.adapters.shapes import Shape
from impasto.adapters.targets import examples_of, is_wanted
from impasto.engine.adapters.adapter import Adapter
from impasto.engine.adapters.build import adapter_shapes
from impasto.engine.families.base import Family
from impasto.models.layer_names import is_text_layer, plain_name
from impasto.models.tensors import Arrays
from impasto.planning.adapter_start import read_start, start_file
from impasto.settings.overrides import BadSetting
from impasto.settings.schema import AdapterSettings

_MOST_PATTERNS = 6


def start_from(adapter: Adapter, family: Family, path: Path, expert: str = "") -> None:
    """Layers that the file lacks, and ranks beyond a layer's own, begin as in a new adapter."""
    views = adapter.split(adapter.master)
    for name, value in _values(adapter.shapes, family, path, expert).items():
        view, kind = views[name], name.rpartition(".")[2]
        given = torch.from_numpy(value) / (adapter.scale if kind in ("up", "whole") else 1)
        if kind.endswith("up"):
            view.zero_()
        view.flatten(1)[: len(value), : value.shape[1]].copy_(given)
    adapter.publish()


def check_start(skeleton: nn.Module, family: Family, path: Path) -> None:
    """Refuses a file that does not fit the denoiser, before any weights load."""
    shapes = adapter_shapes(skeleton, family.adapter_targets(skeleton), family.settings)
    has_text = family.settings.train.text_learning_rate > 0
    for expert in family.components.experts or [""]:
        _values(shapes, family, path, expert, skips_text=has_text)


def _values(
    shapes: Mapping[str, Shape], family: Family, path: Path, expert: str, skips_text: bool = False
) -> Arrays:
    """The file's factors as matrices, by the names of the adapter's weights."""
    spec, settings = family.model.spec, family.settings.adapter
    file = read_start(start_file(path, spec, expert), spec)
    wanted: dict[str, dict[str, Shape]] = defaultdict(dict)
    for name, shape in shapes.items():
        layer, _, kind = name.rpartition(".")
        wanted[layer][kind] = shape
    by_name = {_spelling(plain_name(layer)): layer for layer in wanted}
    by_export = {_spelling(plain_name(family.export_name(layer))): layer for layer in wanted}
    values: Arrays = {}
    untrained = []
    for stored, whole_layer in file.layers.items():
        if own := by_export.get(_spelling(stored)):
            parts = {plain_name(own): whole_layer}
        else:
            parts = by_diffusers_name(file, stored, spec.name)
        for name, factors in parts.items():
            if found := by_name.get(_spelling(name)):
                fitted = _fitted(factors, wanted[found], found, file.path)
                values |= {f"{found}.{kind}": value for kind, value in fitted.items()}
            elif not _is_left_out(name, settings) and not (skips_text and is_text_layer(name)):
                untrained.append(name)
    if not values and not (skips_text and any(map(is_text_layer, file.layers))):
        cause = f"{file.path} adapts none of the layers that this run trains."
        raise BadSetting("adapter.start", cause, f"Its own are like {examples_of([*file.layers])}.")
    if untrained:
        raise _untrained(untrained, file.path)
    return values


def _fitted(factors: Arrays, shapes: Mapping[str, Shape], layer: str, path: Path) -> Arrays:
    matrices = {kind: value.reshape(len(value), -1) for kind, value in factors.items()}
    if "whole" in shapes and "up" in matrices:
        matrices["whole"] = np.matmul(matrices.pop("up"), matrices.pop("down"))
    if matrices.keys() != shapes.keys() or not all(
        _fits(kind, matrices[kind].shape, shape) for kind, shape in shapes.items()
    ):
        also = ", and leave adapter.factor unset" if "mix" in shapes else ""
        raise BadSetting(
            "adapter.start",
            f"{path} does not fit this model: its {layer} has another size.",
            f"Use the model that it was made for{also}.",
        )
    return matrices


def _fits(kind: str, given: Shape, shape: Shape) -> bool:
    rows, columns = shape[0], math.prod(shape[1:])
    if kind.endswith("up"):
        return given[0] == rows and given[1] <= columns
    if kind.endswith("down"):
        return given[0] <= rows and given[1] == columns
    return given == (rows, columns)


def _is_left_out(name: str, settings: AdapterSettings) -> bool:
    """By the user, who then knows that this part of the file is lost."""
    if is_text_layer(name):
        return any(re.search(pattern, name) for pattern in settings.exclude)
    return not is_wanted(name, settings)


def _untrained(layers: list[str], path: Path) -> BadSetting:
    patterns = sorted(set(map(_pattern_for, layers)))
    value = f" = '{'|'.join(patterns)}'" if len(patterns) <= _MOST_PATTERNS else ""
    remedy = f"To go on without them, set adapter.exclude{value}."
    if "^te" in patterns:
        remedy += " For SD1.5 and SDXL, train.text_learning_rate keeps the text encoders' layers."
    cause = f"{path} also adapts layers that this run does not train: {examples_of(layers)}."
    return BadSetting("adapter.start", cause, remedy)


def _pattern_for(layer: str) -> str:
    """Matches it in any block."""
    return "^te" if is_text_layer(layer) else "^" + re.sub(r"\.\d+\.", r".\\d+.", layer)


def _spelling(name: str) -> str:
    """The same however a name's dots were restored."""
    return name.replace(".", "_")
