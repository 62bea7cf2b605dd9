"""A clip's frames in time: retiming, and the few lengths that clips are trained at."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from impasto_system.errors import ImpastoError
from impasto_system.text import counted

T = TypeVar("T")

# Video autoencoders take one frame and then four at a time.
FRAME_STEP = 4
MIN_FRAMES = FRAME_STEP + 1
# Each length costs a GPU graph capture, for each shape of picture.
MAX_LENGTHS = 4


class UnreadableClip(ImpastoError):
    """A clip that cannot be decoded. The cause goes on from the file's name."""


class Timing(NamedTuple):
    frames: int
    seconds: float

    @property
    def fps(self) -> float:
        """The mean rate, where the rate varies."""
        return round(self.frames / self.seconds, 2)

    def frames_at(self, fps: float) -> int:
        return max(1, math.floor(self.seconds * fps + 0.5))

    def __str__(self) -> str:
        return f"{counted(self.frames, 'frame')} at {self.fps:g} fps"


def retimed(frames: Iterable[tuple[float, T]], fps: float) -> Iterator[T]:
    """Yield what is on screen at each tick of `fps`, from timed frames. The last one stays."""
    timed = iter(frames)
    since, shown = next(timed)
    tick = 0
    for time, frame in timed:
        # A frame that comes a little after a tick takes it, or rounded times would repeat frames.
        while tick / fps < time - 0.49 * min(time - since, 1 / fps):
            yield shown
            tick += 1
        since, shown = time, frame
    yield from itertools.repeat(shown)


def choose_lengths(counts: Iterable[int], most: int) -> dict[int, int]:
    """Choose how many of each count of frames are trained. Lengths merge where least is lost."""
    counts = list(counts)
    use = Counter((min(count, most) - 1) // FRAME_STEP * FRAME_STEP + 1 for count in counts)
    while len(use) > MAX_LENGTHS:
        neighbours = itertools.pairwise(sorted(use))
        shorter, longer = min(neighbours, key=lambda pair: use[pair[1]] * (pair[1] - pair[0]))
        use[shorter] += use.pop(longer)
    return {count: max(length for length in use if length <= count) for count in counts}
