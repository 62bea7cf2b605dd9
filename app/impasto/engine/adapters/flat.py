"""Trained weights in one flat buffer, so that one kernel serves them all."""

import itertools
import math
from collections.abc import Mapping

import torch
from torch import nn

from impasto.models.tensors import Arrays
from impasto_system.errors import Refused


class FlatWeights:
    """Trained weights: `master` in fp32 for the optimizer, and `parameters` for the layers.

    `start` gives the names, shapes and first values, and `dtypes` the dtype of each working copy.
    `rate_factors` multiplies the learning rate of the weights that it names.
    """

    def __init__(
        self,
        start: Mapping[str, torch.Tensor],
        device: torch.device,
        dtypes: Mapping[str, torch.dtype],
        rate_factors: Mapping[str, float],
    ) -> None:
        self.shapes = {name: tuple(value.shape) for name, value in start.items()}
        self.rate_factors = dict.fromkeys(start, 1.0) | dict(rate_factors)
        self.master = torch.cat([v.detach().cpu().float().flatten() for v in start.values()])
        self.master = self.master.to(device)
        self.gradient = torch.zeros_like(self.master)
        self._working = {kind: self.master.to(kind) for kind in set(dtypes.values())}
        views = {kind: self.split(copy) for kind, copy in self._working.items()}
        self.parameters = {name: nn.Parameter(views[dtypes[name]][name]) for name in start}

    def split(self, flat: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return named views of a buffer that is laid out as `master`."""
        parts = flat.split([math.prod(shape) for shape in self.shapes.values()])
        named = zip(self.shapes.items(), parts, strict=True)
        return {name: part.view(shape) for (name, shape), part in named}

    def add_gradient_of(self, loss: torch.Tensor) -> None:
        # Some layers, such as a last block's text half, get no gradient. They are given zeros.
        parameters = list(self.parameters.values())
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        start = 0
        # torch.cat takes one kernel only if all its tensors have one dtype.
        for _, alike in itertools.groupby(gradients, lambda gradient: gradient.dtype):
            joined = torch.cat([gradient.flatten() for gradient in alike])
            self.gradient[start : start + len(joined)].add_(joined)
            start += len(joined)

    def sync_working_copy(self) -> None:
        """Copy `master` into the layers' working copies."""
        for copy in self._working.values():
            if copy is not self.master:
                copy.copy_(self.master)

    def weights(self) -> Arrays:
        copy = self.master.to("cpu", copy=True)
        return {name: view.numpy() for name, view in self.split(copy).items()}

    def load(self, weights: Arrays) -> None:
        if {name: array.shape for name, array in weights.items()} != self.shapes:
            advice = "Use the model and the adapter settings that the run began with."
            raise Refused("The checkpoint does not fit this model's layers.", advice)
        flat = torch.cat([torch.tensor(weights[name]).flatten() for name in self.shapes])
        self.master.copy_(flat)
        self.sync_working_copy()
