"""Retimes clips to a frame rate, and buckets them into a few lengths."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from impasto.settings.clip_lengths import USUAL_LENGTHS, ClipLengths
from impasto_system.errors import ImpastoError
from impasto_system.text import counted

T = TypeVar("T")

# The shortest clip that any video VAE takes.
MIN_FRAMES = 5
# Each length costs a CUDA graph capture per aspect ratio bucket.
MAX_LENGTHS = 4
# More windows of one long clip would outweigh the other clips, and take long to encode.
MAX_WINDOWS = 32
_CLOSEST_WINDOWS_SECONDS = 0.5


class UnreadableClip(ImpastoError):
    """A clip that cannot be decoded. The cause follows the file's name in a sentence."""


class Timing(NamedTuple):
    frames: int
    seconds: float

    @property
    def fps(self) -> float:
        """The mean frame rate."""
        return round(self.frames / self.seconds, 2)

    def frames_at(self, fps: float) -> int:
        return max(1, math.floor(self.seconds * fps + 0.5))

    def __str__(self) -> str:
        return f"{counted(self.frames, 'frame')} at {self.fps:g} fps"


def clock(seconds: float) -> str:
    """Format a time in a clip, like 1:02.50."""
    minutes, hundredths = divmod(round(seconds * 100), 6000)
    return f"{minutes}:{hundredths / 100:05.2f}"


def retimed(frames: Iterable[tuple[float, T]], fps: float) -> Iterator[T]:
    """Resample (time, frame) pairs to `fps`. The last frame repeats forever."""
    timed = iter(frames)
    since, shown = next(timed)
    tick = 0
    for time, frame in timed:
        # A frame slightly after a tick counts for it, or rounded timestamps would repeat frames.
        while tick / fps < time - 0.49 * min(time - since, 1 / fps):
            yield shown
            tick += 1
        since, shown = time, frame
    yield from itertools.repeat(shown)


def window_starts(count: int, length: int, fps: float) -> list[int]:
    """Spread windows of `length` over a clip of `count` frames, and return each one's first."""
    windows = min(MAX_WINDOWS, round(count / max(length, _CLOSEST_WINDOWS_SECONDS * fps)))
    if windows <= 1:
        return [0]
    return [round(number * (count - length) / (windows - 1)) for number in range(windows)]


def between(
    frames: Iterable[tuple[float, T]], start: float, end: float, gap: float
) -> Iterator[tuple[float, T]]:
    """Keep the frames from `start` to `end`, timed from the first. They are usually `gap` apart."""
    timed = iter(frames)
    origin, first = next(timed)
    for time, frame in timed:
        if time > start + gap / 2:
            timed = itertools.chain([(time, frame)], timed)
            break
        origin, first = time, frame
    # A screen recording holds a frame for as long as nothing moves.
    origin = origin if origin >= start - gap else start
    yield 0, first
    for time, frame in timed:
        if time >= end - gap / 2:
            return
        yield time - origin, frame


def choose_lengths(
    counts: Iterable[int], most: int, allowed: ClipLengths = USUAL_LENGTHS
) -> dict[int, int]:
    """Map each clip's frame count to its training length. Lengths merge where least is lost."""
    counts = list(counts)
    use = Counter(allowed.at_most(min(count, most)) for count in counts)
    while len(use) > MAX_LENGTHS:
        neighbours = itertools.pairwise(sorted(use))
        shorter, longer = min(neighbours, key=lambda pair: use[pair[1]] * (pair[1] - pair[0]))
        use[shorter] += use.pop(longer)
    return {count: max(length for length in use if length <= count) for count in counts}
