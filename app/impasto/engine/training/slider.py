"""Trains a slider: one LoRA that learns "more" at strength 1 and "less" at strength -1.

The objectives are those of Concept Sliders (Gandikota et al., 2023). From prompts, the target at
strength s is the frozen model's prediction, moved along the difference that the prompts make:

    target = frozen(caption) + s * guidance * (frozen(more) - frozen(less))

From pairs, each side has the usual target of its own picture, and both have the same noise.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from impasto.engine.adapters.adapter import Adapter
from impasto.engine.adapters.layers import LoraLayer
from impasto.engine.device.block_swap import one_pass
from impasto.engine.tensors import Tensors
from impasto.engine.training.denoiser import Denoiser
from impasto.engine.training.loss import Batch, Losses, weighted_loss
from impasto.engine.training.trainer import AdapterTrainer

# Inputs with these prefixes stand in for a row's own at that end of the slider.
LESS, MORE = "less.", "more."


@dataclass(eq=False)
class SliderDenoiser(Denoiser):
    """Applies its LoRA at the input `strength`, which all the rows of a pass share."""

    adapter: Adapter

    def __post_init__(self) -> None:
        # The layers read it from this one place, so one graph serves every strength.
        self._strength = torch.ones((), device=self.runner.device)
        for layer in self.module.modules():
            if isinstance(layer, LoraLayer):
                layer.strength = self._strength

    def sides(self, batch: Batch) -> Iterator[Batch]:
        """Yield a batch's two sides, each with its strength, its target and half the weight."""
        own = {name: t for name, t in batch.inputs.items() if not name.startswith((LESS, MORE))}
        less, more = (_named(batch.inputs, prefix) for prefix in (LESS, MORE))
        negative, half = own | {"strength": -own["strength"]}, batch.scaled(0.5)
        if not more:
            yield replace(half, inputs=own)
            yield replace(half, inputs=negative | {"noisy": less["noisy"]}, target=less["target"])
            return
        # The two prompts are not padded, as the row's own caption may be.
        unmasked = {name: tensor for name, tensor in own.items() if name != "text_mask"}
        with torch.no_grad(), self.adapter.switched_off():
            middle = self._forward(own)
            difference = self._forward(unmasked | more) - self._forward(unmasked | less)
        change = self.family.settings.slider.guidance * difference
        yield replace(half, inputs=own, target=middle + change)
        yield replace(half, inputs=negative, target=middle - change)

    def evaluate(self, *batches: Batch) -> torch.Tensor:
        return torch.stack([self.runner(self._evaluate, batch.pack()) for batch in batches])

    def _evaluate(self, batch: Tensors) -> torch.Tensor:
        with torch.no_grad(), one_pass(self.module):
            sides = self.sides(Batch.unpack(batch))
            losses = [weighted_loss(self._forward(side.inputs), side).total for side in sides]
        return torch.stack(losses).sum()

    def _forward(self, inputs: Tensors) -> torch.Tensor:
        if "strength" in inputs:
            self._strength.copy_(inputs["strength"][0])
        return super()._forward(inputs)


class SliderTrainer(AdapterTrainer):
    """Finishes one side's backward pass before the other begins, so it takes a LoRA's VRAM."""

    denoiser: SliderDenoiser

    def _accumulate(self, batch: Tensors) -> torch.Tensor:
        both = []
        with one_pass(self.denoiser.module):
            for side in self.denoiser.sides(Batch.unpack(batch)):
                losses = self.denoiser.losses(side)
                self.denoiser.adapter.add_gradient_of(losses.total * self.optimizer.loss_scale)
                both.append(Losses(losses.total, losses.rows / 2).pack())
        return torch.stack(both).sum(0)


def _named(inputs: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): t for name, t in inputs.items() if name.startswith(prefix)}
