"""The two optimizer interfaces: `Rule` for one tensor, and `Stepper` for a flat buffer."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from impasto.engine.adapters.flat import FlatWeights
from impasto.engine.tensors import Tensors
from impasto.settings.schema import TrainSettings

EPSILON = 1e-8


class Rule(ABC):
    """Updates one tensor in place. A full fine-tune needs one."""

    def __init__(self, settings: TrainSettings, weight_decay: float) -> None:
        self.beta1, self.beta2, self.weight_decay = settings.beta1, settings.beta2, weight_decay

    @abstractmethod
    def new_state(self, shape: Sequence[int], device: torch.device) -> Tensors: ...

    @abstractmethod
    def step(
        self, weight: torch.Tensor, gradient: torch.Tensor, state: Tensors, rate: torch.Tensor
    ) -> None:
        """Update `weight` in place. Both tensors are fp32, and `gradient` may be overwritten."""


class Span(NamedTuple):
    """A slice of the flat buffer whose weights share a learning rate and a weight decay."""

    place: slice
    rate_factor: float
    weight_decay: float


class Stepper(ABC):
    """Updates an adapter's whole `master` from its `gradient`, which it may overwrite.

    Weights may be loaded after it is built, so it must read their start values in its first step.
    """

    def __init__(self, weights: FlatWeights, settings: TrainSettings) -> None:
        self._weights, self._settings = weights, settings
        self._master, self._gradient = weights.master, weights.gradient
        self._spans = list(_spans(weights, settings))
        self.state = self._new_state()

    def step(self, rate: torch.Tensor, skipped: torch.Tensor) -> None:
        # A graph cannot branch, so a step that is to be skipped is taken and undone.
        tensors = [self._master, *self.state.values()]
        before = [tensor.clone() for tensor in tensors]
        self._move(rate)
        for old, new in zip(before, tensors, strict=True):
            torch.where(skipped, old, new, out=new)

    def result(self) -> torch.Tensor:
        """Return the weights to evaluate and export."""
        return self._master

    @abstractmethod
    def _new_state(self) -> Tensors: ...

    @abstractmethod
    def _move(self, rate: torch.Tensor) -> None: ...


class BySpan(Stepper):
    """Applies a rule that does not care where one weight ends and the next begins."""

    def __init__(self, rule: type[Rule], weights: FlatWeights, settings: TrainSettings) -> None:
        self._rule = rule
        super().__init__(weights, settings)

    def _new_state(self) -> Tensors:
        rule, device = self._rule(self._settings, 0), self._master.device
        self._states = [rule.new_state(self._master[s.place].shape, device) for s in self._spans]
        return numbered(self._states)

    def _move(self, rate: torch.Tensor) -> None:
        for (place, factor, decay), state in zip(self._spans, self._states, strict=True):
            rule = self._rule(self._settings, decay)
            rule.step(self._master[place], self._gradient[place], state, rate * factor)


def descend(
    weight: torch.Tensor, update: torch.Tensor, rate: torch.Tensor, weight_decay: float
) -> None:
    """Apply decoupled weight decay, and then the update."""
    if weight_decay:
        weight.mul_(1 - rate * weight_decay)
    weight.addcmul_(update, -rate)


def is_decayed(name: str, settings: TrainSettings) -> bool:
    # DoRA's magnitudes are the model's own column lengths, which weight decay would shrink.
    return not name.endswith(".magnitude") or settings.revision == 1


def numbered(states: Sequence[Tensors]) -> Tensors:
    """Join several states under the names that a checkpoint stores."""
    return {f"{n}.{name}": value for n, state in enumerate(states) for name, value in state.items()}


def _spans(weights: FlatWeights, settings: TrainSettings) -> Iterator[Span]:
    start, views = 0, weights.split(weights.master)
    for (factor, decays), names in itertools.groupby(
        views, lambda name: (weights.rate_factors[name], is_decayed(name, settings))
    ):
        end = start + sum(views[name].numel() for name in names)
        yield Span(slice(start, end), factor, settings.weight_decay if decays else 0.0)
        start = end
