"""How much of each clip is trained on: its length in frames, and the windows that cover it."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from impasto.dataset.folders.scan import MediaFile
from impasto.dataset.media.timing import choose_lengths, window_starts
from impasto.settings.clip_lengths import USUAL_LENGTHS, ClipLengths
from impasto.settings.data import DataSettings
from impasto_system.text import counted

# Runs from before this revision train only on a clip's start.
_FIRST_REVISION_WITH_WINDOWS = 4


class ClipUse(NamedTuple):
    name: str
    fps: float  # What the clip is retimed to.
    frames: int  # At that rate.
    length: int  # Of a window, in frames.
    windows: tuple[int, ...]  # Each one's first frame.

    @property
    def frames_used(self) -> int:
        return min(self.frames, self.length * len(self.windows))

    @property
    def is_long(self) -> bool:
        """Whether one window would leave out a good part of it."""
        return len(self.windows) > 1 or self.frames > 1.5 * self.length + 2

    def __str__(self) -> str:
        share, seconds = _percent(self.frames_used, self.frames), self.length / self.fps
        if len(self.windows) > 1:
            return f"{share} of it is used, in {len(self.windows)} windows of {seconds:.1f} s"
        return "all of it is used" if share == "100%" else f"its first {seconds:.1f} s are used"


def clip_uses(
    items: Iterable[MediaFile],
    data: DataSettings,
    revision: int,
    allowed: ClipLengths = USUAL_LENGTHS,
) -> dict[Path, ClipUse]:
    """Plan the clips among usable items together, to keep their lengths few. Keyed by location."""
    clips = [(item, data.fps or item.timing.fps, item.timing) for item in items if item.timing]
    counts = (timing.frames_at(fps) for _, fps, timing in clips)
    lengths = choose_lengths(counts, data.frames or 1, allowed)
    uses = {}
    for item, fps, timing in clips:
        frames = timing.frames_at(fps)
        length, has_windows = lengths[frames], revision >= _FIRST_REVISION_WITH_WINDOWS
        windows = window_starts(frames, length, fps) if has_windows else [0]
        uses[item.location] = ClipUse(item.name, fps, frames, length, tuple(windows))
    return uses


def describe_use(long: Sequence[ClipUse]) -> str:
    """Say in a sentence how much of some long clips is trained on."""
    verb = "is" if len(long) == 1 else "are"
    return f"{counted(len(long), 'clip')} {verb} longer than {describe_excess(long)}."


def describe_excess(long: Sequence[ClipUse]) -> str:
    """Word what follows "longer than": a window's length, and how much of the clips is used."""
    seconds = min(clip.length / clip.fps for clip in long)
    windows = sum(len(clip.windows) for clip in long)
    share = _percent(sum(clip.frames_used for clip in long), sum(clip.frames for clip in long))
    how = f"in {windows:,} windows" if windows > len(long) else "from the start"
    return f"{seconds:.1f} s: {share} of {'it' if len(long) == 1 else 'them'} is trained on, {how}"


def _percent(part: int, whole: int) -> str:
    return f"{max(1, round(100 * part / whole))}%"
