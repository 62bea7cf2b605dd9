"""Tells a mask's subjects apart, as areas that do not touch, and keeps or drops them."""

from collections.abc import Collection
from typing import Literal

import numpy as np
from PIL import Image, ImageFilter

Which = Literal["all", "largest", "left", "centre", "right"]

HALF = 128
# An area below this share of the largest is a speck, and no subject.
_LEAST_SHARE = 0.1
# How far a subject's soft edge reaches, as a share of the picture's longer side.
_EDGE = 0.01


def label_areas(is_set: np.ndarray) -> np.ndarray:
    """Number the connected areas from 1. It goes by whole runs of a row, since pixels are slow."""
    height, width = is_set.shape
    # A column of padding ends the last run of each row.
    stride = width + 1
    flat = np.pad(is_set, ((0, 0), (0, 1))).ravel()
    edges = np.flatnonzero(np.diff(flat, prepend=False))
    starts, ends = edges[::2], edges[1::2]
    touching = [
        (np.searchsorted(ends, starts + shift, "right"), np.searchsorted(starts, ends + shift))
        for shift in (-stride, stride)
    ]
    numbers, count = np.zeros(len(starts), np.int32), 0
    for seed in range(len(starts)):
        waiting = [] if numbers[seed] else [seed]
        count += len(waiting)
        while waiting:
            if not numbers[run := waiting.pop()]:
                numbers[run] = count
                for first, beyond in touching:
                    waiting += range(first[run], beyond[run])
    labels = np.zeros(len(flat), np.int32)
    labels[flat] = np.repeat(numbers, ends - starts)
    return labels.reshape(height, stride)[:, :width]


class Subjects:
    """A mask's subjects, by their numbers in `labels`."""

    def __init__(self, mask: Image.Image) -> None:
        self._levels = np.asarray(mask)
        self.labels = label_areas(self._levels >= HALF)
        self._areas = np.bincount(self.labels.ravel())
        self._areas[0] = 0

    def only(self, numbers: Collection[int]) -> Image.Image:
        """Return the mask of these subjects alone, with their soft edges."""
        is_kept = np.isin(self.labels, [*numbers]) & (self.labels > 0)
        reach = ImageFilter.BoxBlur(max(1, round(_EDGE * max(is_kept.shape))))
        is_near = np.asarray(Image.fromarray(is_kept).convert("L").filter(reach)) > 0
        return Image.fromarray(self._levels * (is_kept | (is_near & (self.labels == 0))))

    def without(self, numbers: Collection[int]) -> Image.Image:
        return self.only(set(range(len(self._areas))).difference(numbers))

    def choose(self, which: Which) -> Image.Image:
        if which == "all" or not self._areas.any():
            return Image.fromarray(self._levels)
        width = self.labels.shape[1]
        columns = np.broadcast_to(np.arange(width), self.labels.shape)
        middles = np.bincount(self.labels.ravel(), columns.ravel()) / self._areas.clip(1)
        costs = {"left": middles, "right": -middles, "centre": abs(middles - width / 2)}
        cost = (costs | {"largest": -self._areas})[which]
        large = np.flatnonzero(self._areas >= _LEAST_SHARE * self._areas.max())
        return self.only([int(large[cost[large].argmin()])])

    def without_intruders(self) -> Image.Image:
        """Drop what reaches in from outside the mask's edges, but for the largest subject."""
        labels = self.labels
        at_edge = np.unique(np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]]))
        return self.without(set(at_edge.tolist()) - {int(self._areas.argmax())})
