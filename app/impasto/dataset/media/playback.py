"""Plays through a clip, to show it or to find its scenes. It needs PyAV, as `video` does."""

import contextlib
import math
from pathlib import Path

import av
from av.video.reformatter import VideoReformatter
from PIL import Image

from impasto.dataset.media.scenes import THUMBNAIL_SIZE, SceneFinder
from impasto.dataset.media.timing import Timing
from impasto.dataset.media.video import TimedFrames, Viewer, playing
from impasto_system.progress import Reporter

# To go further ahead than this, a seek is quicker than decoding all the frames between.
_SEEK_AHEAD_SECONDS = 2


def find_scenes(path: Path, timing: Timing, reporter: Reporter) -> list[tuple[float, float]]:
    finder, scaler, stage = SceneFinder(), VideoReformatter(), f"Finding the scenes of {path.name}"
    with playing(path, 0, math.inf, threads=True) as (_, frames):
        for number, (time, frame) in enumerate(frames):
            if number % 32 == 0:
                reporter.progress(stage, int(time), math.ceil(timing.seconds))
            small = scaler.reformat(frame, *THUMBNAIL_SIZE, "rgb24", interpolation="AREA")
            finder.add(time, small.to_ndarray())
    return finder.scenes(timing.seconds)


class Playhead:
    """Keeps a clip open, so that a frame soon after the last one is quick to get."""

    def __init__(self, path: Path, gap: float) -> None:
        self._path, self._gap = path, gap
        self._open = contextlib.ExitStack()
        self._playing: tuple[Viewer, TimedFrames] | None = None
        self._start = self._asked = 0.0
        # The frame that is shown and the one after it, each with its time after `_start`.
        self._ahead: list[tuple[float, av.VideoFrame]] = []

    def picture_at(self, seconds: float, longest_side: int) -> Image.Image:
        try:
            viewer, frames = self._ready_for(seconds)
            while self._ahead[1:] and self._start + self._ahead[1][0] <= seconds + self._gap / 2:
                self._ahead = [self._ahead[1], *filter(None, [next(frames, None)])]
            return viewer.picture(self._ahead[0][1], longest_side)
        except BaseException as error:
            self._playing = None
            # The clip's own context words a decoder's error.
            self._open.__exit__(type(error), error, error.__traceback__)
            raise

    def close(self) -> None:
        self._playing = None
        self._open.close()

    def _ready_for(self, seconds: float) -> tuple[Viewer, TimedFrames]:
        if not (self._playing and 0 <= seconds - self._asked <= _SEEK_AHEAD_SECONDS):
            self.close()
            _, frames = self._playing = self._open.enter_context(
                playing(self._path, seconds, math.inf, threads=True)
            )
            self._start = seconds
            self._ahead = list(filter(None, (next(frames), next(frames, None))))
        self._asked = seconds
        return self._playing
