"""Finds a clip's scenes from tiny copies of its frames.

A scene ends at a hard cut, a dissolve or a fade. The frames of a dissolve or a fade belong to no
scene. A pan, a shake or a flash ends none. Differences are mean ones, in 8-bit levels.
"""

import itertools
from collections import deque
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from impasto.dataset.media.timing import MIN_FRAMES

Array = NDArray[Any]

THUMBNAIL_SIZE = 32, 18
_SHORTEST_SECONDS = 1 / 3
# A cut is a change of at least this much, on top of twice the motion in the frames around it.
_LEAST_CUT, _LEAST_RECOLOURING = 5, 0.1
_AROUND = 8
# A flash lasts up to this many frames, after which the picture is much as it was before.
_FLASH_FRAMES = 5
# A frame in a dissolve is nearly the mean of those this far before and after it, which differ.
_REACH = 6
_LEAST_DISSOLVE, _DISSOLVE_ERROR, _MOST_ALIKE = 12, 0.3, 0.85
# A blank frame is flat, and black or white. In a fade, each frame has this much more contrast.
_FLAT, _BLACK, _WHITE, _FADE_STEP = 4, 14, 241, 1.012


class SceneFinder:
    """Is given each frame in turn, and keeps only a few numbers of it."""

    def __init__(self) -> None:
        self._recent: deque[Array] = deque(maxlen=2 * _REACH + 1)
        self._times: list[float] = []
        # For each frame, how much it differs from each of those before it, the nearest first.
        self._changes: list[Array] = []
        # And the share of its colour histogram that has moved since the one before.
        self._recolourings: list[float] = []
        self._histogram: Array | None = None
        self._contrasts: list[float] = []
        self._blank: list[bool] = []
        self._dissolving: list[int] = []

    def add(self, time: float, thumbnail: Array) -> None:
        """Take the next frame, as `H, W, 3` in uint8."""
        frame = thumbnail.reshape(-1, 3).astype(np.float32)
        changes = np.full(_FLASH_FRAMES + 1, np.inf, np.float32)
        if earlier := list(reversed(self._recent))[: len(changes)]:
            changes[: len(earlier)] = abs(np.stack(earlier) - frame).mean(axis=(1, 2))
        bins = (thumbnail.reshape(-1, 3) // 64) @ (16, 4, 1)
        histogram = np.bincount(bins, minlength=64) / len(bins)
        moved = 0 if self._histogram is None else abs(histogram - self._histogram).sum() / 2
        self._histogram = histogram
        self._recolourings.append(moved)
        level = frame.mean()
        contrast = float(abs(frame - level).mean())
        self._recent.append(frame)
        self._times.append(time)
        self._changes.append(changes)
        self._contrasts.append(contrast)
        self._blank.append(contrast < _FLAT and not _BLACK < level < _WHITE)
        if len(self._recent) == self._recent.maxlen and _is_dissolving(self._recent):
            self._dissolving.append(len(self._times) - 1 - _REACH)

    def scenes(self, end: float) -> list[tuple[float, float]]:
        """Return when each scene starts and ends, given when the last frame does."""
        changes, times = np.stack(self._changes), [*self._times, end]
        is_fade = self._fades(changes)
        is_between = is_fade.copy()
        for middle in self._dissolving:
            if not is_fade[middle - _REACH : middle + _REACH + 1].any():
                is_between[middle - _REACH + 1 : middle + _REACH] = True
        edges = {0, len(changes), *(np.flatnonzero(np.diff(is_between)) + 1).tolist()}
        bounds = sorted(edges.union(self._cuts(changes)))
        return [
            (times[first], times[beyond])
            for first, beyond in itertools.pairwise(bounds)
            if not is_between[first]
            and beyond - first >= MIN_FRAMES
            and times[beyond] - times[first] >= _SHORTEST_SECONDS
        ]

    def _cuts(self, changes: Array) -> list[int]:
        steps = np.nan_to_num(changes[:, 0], posinf=0)
        # In a fast pan every frame is new, but its colours are much the same.
        is_recoloured = _jumps(np.array(self._recolourings), _LEAST_RECOLOURING)
        is_cut = _jumps(steps, _LEAST_CUT) | (is_recoloured & (steps > 4 * _LEAST_CUT))
        return [at for at in np.flatnonzero(is_cut).tolist() if not _is_flash(changes, at)]

    def _fades(self, changes: Array) -> Array:
        """Mark the blank frames, and those that fade into or out of them."""
        contrasts, marked = self._contrasts, np.zeros(len(changes), bool)
        edges = np.flatnonzero(np.diff([False, *self._blank, False]))
        for first, beyond in zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True):
            if first and _is_flash(changes, first):
                continue
            marked[first:beyond] = True
            for at, step in ((first - 1, -1), (beyond, 1)):
                while 0 <= at + step < len(marked) and (
                    contrasts[at + step] > _FADE_STEP * contrasts[at]
                    and contrasts[at] > contrasts[at - step]
                    and contrasts[at + step] - contrasts[at]
                    > (contrasts[at] - contrasts[at - step]) / 3
                ):
                    marked[at] = True
                    at += step
        return marked


def _jumps(steps: Array, least: float) -> Array:
    """Mark the frames that differ from the one before by far more than their neighbours do."""
    around = sliding_window_view(np.pad(steps, _AROUND), 2 * _AROUND + 1)
    # Not the median, which is 0 in animation that holds each drawing for three frames. Nor the
    # largest: this jump is among them, and so may be both ends of a flash.
    motion = np.sort(around, axis=1)[:, -4]
    jumps: Array = steps > least + 2 * motion
    return jumps


def _is_flash(changes: Array, at: int) -> bool:
    """Tell whether some frame from `at` on looks much like one before it."""
    later = changes[at : at + _FLASH_FRAMES + 1]
    across = min(row[distance:].min() for distance, row in enumerate(later))
    return bool(across < changes[at, 0] / 2)


def _is_dissolving(frames: deque[Array]) -> bool:
    if abs(frames[-1] - frames[0]).mean() < _LEAST_DISSOLVE:
        return False
    first, middle, last = (frames[at] - frames[at].mean(axis=0) for at in (0, _REACH, -1))
    mixed = (first + last) / 2
    # A mix of two pictures has less contrast than they have. The middle of a pan has not.
    lost = (first.var() + last.var()) / 2 - mixed.var()
    return bool(
        abs(middle - mixed).mean() < _DISSOLVE_ERROR * abs(last - first).mean()
        and abs(middle.var() - mixed.var()) < _DISSOLVE_ERROR * lost
        # Where the light changes, the two ends are still the same picture.
        and (first * last).mean() < _MOST_ALIKE * first.std() * last.std()
    )
