"""Sends each rank of a group its own tensor, of any size, in one collective."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist


def exchange(
    outgoing: Sequence[torch.Tensor], shapes: Sequence[Sequence[int]], group: Any
) -> list[torch.Tensor]:
    """`shapes` are those of the tensors that come back, one from each rank."""
    sent = torch.cat([tensor.flatten() for tensor in outgoing])
    sizes = [math.prod(shape) for shape in shapes]
    received = sent.new_empty(sum(sizes))
    dist.all_to_all_single(received, sent, sizes, [tensor.numel() for tensor in outgoing], group)
    return [
        part.view(tuple(shape)) for part, shape in zip(received.split(sizes), shapes, strict=True)
    ]
