"""Puts an adapter on a model's layers, with all its weights in one flat buffer."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from impasto.adapters.shapes import Shape, shapes_for
from impasto.engine.adapters.dora import DoraLayer, column_lengths
from impasto.engine.adapters.flat import FlatWeights
from impasto.engine.adapters.layer import AdaptedLayer, weight_shape
from impasto.engine.adapters.loha import LohaLayer
from impasto.engine.adapters.lokr import LokrLayer
from impasto.engine.adapters.lora import LoraLayer
from impasto.engine.device.blocks import BlockRunner
from impasto.engine.loading.quantised import QuantisedLinear
from impasto.engine.loading.stored_layers import StoredLayer

_LAYER_CLASSES: dict[str, Callable[..., AdaptedLayer]] = {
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


def weight_shapes(
    denoiser: nn.Module,
    layers: Sequence[str],
    rank: int,
    method: str = "lora",
    factor: int | None = None,
) -> dict[str, Shape]:
    return {
        f"{layer}.{name}": shape
        for layer in layers
        for name, shape in shapes_for(
            method, weight_shape(denoiser.get_submodule(layer)), rank, factor
        ).items()
    }


class Adapter(FlatWeights):
    """Weights are named `LAYER.FACTOR`. The layers of `others` are named `KEY.LAYER`."""

    def __init__(
        self,
        denoiser: nn.Module,
        layers: Sequence[str],
        rank: int,
        alpha: float,
        seed: int,
        method: str = "lora",
        factor: int | None = None,
        others: Mapping[str, Part] | None = None,
    ) -> None:
        self.method, self.scale = method, alpha / rank
        parts = {"": Part(denoiser, layers)} | {f"{k}.": v for k, v in (others or {}).items()}
        places = {
            prefix + path: (part, path) for prefix, part in parts.items() for path in part.layers
        }
        self.layers = tuple(places)
        generator = torch.Generator().manual_seed(seed)
        start, dtypes, rates, factors_of = {}, {}, {}, {}
        for layer, (part, path) in places.items():
            base, dtype = part.module.get_submodule(path), _working_type(part.module, path)
            factors_of[layer] = shapes_for(method, weight_shape(base), rank, factor)
            for kind, shape in factors_of[layer].items():
                name = f"{layer}.{kind}"
                rates[name] = part.rate_factor
                if kind == "magnitude":
                    _bring_to_card(part.module, path)
                    start[name], dtypes[name] = column_lengths(base), torch.float32
                else:
                    start[name], dtypes[name] = _drawn(kind, shape, rank, generator), dtype
        by_type = sorted(start, key=lambda name: name.endswith(".magnitude"))
        device = next(denoiser.parameters()).device
        super().__init__({name: start[name] for name in by_type}, device, dtypes, rates)

        self._adapted: list[AdaptedLayer] = []
        for layer, (part, path) in places.items():
            factors = {kind: self.parameters[f"{layer}.{kind}"] for kind in factors_of[layer]}
            base = part.module.get_submodule(path)
            self._adapted.append(_LAYER_CLASSES[method](base, scale=self.scale, **factors))
            part.module.set_submodule(path, self._adapted[-1])

    @contextlib.contextmanager
    def switched_off(self) -> Iterator[None]:
        """The layers give the frozen model's output. A graph keeps what held at its capture."""
        before = [layer.is_on for layer in self._adapted]
        for layer in self._adapted:
            layer.is_on = False
        try:
            yield
        finally:
            for layer, was_on in zip(self._adapted, before, strict=True):
                layer.is_on = was_on


def _drawn(kind: str, shape: Shape, rank: int, generator: torch.Generator) -> torch.Tensor:
    """One factor is zero, so that at first the model is unchanged."""
    value = torch.zeros(shape)
    if kind in ("down", "mix"):
        # As a linear layer starts.
        bound = 1 / value[0].numel() ** 0.5
        value.uniform_(-bound, bound, generator=generator)
    elif kind in ("mask_down", "mask_up"):
        # The mask's entries are then about 1 in size, and a step is as long as LoRA's.
        value.normal_(std=rank**-0.25, generator=generator)
    return value


def _working_type(module: nn.Module, path: str) -> torch.dtype:
    layer = module.get_submodule(path)
    if isinstance(layer, QuantisedLinear):
        # It computes in the model's type. A model may keep a few parameters in a wider one.
        dtypes = (parameter.dtype for parameter in module.parameters())
        return next((dtype for dtype in dtypes if dtype.itemsize == 2), torch.float32)
    return layer.wide_type if isinstance(layer, StoredLayer) else next(layer.parameters()).dtype


def _bring_to_card(module: nn.Module, path: str) -> None:
    """Until its block is fetched, a streamed layer's weight is another block's."""
    for name in path.split("."):
        module = module.get_submodule(name)
        if isinstance(module.forward, BlockRunner) and module.forward.fetch:
            module.forward.fetch(False)
