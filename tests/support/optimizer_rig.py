"""A few weights, their optimizer and a gradient, with no model around them."""

import torch

from impasto.engine.adapters.flat import FlatWeights
from impasto.engine.optimizers.optimizer import Optimizer
from impasto.settings.schema import TrainSettings

SHAPES = {"a": (4, 40), "b": (24, 4), "c": (4, 40), "kernel": (4, 6, 3, 3), "vector": (10,)}


class Descent:
    """Walks down a noisy bowl."""

    def __init__(self, optimizer, device="cpu", rate_factors=None, **train):
        start = {name: noise(shape, 0) / 10 for name, shape in SHAPES.items()}
        dtypes = dict.fromkeys(start, torch.bfloat16)
        self.weights = FlatWeights(start, torch.device(device), dtypes, rate_factors or {})
        self.master, self.start = self.weights.master, self.weights.master.clone()
        self.rate = 1.0 if optimizer == "prodigy" else 0.003
        self.settings = TrainSettings(optimizer=optimizer, **{"clip_norm": 0} | train)
        self.optimizer = Optimizer(self.weights, self.settings, scales_loss=False)

    def gradient_at(self, flat, step):
        return flat - 0.3 + 0.1 * noise(len(flat), step).to(flat.device)

    def rate_at(self, step):
        return self.rate * min(step / 4, 1, 2 - step / 25)

    def update(self, inputs):
        self.weights.gradient.add_(inputs["gradient"])
        return torch.stack(self.optimizer.update(inputs["rate"], torch.zeros_like(inputs["rate"])))

    def walk(self, steps, run=lambda function, inputs: function(inputs), poison=0.0):
        for step in steps:
            gradient = self.gradient_at(self.master, step)
            gradient[3] += poison
            run(self.update, {"gradient": gradient, "rate": torch.tensor(self.rate_at(step))})
        return self

    def result(self):
        with self.optimizer.eval_weights():
            return self.master.clone()

    def published(self):
        return torch.cat([value.detach().flatten() for value in self.weights.parameters.values()])

    def resume(self, other):
        self.master.copy_(other.result())
        return self.optimizer.load(other.optimizer.state())


def noise(size, seed):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))
