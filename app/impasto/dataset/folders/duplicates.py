"""Finds duplicate pictures, even resized, recompressed or mirrored ones, in n log n time.

Random projection trees split the thumbnail signatures into small leaves, and pictures are compared
only within a leaf. Duplicates are so close that a tree seldom separates them, and they are found
if any one of several trees keeps them together.
"""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.dataset.media.appearance import COLOUR_SIDE, GREY_SIDE

Array = NDArray[Any]

_LEAF_SIZE = 48
_TREES = 8
_GREYS = GREY_SIDE**2

# Tolerances in 8-bit levels. Each pair is (constant, fraction of the picture's contrast to add).
_OVERALL = (1.3, 0.06)
_AT_ANY_SPOT = (8, 0.12)
_BRIGHTNESS = 6
_COLOUR = 6


def find_duplicates(signatures: Sequence[bytes]) -> list[list[int]]:
    """Return groups of two or more indices of duplicates. Input order does not affect grouping."""
    distinct = sorted(set(signatures))
    if not distinct:
        return []
    rows = np.frombuffer(b"".join(distinct), np.uint8).reshape(len(distinct), -1)
    groups = _Groups(len(rows))
    outlines = _outlines(rows)
    for tree in range(_TREES if len(rows) > _LEAF_SIZE else 1):
        for leaf in _leaves(outlines, np.arange(len(rows)), random.Random(tree)):
            for one, other in _copies(rows[leaf], groups.leaders(leaf)):
                groups.join(leaf[one], leaf[other])

    leader = dict(zip(distinct, groups.leaders(np.arange(len(rows))).tolist(), strict=True))
    members = defaultdict(list)
    for position, signature in enumerate(signatures):
        members[leader[signature]].append(position)
    return [group for group in members.values() if len(group) > 1]


class _Groups:
    """Union-find over range(count). Each set's leader is its lowest member."""

    def __init__(self, count: int) -> None:
        self._above = np.arange(count)

    def leaders(self, members: Array) -> Array:
        leaders: Array = self._above[members]
        while not np.array_equal(above := self._above[leaders], leaders):
            leaders = above
        self._above[members] = leaders
        return leaders

    def join(self, one: int, other: int) -> None:
        leaders = self.leaders(np.array([one, other]))
        self._above[leaders] = leaders.min()


def _outlines(rows: Array) -> Array:
    """Make coarser signatures that are the same for a picture and its mirror image."""
    half = GREY_SIDE // 2
    coarse = rows[:, :_GREYS].reshape(-1, half, 2, half, 2).sum(axis=(2, 4), dtype=np.int16)
    left, right = coarse[..., : half // 2], coarse[..., : half // 2 - 1 : -1]
    return np.concatenate([left + right, abs(left - right)], axis=1).reshape(len(rows), -1)


def _leaves(outlines: Array, members: Array, rng: random.Random) -> Iterator[Array]:
    """Split `members` down a random projection tree."""
    if len(members) <= _LEAF_SIZE:
        yield members
        return
    # Use only integers and `random()`, so that every machine builds the same tree.
    one, other = (outlines[members[int(rng.random() * len(members))]] for _ in range(2))
    along = np.einsum("ij,j->i", outlines[members], one - other, dtype=np.int32)
    ordered = members[np.argsort(along, kind="stable")]
    # A cut at the very middle would part the same pair in tree after tree.
    cut = int(len(ordered) * (0.35 + 0.3 * rng.random()))
    yield from _leaves(outlines, ordered[:cut], rng)
    yield from _leaves(outlines, ordered[cut:], rng)


def _copies(rows: Array, leaders: Array) -> Iterator[tuple[int, int]]:
    """Yield index pairs of duplicate rows, skipping pairs that already share a leader."""
    plain = rows.astype(np.float64)
    grey = plain[:, :_GREYS]
    brightness, contrast = grey.mean(axis=1), grey.std(axis=1)
    ones, others = np.nonzero(np.triu(abs(brightness[:, None] - brightness) <= _BRIGHTNESS, 1))
    unknown = leaders[ones] != leaders[others]
    ones, others = ones[unknown], others[unknown]
    lower = np.minimum(contrast[ones], contrast[others])
    for view in (plain, _mirrored(plain)):
        # einsum, not `@`: at this size, BLAS threading costs more than it saves.
        products = np.einsum("ik,jk->ij", grey, view[:, :_GREYS])[ones, others] / _GREYS
        covariance = products - brightness[ones] * brightness[others]
        variance = contrast[ones] ** 2 + contrast[others] ** 2 - 2 * covariance
        near = variance <= (_OVERALL[0] + _OVERALL[1] * lower) ** 2
        difference = abs(plain[ones[near]] - view[others[near]])
        same = (difference[:, _GREYS:].max(axis=1) <= _COLOUR) & (
            difference[:, :_GREYS].max(axis=1) <= _AT_ANY_SPOT[0] + _AT_ANY_SPOT[1] * lower[near]
        )
        yield from zip(ones[near][same].tolist(), others[near][same].tolist(), strict=True)


def _mirrored(rows: Array) -> Array:
    grey = rows[:, :_GREYS].reshape(len(rows), -1, GREY_SIDE)
    colour = rows[:, _GREYS:].reshape(len(rows), -1, COLOUR_SIDE)
    return np.hstack([part[..., ::-1].reshape(len(rows), -1) for part in (grey, colour)])
