"""Puts finished adapters on a loaded model, and takes them off again, to draw with them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from impasto.adapters.layer_names import plain_name
from impasto.adapters.matching import ITS_OWN_MODEL, diffusers_layers
from impasto.adapters.reading import read_adapter
from impasto.adapters.shapes import Shape, by_layer, change_shape, method_of, scaled_by
from impasto.adapters.targets import scale_of
from impasto.engine.adapters.adapter import LAYER_CLASSES
from impasto.engine.adapters.layers import AdaptedLayer, DoraLayer, FrozenLoraLayer, column_lengths
from impasto.engine.families import clip
from impasto.engine.families.base import Family
from impasto.engine.loading.loader import meta_model
from impasto.models.tensors import Arrays
from impasto.runs.checkpoints import Checkpoint
from impasto_system.errors import Refused


class Factors(NamedTuple):
    """An adapter's factors by layer, and the scale that is still to be applied to them."""

    path: Path
    layers: Mapping[str, Arrays]
    scale: float


def factors_of_checkpoint(checkpoint: Checkpoint, expert: str) -> Factors:
    prefix, metadata = f"{expert}/" if expert else "", checkpoint.metadata
    layers = by_layer(checkpoint.weights())
    own = {name.removeprefix(prefix): layers[name] for name in layers if name.startswith(prefix)}
    scale = metadata.alpha / metadata.rank
    # Convolutions may have a scale of their own.
    own = {name: scaled_by(each, scale_of(name, metadata) / scale) for name, each in own.items()}
    return Factors(checkpoint.path, own, scale)


def factors_of_file(path: Path, family: Family) -> Factors:
    file = read_adapter(path)
    file.require_usable()
    # A family's module may export under names that its key map does not know.
    targets = family.adapter_targets(family.meta_denoiser)
    own = {_spelling(family.export_name(layer)): plain_name(layer) for layer in targets}
    renamed = {own.get(_spelling(name), name): factors for name, factors in file.layers.items()}
    return Factors(path, diffusers_layers(replace(file, layers=renamed), family.model.spec), 1)


def layer_shapes(empty: nn.Module) -> dict[str, Shape]:
    """Return the weight's shape of each linear and convolution layer of a model with no weights."""
    return {
        path: tuple(layer.weight.shape)
        for path, layer in empty.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
    }


def fitting_layers(
    adapter: Factors, shapes: Mapping[str, Shape]
) -> tuple[dict[str, Arrays], list[str]]:
    """Return an adapter's factors by the names in `shapes`, and its layers that are not there."""
    paths = {_spelling(path): path for path in shapes}
    found, left_out = {}, []
    for name, factors in adapter.layers.items():
        if (path := paths.get(_spelling(name))) is None:
            left_out.append(name)
            continue
        outputs, *inputs = shapes[path]
        if change_shape(factors) != (outputs, math.prod(inputs)):
            raise Refused(f"{name} in {adapter.path} does not fit this model.", ITS_OWN_MODEL)
        found[path] = factors
    if not found:
        raise Refused(f"{adapter.path} adapts no layer of this model.", ITS_OWN_MODEL)
    return found, left_out


class _Socket(NamedTuple):
    root: nn.Module
    path: str
    layer: nn.Module
    shape: Shape


class Sockets:
    """Every linear and convolution layer of a denoiser and its text encoders."""

    def __init__(self, family: Family, module: nn.Module, encoders: Mapping[str, Any]) -> None:
        self._sockets: dict[str, _Socket] = {}
        self._used: list[_Socket] = []
        self._add("", module, family.meta_denoiser)
        for key, name in family.components.trainable_text.items() if encoders else ():
            empty = meta_model(family.model, name)
            self._add(f"{key}.", clip.tower(encoders[name]), clip.tower(empty))

    def apply(self, adapter: Factors, strength_of: Callable[[str], float]) -> list[str]:
        """Put an adapter on in place of any other. Return its layers that the model lacks."""
        self.clear()
        shapes = {name: socket.shape for name, socket in self._sockets.items()}
        found, left_out = fitting_layers(adapter, shapes)
        for name, factors in found.items():
            socket = self._sockets[name]
            applied = _Applied(socket, factors, adapter.scale, strength_of(name))
            socket.root.set_submodule(socket.path, applied)
            self._used.append(socket)
        return left_out

    def clear(self) -> None:
        for socket in self._used:
            socket.root.set_submodule(socket.path, socket.layer)
        self._used = []

    def _add(self, prefix: str, root: nn.Module, empty: nn.Module) -> None:
        # The shapes come from an empty copy, since a loaded weight may be quantized or in RAM.
        loaded = dict(root.named_modules())
        for path, shape in layer_shapes(empty).items():
            if path in loaded:
                # An adapter goes inside the frozen LoRAs, as it does in training.
                inner = f"{path}.base" if isinstance(loaded[path], FrozenLoraLayer) else path
                self._sockets[prefix + path] = _Socket(root, inner, loaded[inner], shape)


class _Applied(nn.Module):
    """A layer with an adapter at some strength, as ComfyUI applies one."""

    def __init__(self, socket: _Socket, factors: Arrays, scale: float, strength: float) -> None:
        super().__init__()
        self.base, self._kernel = socket.layer, socket.shape[2:]
        self._factors, self._scale, self._strength = factors, scale, strength
        self.layer: AdaptedLayer | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.layer is None:
            # Only now is the dtype certain, and a swapped block's weight in its slot.
            self.layer = self._build(x)
        output: Tensor = self.layer(x)
        if isinstance(self.layer, DoraLayer) and self._strength != 1:
            # A DoRA's change is not in proportion to its scale.
            return torch.lerp(self.base(x), output, self._strength)
        return output

    def __getattr__(self, name: str) -> Any:
        """Fall back on the frozen layer: diffusers reads the sizes of some layers."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("base"), name)

    def _build(self, x: Tensor) -> AdaptedLayer:
        method, factors = method_of(self._factors), {}
        for kind, array in self._factors.items():
            kernel = self._kernel if kind.endswith(("down", "whole")) else (1,) * len(self._kernel)
            value = torch.tensor(array).reshape(len(array), -1, *(() if kind == "mix" else kernel))
            dtype = torch.float32 if kind == "magnitude" else x.dtype
            factors[kind] = nn.Parameter(value.to(x.device, dtype), requires_grad=False)
        scale = self._scale if method == "dora" else self._scale * self._strength
        layer = LAYER_CLASSES[method](self.base, scale, factors)
        if isinstance(layer, DoraLayer):
            layer.frozen_lengths.copy_(column_lengths(self.base))
        return layer


def _spelling(name: str) -> str:
    """Normalise a layer's name to underscores, since kohya's names do not show where dots were."""
    return plain_name(name).replace(".", "_")
