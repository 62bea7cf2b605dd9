"""Stochastic rounding to bf16, without which a step under 0.2 % of its weight would be lost."""

import torch

_LOW_BITS = 2**16 - 1
_WORD = 2**32 - 1


def stochastic_round(exact: torch.Tensor, count: torch.Tensor, salt: int) -> torch.Tensor:
    """Move fp32 values in place to one of the two nearest bf16 values, right on average.

    The random bits are a function of `count` and `salt`, so that a run resumes exactly and a graph
    needs no generator. A draw for each row and column makes any two values' bits independent.
    """
    bits = exact.view(torch.int32).view(len(exact) if exact.ndim else 1, -1)
    places = torch.arange(sum(bits.shape), device=exact.device)
    random_bits = _scrambled(_scrambled(count + salt) + places).bitwise_and_(_LOW_BITS).int()
    rows, columns = random_bits.split(list(bits.shape))
    bits.add_(rows[:, None] ^ columns).bitwise_and_(~_LOW_BITS)
    return exact


def _scrambled(numbers: torch.Tensor) -> torch.Tensor:
    for _ in range(2):
        numbers = (numbers ^ numbers >> 16) * 0x45D9F3B & _WORD
    return numbers ^ numbers >> 16
