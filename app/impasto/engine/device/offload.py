"""Keeps a checkpointed block's inputs in RAM from the forward pass until the backward pass."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from impasto.engine.device.host_memory import host_memory

# Inputs that are this many times smaller than the largest are not worth a copy.
_NEGLIGIBLE = 16


class Offloader:
    """Offloads one block's inputs. Its buffers outlive a step, so a graph can capture copies."""

    def __init__(self, pinned: bool) -> None:
        self._pinned = pinned
        # Each input's buffers, in growing sizes. Old ones are kept, since a graph may use them.
        self._buffers: dict[int, list[torch.Tensor]] = {}

    def hooks(self, inputs: Sequence[Any]) -> saved_tensors_hooks:
        largest = max(value.nbytes for value in inputs if isinstance(value, torch.Tensor))
        numbers = itertools.count()

        def pack(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.device]:
            if tensor.nbytes * _NEGLIGIBLE < largest:
                return tensor.detach(), tensor.device
            buffer = self._buffer(next(numbers), tensor.nbytes)
            copy = buffer.view(tensor.dtype).view(tensor.shape)
            return copy.copy_(tensor.detach(), self._pinned), tensor.device

        def unpack(packed: tuple[torch.Tensor, torch.device]) -> torch.Tensor:
            return packed[0].to(packed[1], non_blocking=self._pinned)

        return saved_tensors_hooks(pack, unpack)

    def _buffer(self, number: int, size: int) -> torch.Tensor:
        buffers = self._buffers.setdefault(number, [])
        if not buffers or len(buffers[-1]) < size:
            buffers.append(host_memory(size, self._pinned))
        # Use `data`, so that autograd does not see the copies as in-place changes.
        return buffers[-1][:size].data
