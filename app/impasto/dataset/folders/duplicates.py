"""Finds copies of a picture, though resized, recompressed or mirrored, in n log n time.

The pictures are halved again and again along directions in which they differ, and compared only
within the small heaps that remain. Copies lie so close that one such tree seldom parts them,
and it takes only one of several trees to keep them together.
"""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.dataset.media.appearance import COLOUR_SIDE, GREY_SIDE

Array = NDArray[Any]

_HEAP = 48
_TREES = 8
_GREYS = GREY_SIDE**2

# How far a copy may differ, in levels of 255: this much, and this share of its contrast more.
_OVERALL = (1.3, 0.06)
_AT_ANY_SPOT = (8, 0.12)
_BRIGHTNESS = 6
_COLOUR = 6


def find_duplicates(likenesses: Sequence[bytes]) -> list[list[int]]:
    """Groups of two or more positions. Their order in `likenesses` has no say in the groups."""
    distinct = sorted(set(likenesses))
    if not distinct:
        return []
    rows = np.frombuffer(b"".join(distinct), np.uint8).reshape(len(distinct), -1)
    groups = _Groups(len(rows))
    outlines = _outlines(rows)
    for tree in range(_TREES if len(rows) > _HEAP else 1):
        for heap in _heaps(outlines, np.arange(len(rows)), random.Random(tree)):
            for one, other in _copies(rows[heap], groups.leaders(heap)):
                groups.join(heap[one], heap[other])

    leader = dict(zip(distinct, groups.leaders(np.arange(len(rows))).tolist(), strict=True))
    members = defaultdict(list)
    for position, likeness in enumerate(likenesses):
        members[leader[likeness]].append(position)
    return [group for group in members.values() if len(group) > 1]


class _Groups:
    """Disjoint sets of numbers, each led by its lowest."""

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
    """Coarser likenesses that are the same for a picture and its mirror image."""
    half = GREY_SIDE // 2
    coarse = rows[:, :_GREYS].reshape(-1, half, 2, half, 2).sum(axis=(2, 4), dtype=np.int16)
    left, right = coarse[..., : half // 2], coarse[..., : half // 2 - 1 : -1]
    return np.concatenate([left + right, abs(left - right)], axis=1).reshape(len(rows), -1)


def _heaps(outlines: Array, members: Array, dice: random.Random) -> Iterator[Array]:
    if len(members) <= _HEAP:
        yield members
        return
    # Whole numbers and `random()` alone, so that every machine builds the same tree.
    one, other = (outlines[members[int(dice.random() * len(members))]] for _ in range(2))
    along = np.einsum("ij,j->i", outlines[members], one - other, dtype=np.int32)
    ordered = members[np.argsort(along, kind="stable")]
    # A cut at the very middle would part the same pair in tree after tree.
    cut = int(len(ordered) * (0.35 + 0.3 * dice.random()))
    yield from _heaps(outlines, ordered[:cut], dice)
    yield from _heaps(outlines, ordered[cut:], dice)


def _copies(rows: Array, leaders: Array) -> Iterator[tuple[int, int]]:
    """Pairs of rows that show one picture, and are not yet known to."""
    plain = rows.astype(np.float64)
    grey = plain[:, :_GREYS]
    brightness, contrast = grey.mean(axis=1), grey.std(axis=1)
    ones, others = np.nonzero(np.triu(abs(brightness[:, None] - brightness) <= _BRIGHTNESS, 1))
    unknown = leaders[ones] != leaders[others]
    ones, others = ones[unknown], others[unknown]
    lower = np.minimum(contrast[ones], contrast[others])
    for turned in (plain, _mirrored(plain)):
        # Not `@`: at this size BLAS loses more to its threads than it gains.
        products = np.einsum("ik,jk->ij", grey, turned[:, :_GREYS])[ones, others] / _GREYS
        covariance = products - brightness[ones] * brightness[others]
        variance = contrast[ones] ** 2 + contrast[others] ** 2 - 2 * covariance
        near = variance <= (_OVERALL[0] + _OVERALL[1] * lower) ** 2
        difference = abs(plain[ones[near]] - turned[others[near]])
        same = (difference[:, _GREYS:].max(axis=1) <= _COLOUR) & (
            difference[:, :_GREYS].max(axis=1) <= _AT_ANY_SPOT[0] + _AT_ANY_SPOT[1] * lower[near]
        )
        yield from zip(ones[near][same].tolist(), others[near][same].tolist(), strict=True)


def _mirrored(rows: Array) -> Array:
    grey = rows[:, :_GREYS].reshape(len(rows), -1, GREY_SIDE)
    colour = rows[:, _GREYS:].reshape(len(rows), -1, COLOUR_SIDE)
    return np.hstack([part[..., ::-1].reshape(len(rows), -1) for part in (grey, colour)])
