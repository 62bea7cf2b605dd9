"""Wraps the loaded denoiser, to predict and to compute the loss."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from impasto.engine.adapters.adapter import Adapter
from impasto.engine.adapters.flat import FlatWeights
from impasto.engine.adapters.frozen import FrozenLoras
from impasto.engine.device.block_swap import one_pass
from impasto.engine.device.graphs import GraphRunner
from impasto.engine.families.base import Family
from impasto.engine.tensors import Tensors
from impasto.engine.training.loss import Batch, Losses, weighted_loss


@dataclass(eq=False)
class Predictor:
    """A model with no adapter. `evaluate` and `predict` take tensors from any device."""

    family: Family
    module: nn.Module
    runner: GraphRunner
    frozen: FrozenLoras | None = field(default=None, kw_only=True)
    # Set when training text encoders or an embedding. The input `text` then holds token ids.
    text_encoders: Mapping[str, nn.Module] = field(default_factory=dict, kw_only=True)

    def loss(self, batch: Batch) -> torch.Tensor:
        return self.losses(batch).total

    def losses(self, batch: Batch) -> Losses:
        return weighted_loss(self._forward(batch.inputs), batch)

    def evaluate(self, *batches: Batch) -> torch.Tensor:
        """Return each batch's loss, from one pass with no gradient. They have one layout."""
        # Copy first: a copy from the CPU waits for all that the device has been given.
        there = [batch.to(self.runner.device) for batch in batches]
        inputs = {name: torch.cat([b.inputs[name] for b in there]) for name in there[0].inputs}
        predicted = self.runner(self._predict, inputs) if self.frozen else self.predict(inputs)
        predictions = predicted.split([len(batch.weight) for batch in there])
        return torch.stack([each.total for each in map(weighted_loss, predictions, there)])

    def predict(self, inputs: Tensors) -> torch.Tensor:
        """Predict for a sample. `evaluate` differs from it in the frozen LoRAs that apply."""
        return self.runner(self._draw if self.frozen else self._predict, inputs)

    def _draw(self, inputs: Tensors) -> torch.Tensor:
        # A function of its own has graphs of its own, even for the shapes of validation.
        assert self.frozen
        with self.frozen.drawing():
            return self._predict(inputs)

    def _predict(self, inputs: Tensors) -> torch.Tensor:
        with torch.no_grad(), one_pass(self.module):
            return self._forward(inputs)

    def _forward(self, inputs: Tensors) -> torch.Tensor:
        if self.text_encoders:
            inputs = inputs | self.family.read_tokens(self.text_encoders, inputs["text"])
        return self.family.predict(self.module, inputs).float()


@dataclass(eq=False)
class Denoiser(Predictor):
    """A frozen model with an adapter or an embedding."""

    adapter: FlatWeights

    def losses(self, batch: Batch) -> Losses:
        if batch.target is None:
            assert isinstance(self.adapter, Adapter)
            with torch.no_grad(), self.adapter.switched_off():
                batch = replace(batch, target=self._forward(batch.inputs))
        return super().losses(batch)

    @contextlib.contextmanager
    def as_base_model(self) -> Iterator[None]:
        """Switch the adapter off for a while, and the graphs, which were captured with it on."""
        assert isinstance(self.adapter, Adapter)
        use_graphs, self.runner.use_graphs = self.runner.use_graphs, False
        try:
            with self.adapter.switched_off():
                yield
        finally:
            self.runner.use_graphs = use_graphs
