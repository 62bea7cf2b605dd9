"""Hash-based shuffles, so that no update of Python or numpy changes a resumed run's order."""

import hashlib
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")
_ROUNDS = 8


def shuffled(things: Sequence[T], key: str) -> list[T]:
    salt = _salt(key)
    return [things[n] for n in sorted(range(len(things)), key=lambda n: _hash(salt, 0, n))]


def uniform(key: str) -> float:
    """Return a number from 0 up to 1."""
    return (_hash(_salt(key), 0, 0) >> 11) / 2**53


def permuted(position: int, count: int, key: str) -> int:
    """Return the element at `position` of a shuffle of range(count), without building it.

    A Feistel network permutes the next even power of two, and is applied again until
    it lands inside the range (cycle walking).
    """
    salt = _salt(key)
    half_bits = max(2, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    while True:
        left, right = position >> half_bits, position & mask
        for round_number in range(_ROUNDS):
            left, right = right, left ^ (_hash(salt, round_number, right) & mask)
        position = left << half_bits | right
        if position < count:
            return position


def _salt(key: str) -> bytes:
    return hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=16).digest()


def _hash(salt: bytes, round_number: int, number: int) -> int:
    message = b"%d %d" % (round_number, number)
    return int.from_bytes(hashlib.blake2b(message, digest_size=8, salt=salt).digest())
