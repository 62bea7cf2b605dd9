"""What the optimizers of a flat buffer have in common."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from impasto.engine.adapters.flat import FlatWeights
from impasto.engine.tensors import Tensors
from impasto.settings.schema import TrainSettings


class Span(NamedTuple):
    """A stretch of the buffer whose weights are optimized alike."""

    place: slice
    rate_factor: float
    weight_decay: float


class Stepper(ABC):
    """Moves `master` by `gradient`, which it may use up.

    Weights may be loaded after it is made, so it notes where they start in its first step.
    """

    state: Tensors

    def __init__(self, weights: FlatWeights, settings: TrainSettings) -> None:
        self._master, self._gradient = weights.master, weights.gradient
        self._spans = list(_spans(weights, settings))

    def step(self, rate: torch.Tensor, skipped: torch.Tensor) -> None:
        with _undone_if(skipped, [self._master, *self.state.values()]):
            self._move(rate)

    @property
    def averages(self) -> bool:
        """Whether `result` is anything but the weights being trained."""
        return False

    def result(self) -> torch.Tensor:
        return self._master

    @abstractmethod
    def _move(self, rate: torch.Tensor) -> None: ...


def decays(name: str, settings: TrainSettings) -> bool:
    """DoRA's magnitudes are the model's own column lengths, which weight decay would shrink."""
    return not name.endswith(".magnitude") or settings.revision == 1


def _spans(weights: FlatWeights, settings: TrainSettings) -> Iterator[Span]:
    start, views = 0, weights.split(weights.master)
    for (factor, is_decayed), names in itertools.groupby(
        views, lambda name: (weights.rate_factors[name], decays(name, settings))
    ):
        end = start + sum(views[name].numel() for name in names)
        yield Span(slice(start, end), factor, settings.weight_decay * is_decayed)
        start = end


@contextmanager
def _undone_if(condition: torch.Tensor, tensors: list[torch.Tensor]) -> Iterator[None]:
    """A graph cannot branch, so the work is done in any case."""
    before = [tensor.clone() for tensor in tensors]
    yield
    for old, new in zip(before, tensors, strict=True):
        torch.where(condition, old, new, out=new)
