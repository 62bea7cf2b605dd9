"""Gradient checkpointing: a block keeps only its input, and runs again in the backward pass."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def recompute(blocks: Sequence[nn.Module], share: float) -> None:
    """The first blocks are chosen, since the backward pass frees the last ones soonest."""
    for block in blocks[: math.ceil(share * len(blocks))]:
        block.forward = functools.partial(_checkpointed, block.forward)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Nothing in a step draws random numbers, and reading their state cannot be captured.
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
