"""Initialises an adapter from an adapter file (`adapter.start`)."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from impasto.adapters.layer_names import is_text_layer, plain_name
from impasto.adapters.matching import diffusers_layers, require_fit
from impasto.adapters.reading import read_adapter
from impasto.adapters.shapes import Shape, by_layer
from impasto.adapters.targets import examples_of, is_wanted, matches_any
from impasto.engine.adapters.adapter import Adapter, adapter_shapes
from impasto.engine.families.base import Family
from impasto.models.tensors import Arrays
from impasto.planning.adapter_start import start_file
from impasto.settings.adapter import AdapterSettings
from impasto.settings.overrides import BadSetting

_MOST_PATTERNS = 6


def start_from(adapter: Adapter, family: Family, path: Path, expert: str) -> None:
    """Copy a file's factors in. Other layers, and any extra rank, keep their initial values."""
    views = adapter.split(adapter.master)
    for name, value in _values(by_layer(adapter.shapes), family, path, expert).items():
        view, (layer, _, kind) = views[name], name.rpartition(".")
        given = torch.from_numpy(value) / (adapter.scales[layer] if kind in ("up", "whole") else 1)
        if kind.endswith("up"):
            view.zero_()
        view.flatten(1)[: len(value), : value.shape[1]].copy_(given)
    adapter.sync_working_copy()


def check_start(meta_denoiser: nn.Module, family: Family, path: Path) -> None:
    """Refuse a file that does not fit the denoiser, before any weights load."""
    shapes = adapter_shapes(meta_denoiser, family.adapter_targets(meta_denoiser), family.settings)
    has_text = family.settings.train.text_learning_rate > 0
    for expert in family.components.experts or [""]:
        _values(shapes, family, path, expert, skips_text=has_text)


def _values(
    shapes: Mapping[str, Mapping[str, Shape]],
    family: Family,
    path: Path,
    expert: str,
    skips_text: bool = False,
) -> Arrays:
    """Return the file's factors as matrices, by the names of the adapter's weights."""
    spec, settings = family.model.spec, family.settings.adapter
    file = read_adapter(start_file(path, spec, expert))
    require_fit(file, spec)
    # A family's module may export under names that its key map does not know.
    own = {_spelling(family.export_name(layer)): plain_name(layer) for layer in shapes}
    renamed = {own.get(_spelling(name), name): factors for name, factors in file.layers.items()}
    trained = {_spelling(layer): layer for layer in shapes}
    values: Arrays = {}
    untrained = []
    for name, factors in diffusers_layers(replace(file, layers=renamed), spec).items():
        if layer := trained.get(_spelling(name)):
            fitted = _fitted(factors, shapes[layer], layer, file.path)
            values |= {f"{layer}.{kind}": value for kind, value in fitted.items()}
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
        cause = f"{path} does not fit this model: its {layer} has another size."
        raise BadSetting("adapter.start", cause, f"Use the model that it was made for{also}.")
    return matrices


def _fits(kind: str, given: Shape, shape: Shape) -> bool:
    rows, columns = shape[0], math.prod(shape[1:])
    if kind.endswith("up"):
        return given[0] == rows and given[1] <= columns
    if kind.endswith("down"):
        return given[0] <= rows and given[1] == columns
    return given == (rows, columns)


def _is_left_out(name: str, settings: AdapterSettings) -> bool:
    """Tell whether the user left a layer out, and so knows that its part of the file is lost."""
    if is_text_layer(name):
        return matches_any(name, settings.exclude)
    return not is_wanted(name, settings)


def _untrained(layers: list[str], path: Path) -> BadSetting:
    patterns = sorted(set(map(_pattern_for, layers)))
    value = f" = '{'|'.join(patterns)}'" if len(patterns) <= _MOST_PATTERNS else ""
    advice = f"To go on without them, set adapter.exclude{value}."
    if "^te" in patterns:
        advice += " For SD1.5 and SDXL, train.text_learning_rate keeps the text encoders' layers."
    cause = f"{path} also adapts layers that this run does not train: {examples_of(layers)}."
    return BadSetting("adapter.start", cause, advice)


def _pattern_for(layer: str) -> str:
    """Return a pattern that matches that layer in any block."""
    return "^te" if is_text_layer(layer) else "^" + re.sub(r"\.\d+\.", r".\\d+.", layer)


def _spelling(name: str) -> str:
    """Normalise a layer's name to underscores, since kohya's names do not show where dots were."""
    return plain_name(name).replace(".", "_")
