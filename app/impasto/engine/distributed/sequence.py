"""Splits each sample's tokens across ranks, after DeepSpeed-Ulysses (Jacobs et al., 2023).

Only self-attention mixes tokens. For it, ranks trade a part of the tokens with all the heads for
all the tokens with a part of the heads. Each rank's loss is an equal share of the sample's, so
that every weight's true gradient is the sum over the ranks, as it is without the split.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from impasto.engine.distributed.communication import exchange
from impasto.engine.families.base import Attend


class SequenceSplit:
    """A `TokenSplit` over `size` ranks, for tensors `B, tokens, ...` with any number of tokens."""

    def __init__(self, size: int, backend: str) -> None:
        self._group, _ = dist.new_subgroups(size, backend=backend)
        self._size, self._place = size, dist.get_rank(self._group)
        # Each rank's token count for the current sample.
        self._lengths: list[int] = []
        self._is_on = True

    @contextlib.contextmanager
    def switched_off(self) -> Iterator[None]:
        self._is_on = False
        try:
            yield
        finally:
            self._is_on = True

    def own_tokens(self, whole: torch.Tensor) -> torch.Tensor:
        if not self._is_on:
            return whole
        parts = whole.tensor_split(self._size, dim=1)
        self._lengths = [part.shape[1] for part in parts]
        # Clone, since a view would keep all the tokens in memory.
        return parts[self._place].clone()

    def all_tokens(self, part: torch.Tensor) -> torch.Tensor:
        return self._join_tokens([part] * self._size) if self._is_on else part

    def attend(self, attend: Attend, heads: int, *inputs: torch.Tensor) -> torch.Tensor:
        if not self._is_on:
            return attend(heads, *inputs)
        whole = (self._join_tokens(each.chunk(self._size, dim=-1)) for each in inputs)
        parts = attend(heads // self._size, *whole).split(self._lengths, dim=1)
        shapes = [parts[self._place].shape] * self._size
        return torch.cat(_exchanged(self._group, shapes, *parts), dim=-1)

    def _join_tokens(self, outgoing: Sequence[torch.Tensor]) -> torch.Tensor:
        rows, _, *rest = outgoing[0].shape
        shapes = [(rows, length, *rest) for length in self._lengths]
        return torch.cat(_exchanged(self._group, shapes, *outgoing), dim=1)


class _Exchange(torch.autograd.Function):
    """An all-to-all whose backward pass is the reverse all-to-all."""

    @staticmethod
    def forward(
        context: Any, group: Any, shapes: Sequence[Sequence[int]], *outgoing: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        context.group, context.shapes = group, [tensor.shape for tensor in outgoing]
        return tuple(exchange(outgoing, shapes, group))

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *exchange(gradients, context.shapes, context.group)


_exchanged: Callable[..., tuple[torch.Tensor, ...]] = _Exchange.apply
