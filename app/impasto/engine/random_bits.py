"""Random bits as a function of a counter: a run resumes exactly, and a graph needs no generator."""

import torch

WORD = 2**32 - 1


def random_words(key: torch.Tensor, count: int) -> torch.Tensor:
    """Return `count` draws of 32 bits, in int64. `key` is a whole number on their device."""
    return _scrambled(_scrambled(key) + torch.arange(count, device=key.device))


def _scrambled(numbers: torch.Tensor) -> torch.Tensor:
    for _ in range(2):
        numbers = (numbers ^ numbers >> 16) * 0x45D9F3B & WORD
    return numbers ^ numbers >> 16
