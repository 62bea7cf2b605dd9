"""Reads clips with PyAV, in this process if it is installed, or else in a worker that has it.

PyAV's wheels carry GPL encoders, so only the engine's environment holds them.
"""

import functools
import importlib.util
import math
import subprocess
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from impasto.dataset.media.timing import Timing, UnreadableClip
from impasto_system.actions import action
from impasto_system.errors import ImpastoError
from impasto_system.progress import SILENT, Cancelled, Reporter
from impasto_system.worker import Worker, WorkerFailed, serve

if TYPE_CHECKING:
    from impasto.dataset.media.playback import Playhead

_RETRY_SECONDS = 5


def measure_clip(path: Path) -> Timing:
    if not _has_pyav():
        return Timing(*_decoder.call("measure", path))
    from impasto.dataset.media import video

    return video.measure(path)


def read_poster(path: Path, start: float = 0, end: float = math.inf) -> Image.Image:
    """Return the poster frame of a clip or a span of it, upright and at full size."""
    if not _has_pyav():
        return _unpacked(_decoder.call("poster", path, start, end))
    from impasto.dataset.media import video

    return video.read_poster(path, start, end)


def find_scenes(path: Path, timing: Timing, reporter: Reporter) -> list[tuple[float, float]]:
    """Return the second at which each scene starts, and that at which it ends."""
    if not _has_pyav():
        return [
            (start, end) for start, end in _decoder.call("scenes", path, timing, reporter=reporter)
        ]
    from impasto.dataset.media import playback

    return playback.find_scenes(path, timing, reporter)


class ClipPlayer:
    """Gives a clip's frames to show. It has its own worker, so nothing else has to wait for it."""

    def __init__(self, path: Path, timing: Timing, longest_side: int) -> None:
        self._path, self._gap, self._side = path, timing.seconds / timing.frames, longest_side
        self._decoder, self._lock = _Decoder(), threading.Lock()
        self._playhead: Playhead | None = None
        self._is_closed = False

    def picture_at(self, seconds: float) -> Image.Image:
        with self._lock:
            if self._is_closed:
                raise Cancelled
            if not _has_pyav():
                asked = self._path, self._gap, seconds, self._side
                return _unpacked(self._decoder.call("show", *asked))
            from impasto.dataset.media import playback

            self._playhead = self._playhead or playback.Playhead(self._path, self._gap)
            return self._playhead.picture_at(seconds, self._side)

    def close(self) -> None:
        """Let go of the file. It waits for a frame that is being read."""
        with self._lock:
            self._is_closed = True
            self._decoder.close()
            if self._playhead:
                self._playhead.close()


def _packed(picture: Image.Image) -> list[Any]:
    return [picture.mode, *picture.size, picture.tobytes()]


def _unpacked(packed: list[Any]) -> Image.Image:
    mode, width, height, pixels = packed
    return Image.frombytes(mode, (width, height), pixels)


def _has_pyav() -> bool:
    return importlib.util.find_spec("av") is not None


class _Decoder:
    """Runs this module as a worker under the engine's Python. All threads share that worker."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._worker: Worker | None = None
        self._no_engine_until = 0.0

    def call(
        self, function: str, path: Path, *arguments: object, reporter: Reporter = SILENT
    ) -> Any:
        with self._lock:
            if not (self._worker and self._worker.takes_calls):
                self._worker = self._start()
            try:
                return self._worker.call(function, path.absolute(), *arguments, reporter=reporter)
            except WorkerFailed as error:
                repair = action("repair the engine if no clip can be read", "setup")
                cause = "the video decoder stopped on it"
                raise UnreadableClip(cause, "Export it again.", repair) from error
            except ImpastoError as error:
                raise UnreadableClip(error.cause, error.advice, *error.actions) from error

    def close(self) -> None:
        with self._lock:
            if self._worker:
                self._worker.close()

    def _start(self) -> Worker:
        from impasto_installers.engines import any_engine_python

        # Retry the search only now and then: per clip is slow, and never would miss a new set-up.
        if time.monotonic() >= self._no_engine_until:
            if python := any_engine_python():
                try:
                    return Worker.under(python, __name__, log=subprocess.DEVNULL, detached=True)
                except ImpastoError as error:
                    cause = "clips are read by the engine, which does not start"
                    raise UnreadableClip(cause, error.cause, *error.actions) from error
            self._no_engine_until = time.monotonic() + _RETRY_SECONDS
        cause = "clips are read by the engine, which is not set up yet"
        raise UnreadableClip(cause, "", action("set it up", "setup"))


_decoder = _Decoder()

if __name__ == "__main__":
    from impasto.dataset.media import playback, video

    _playhead = functools.cache(playback.Playhead)
    serve(
        measure=lambda path, _: video.measure(Path(path)),
        poster=lambda path, start, end, _: _packed(video.read_poster(Path(path), start, end)),
        scenes=lambda path, timing, caller: playback.find_scenes(
            Path(path), Timing(*timing), caller
        ),
        show=lambda path, gap, at, side, _: _packed(
            _playhead(Path(path), gap).picture_at(at, side)
        ),
    )
