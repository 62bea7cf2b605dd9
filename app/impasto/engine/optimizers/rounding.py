"""Stochastic rounding to bf16, without which a step under 0.2 % of its weight would be lost."""

import torch

from impasto.engine.random_bits import random_words

_LOW_BITS = 2**16 - 1


def stochastic_round(exact: torch.Tensor, count: torch.Tensor, salt: int) -> torch.Tensor:
    """Move fp32 values in place to one of the two nearest bf16 values, right on average.

    The random bits are a function of `count` and `salt`. A draw for each row and column makes any
    two values' bits independent.
    """
    bits = exact.view(torch.int32).view(len(exact) if exact.ndim else 1, -1)
    random_bits = random_words(count + salt, sum(bits.shape)).bitwise_and_(_LOW_BITS).int()
    rows, columns = random_bits.split(list(bits.shape))
    bits.add_(rows[:, None] ^ columns).bitwise_and_(~_LOW_BITS)
    return exact
