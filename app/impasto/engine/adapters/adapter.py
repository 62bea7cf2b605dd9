"""All of a model's adapter weights in one flat buffer, so that one kernel serves them all."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from impasto.engine.adapters.lora import LoraLayer, factor_shapes
from impasto.runs.checkpoints import Arrays
from impasto_common.errors import Refused


def weight_shapes(
    denoiser: nn.Module, layers: Sequence[str], rank: int
) -> dict[str, tuple[int, ...]]:
    return {
        f"{layer}.{factor}": shape
        for layer in layers
        for factor, shape in zip(
            ("down", "up"), factor_shapes(denoiser.get_submodule(layer), rank), strict=True
        )
    }


class Adapter:
    """The optimizer moves `master`, in fp32. The layers read a copy in the model's type."""

    def __init__(
        self, denoiser: nn.Module, layers: Sequence[str], rank: int, alpha: float, seed: int
    ) -> None:
        self.layers = tuple(layers)
        self._shapes = weight_shapes(denoiser, layers, rank)
        like = next(denoiser.parameters())
        self.master = self._starting_weights(seed).to(like.device)
        self.gradient = torch.zeros_like(self.master)
        self._working = self.master.to(like.dtype)
        self._factors = {
            name: nn.Parameter(view) for name, view in self.split(self._working).items()
        }
        for layer in layers:
            down, up = self._factors[f"{layer}.down"], self._factors[f"{layer}.up"]
            adapted = LoraLayer(denoiser.get_submodule(layer), down, up, alpha / rank)
            denoiser.set_submodule(layer, adapted)

    def split(self, flat: torch.Tensor) -> dict[str, torch.Tensor]:
        """Named views of a buffer that is laid out as `master`."""
        parts = flat.split([math.prod(shape) for shape in self._shapes.values()])
        named = zip(self._shapes.items(), parts, strict=True)
        return {name: part.view(shape) for (name, shape), part in named}

    def add_gradient_of(self, loss: torch.Tensor) -> None:
        gradients = torch.autograd.grad(loss, list(self._factors.values()))
        self.gradient.add_(torch.cat([gradient.flatten() for gradient in gradients]))

    def publish(self) -> None:
        """Show the layers what `master` now holds."""
        if self._working is not self.master:
            self._working.copy_(self.master)

    def weights(self) -> Arrays:
        copy = self.master.to("cpu", copy=True)
        return {name: view.numpy() for name, view in self.split(copy).items()}

    def load(self, weights: Arrays) -> None:
        if {name: array.shape for name, array in weights.items()} != self._shapes:
            raise Refused(
                "The checkpoint does not fit this model's layers.",
                "Use the model that the run began with.",
            )
        self.master.copy_(
            torch.cat([torch.tensor(weights[name]).flatten() for name in self._shapes])
        )
        self.publish()

    def _starting_weights(self, seed: int) -> torch.Tensor:
        """`down` as a linear layer starts, and `up` zero: at first the model is unchanged."""
        generator = torch.Generator().manual_seed(seed)
        flat = torch.zeros(sum(math.prod(shape) for shape in self._shapes.values()))
        for name, view in self.split(flat).items():
            if name.endswith(".down"):
                bound = 1 / math.sqrt(view[0].numel())
                view.uniform_(-bound, bound, generator=generator)
        return flat
