"""Runs many inputs through a model that stays on disk, reading each block once for all of them.

Each input is a coroutine that stops in front of every block. So a family's code goes on
encoding one caption at a time, and gets the numbers that it would get from a resident model.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from greenlet import getcurrent, greenlet
from torch import nn

from impasto.engine.loading.placement import parameter_count
from impasto.engine.loading.weights import WeightSource, dtype_of

Output = TypeVar("Output")


class _DiskBlock:
    def __init__(self, source: WeightSource) -> None:
        self._source = source
        self.weights: list[tuple[nn.Parameter, str, torch.Size]] = []

    def wait_for_weights(self, *_: object) -> None:
        getcurrent().parent.switch(self)

    @contextlib.contextmanager
    def loaded(self) -> Iterator[None]:
        try:
            for weight, name, shape in self.weights:
                weight.data = self._source(name, shape)
            yield
        finally:
            for weight, _, _ in self.weights:
                weight.data = weight.new_empty(0)


def leave_blocks_on_disk(
    module: nn.Module, source: WeightSource, device: torch.device, dtype: torch.dtype
) -> None:
    """Give an empty model's blocks placeholder weights. Only `run_layerwise` can then run it."""
    paths = {layer: path for path, layer in module.named_modules()}
    stacks = (stack for stack in module.modules() if isinstance(stack, nn.ModuleList))
    for block in max(stacks, key=parameter_count):
        on_disk = _DiskBlock(source)
        for layer in block.modules():
            for own_name, empty in list(layer.named_parameters(recurse=False)):
                name = f"{paths[layer]}.{own_name}"
                nothing = torch.empty(0, device=device, dtype=dtype_of(module, name, dtype))
                setattr(layer, own_name, weight := nn.Parameter(nothing, requires_grad=False))
                on_disk.weights.append((weight, name, empty.shape))
        block.register_forward_pre_hook(on_disk.wait_for_weights)


def run_layerwise(
    calls: Sequence[Callable[[], Output]], between_blocks: Callable[[], None]
) -> list[Output]:
    """Run the calls side by side, a block at a time, and return what each returns."""
    tasks = [greenlet(call) for call in calls]
    try:
        # What each has last handed back: the block that it waits for, or its result.
        states = {task: task.switch() for task in tasks}
        while waiting := [task for task in tasks if not task.dead]:
            between_blocks()
            # A call that skips a model, as an empty caption may, waits for the others to catch up.
            ((block, _),) = Counter(states[task] for task in waiting).most_common(1)
            with block.loaded():
                states |= {task: task.switch() for task in waiting if states[task] is block}
        return list(states.values())
    finally:
        # The collector cannot free the tensors of a coroutine that is still waiting.
        for task in tasks:
            task.throw()
