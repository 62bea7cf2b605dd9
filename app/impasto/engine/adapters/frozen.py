"""Puts on a denoiser the LoRAs that are applied but not trained, each in steps or in samples."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from impasto.adapters.shapes import Shape
from impasto.adapters.targets import examples_of
from impasto.engine.adapters.applied import factors_of_file, fitting_layers, layer_shapes
from impasto.engine.adapters.layers import FrozenLoraLayer
from impasto.engine.families.base import Family
from impasto.models.tensors import Arrays
from impasto.planning.frozen_loras import FrozenLora, check_files
from impasto_system.progress import Reporter

# A LoRA's factors by layer, for each expert.
_ByExpert = list[dict[str, Arrays]]


class FrozenLoras:
    """The LoRAs of `frozen_loras`, in that order, around the layers as they now are.

    Those of steps are on, except within `drawing`. A graph keeps the state that it was captured
    in, so no function may be captured in both.
    """

    def __init__(
        self,
        loras: Sequence[FrozenLora],
        family: Family,
        module: nn.Module,
        dtype: torch.dtype,
        device: torch.device,
        reporter: Reporter,
    ) -> None:
        self._layers: dict[str, FrozenLoraLayer] = {}
        read = [read_frozen(lora, family, reporter) for lora in loras]
        shapes = layer_shapes(family.meta_denoiser)
        # For each expert and layer, `down` and `up` in RAM.
        self._experts: list[dict[str, tuple[torch.Tensor, torch.Tensor]]] = [{} for _ in read[0]]
        for path in sorted({path for lora in read for layers in lora for path in layers}):
            # Experts share the buffers, whose addresses graphs hold, so ranks are padded to match.
            ranks = [max(_rank(layers.get(path)) for layers in lora) for lora in read]
            for expert, factors in enumerate(self._experts):
                parts = [
                    _padded(own[expert].get(path), rank, shapes[path], lora.strength)
                    for lora, own, rank in zip(loras, read, ranks, strict=True)
                ]
                down, up = (torch.cat(each).to(dtype) for each in zip(*parts, strict=True))
                factors[path] = down, up
            in_steps = sum(rank for lora, rank in zip(loras, ranks, strict=True) if lora.in_steps)
            drawn = sum(rank for lora, rank in zip(loras, ranks, strict=True) if lora.in_samples)
            down, up = (each.to(device, copy=True) for each in self._experts[0][path])
            base = module.get_submodule(path)
            rows = slice(in_steps), slice(len(down) - drawn, None)
            layer = FrozenLoraLayer(base, family.meta_denoiser.get_submodule(path), down, up, *rows)
            self._layers[path] = layer
            module.set_submodule(path, layer)
        if len(self._experts) == 1:
            self._experts.clear()

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        """Apply the LoRAs of samples, in place of those of steps."""
        for layer in self._layers.values():
            layer.is_drawing = True
        try:
            yield
        finally:
            for layer in self._layers.values():
                layer.is_drawing = False

    def use_expert(self, expert: int) -> None:
        for path, (down, up) in self._experts[expert].items():
            self._layers[path].down.copy_(down)
            self._layers[path].up.copy_(up)


def read_frozen(lora: FrozenLora, family: Family, reporter: Reporter) -> _ByExpert:
    """Download a LoRA if need be, and read it. Refuse one that does not fit the denoiser."""
    spec, shapes, found = family.model.spec, layer_shapes(family.meta_denoiser), []
    check_files(lora, spec, reporter)
    for file in lora.files(spec):
        layers, left_out = fitting_layers(factors_of_file(file, family), shapes)
        found.append(layers)
        if left_out:
            reporter.notice(
                f"{file.name} is applied to the denoiser alone, without {len(left_out)} of its "
                f"layers: {examples_of(left_out)}."
            )
    return found


def _rank(factors: Arrays | None) -> int:
    return len(factors["down"]) if factors else 0


def _padded(
    factors: Arrays | None, rank: int, weight: Shape, strength: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `down` and the transpose of `up`, with rows of zeros up to `rank`."""
    down, up = torch.zeros(rank, *weight[1:]), torch.zeros(rank, weight[0])
    if factors:
        down[: _rank(factors)] = torch.tensor(factors["down"]).reshape(-1, *weight[1:])
        up[: _rank(factors)] = strength * torch.tensor(factors["up"]).flatten(1).T
    return down, up
