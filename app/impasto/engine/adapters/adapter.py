"""Puts an adapter on a model's layers, with all its weights in one flat buffer."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from impasto.adapters.shapes import Shape, shapes_for
from impasto.adapters.targets import block_rate, chosen_layers, rank_and_alpha, scale_of
from impasto.engine.adapters.dropout import Draws, LayerDropout
from impasto.engine.adapters.flat import FlatWeights
from impasto.engine.adapters.layers import (
    AdaptedLayer,
    DoraLayer,
    LohaLayer,
    LokrLayer,
    LoraLayer,
    column_lengths,
)
from impasto.engine.device.blocks import BlockRunner
from impasto.engine.loading.quantized import QuantizedLinear
from impasto.engine.loading.stored_layers import StoredLayer
from impasto.settings.resolved import ResolvedAdapter, ResolvedSettings

LAYER_CLASSES: dict[str, type[AdaptedLayer]] = {
    "lora": LoraLayer,
    "dora": DoraLayer,
    "loha": LohaLayer,
    "lokr": LokrLayer,
}


@dataclass(frozen=True)
class Part:
    """A model whose layers are adapted beside the denoiser's, such as a text encoder."""

    module: nn.Module
    layers: Sequence[str]
    rate_factor: float = 1


class Adapter(FlatWeights):
    """An adapter on a model. Its weights are `LAYER.FACTOR`, or `KEY.LAYER.FACTOR` in `others`."""

    def __init__(
        self,
        denoiser: nn.Module,
        layers: Sequence[str],
        settings: ResolvedAdapter,
        method: str,
        seed: int,
        others: Mapping[str, Part],
    ) -> None:
        self.method, self._settings = method, settings
        parts = {"": Part(denoiser, layers)} | {f"{k}.": v for k, v in others.items()}
        places = {
            prefix + path: (part, path) for prefix, part in parts.items() for path in part.layers
        }
        self.layers = tuple(places)
        self.scales = {layer: scale_of(layer, settings) for layer in places}
        generator = torch.Generator().manual_seed(seed)
        start, dtypes, rates, factors_of, order = {}, {}, {}, {}, {}
        for layer, (part, path) in places.items():
            base, dtype = part.module.get_submodule(path), _working_dtype(part.module, path)
            (rank, _), prefix = rank_and_alpha(layer, settings), layer.removesuffix(path)
            factors_of[layer] = shapes_for(method, _weight_shape(base), rank, settings.factor)
            for kind, shape in factors_of[layer].items():
                name, own_rate = f"{layer}.{kind}", _rate(layer, kind, bool(prefix), settings)
                rates[name] = part.rate_factor * own_rate
                # Optimizers take a kernel for each run of one rate, and gradients for each dtype.
                order[name] = kind == "magnitude", [*parts].index(prefix), own_rate
                if kind == "magnitude":
                    _fetch_block(part.module, path)
                    start[name], dtypes[name] = column_lengths(base), torch.float32
                else:
                    start[name], dtypes[name] = _initial_value(kind, shape, rank, generator), dtype
        in_runs = {name: start[name] for name in sorted(start, key=order.__getitem__)}
        super().__init__(in_runs, next(denoiser.parameters()).device, dtypes, rates)

        self._adapted: list[AdaptedLayer] = []
        for layer, (part, path) in places.items():
            factors = {kind: self.parameters[f"{layer}.{kind}"] for kind in factors_of[layer]}
            base = part.module.get_submodule(path)
            self._adapted.append(LAYER_CLASSES[method](base, self.scales[layer], factors))
            part.module.set_submodule(path, self._adapted[-1])

    @contextlib.contextmanager
    def dropping(self, seed: torch.Tensor) -> Iterator[None]:
        """Apply the dropout of that seed for a while. The backward pass has to be within it too."""
        width = max(self._settings.rank, self._settings.conv_rank or 0)
        draws = Draws(seed, self._settings, len(self._adapted), width)
        for index, layer in enumerate(self._adapted):
            layer.dropout = LayerDropout(draws, index)
        try:
            yield
        finally:
            for layer in self._adapted:
                layer.dropout = None

    @contextlib.contextmanager
    def switched_off(self) -> Iterator[None]:
        """Disable the adapter for a while. Captured graphs keep the state they were captured in."""
        before = [layer.is_on for layer in self._adapted]
        for layer in self._adapted:
            layer.is_on = False
        try:
            yield
        finally:
            for layer, was_on in zip(self._adapted, before, strict=True):
                layer.is_on = was_on


def build_adapter(
    module: nn.Module,
    targets: Sequence[str],
    settings: ResolvedSettings,
    others: Mapping[str, Part],
) -> Adapter:
    """Adapt the `targets` that the settings choose, and all the layers of `others`."""
    adapter, train = settings.adapter, settings.train
    layers = chosen_layers(targets, adapter)
    return Adapter(module, layers, adapter, train.kind, train.seed, others)


def adapter_shapes(
    module: nn.Module, targets: Sequence[str], settings: ResolvedSettings
) -> dict[str, dict[str, Shape]]:
    """Return the factors' shapes by layer, from a model that need have no weights."""
    method, adapter = settings.train.kind, settings.adapter
    layers = chosen_layers(targets, adapter)
    weights = {layer: _weight_shape(module.get_submodule(layer)) for layer in layers}
    return {
        layer: shapes_for(method, weight, rank_and_alpha(layer, adapter)[0], adapter.factor)
        for layer, weight in weights.items()
    }


def adapter_weight_count(
    module: nn.Module, targets: Sequence[str], settings: ResolvedSettings
) -> int:
    layers = adapter_shapes(module, targets, settings).values()
    return sum(math.prod(shape) for shapes in layers for shape in shapes.values())


def _rate(layer: str, kind: str, is_text: bool, settings: ResolvedAdapter) -> float:
    """Return what LoRA+ and the rates by block multiply a factor's learning rate by."""
    ratio = (is_text and settings.text_loraplus_ratio) or settings.loraplus_ratio
    return (ratio if kind == "up" else 1) * (1 if is_text else block_rate(layer, settings))


def _weight_shape(layer: nn.Module) -> Shape:
    assert isinstance(layer, nn.Linear | nn.Conv2d | QuantizedLinear)
    if isinstance(layer, StoredLayer):
        return tuple(layer.weight_shape)
    return tuple((layer if isinstance(layer, QuantizedLinear) else layer.weight).shape)


def _initial_value(kind: str, shape: Shape, rank: int, generator: torch.Generator) -> torch.Tensor:
    """Initialise a factor. One in each layer is zero, so that at first the model is unchanged."""
    value = torch.zeros(shape)
    if kind in ("down", "mix"):
        # The same initialisation as nn.Linear's.
        bound = 1 / value[0].numel() ** 0.5
        value.uniform_(-bound, bound, generator=generator)
    elif kind in ("mask_down", "mask_up"):
        # The mask's entries are then about 1 in size, so an update is as large as a LoRA's.
        value.normal_(std=rank**-0.25, generator=generator)
    return value


def _working_dtype(module: nn.Module, path: str) -> torch.dtype:
    layer = module.get_submodule(path)
    if isinstance(layer, QuantizedLinear):
        # The layer computes in the model's dtype. A model may keep a few parameters in fp32.
        dtypes = (parameter.dtype for parameter in module.parameters())
        return next((dtype for dtype in dtypes if dtype.itemsize == 2), torch.float32)
    return layer.compute_dtype if isinstance(layer, StoredLayer) else next(layer.parameters()).dtype


def _fetch_block(module: nn.Module, path: str) -> None:
    """Swap a layer's block in, if need be: until then, its slot holds another block's weights."""
    for name in path.split("."):
        module = module.get_submodule(name)
        if isinstance(module.forward, BlockRunner) and module.forward.fetch:
            module.forward.fetch(False)
