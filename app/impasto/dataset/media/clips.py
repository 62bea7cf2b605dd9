"""Reads clips with PyAV, in this process if it is installed, or else in a worker that has it.

PyAV's wheels carry GPL encoders, so only the engine's environment holds them.
"""

import importlib.util
import math
import subprocess
import threading
import time
from pathlib import Path
from typing import Any

from PIL import Image

from impasto.dataset.media.timing import Timing, UnreadableClip
from impasto_system.actions import action
from impasto_system.errors import ImpastoError
from impasto_system.worker import Worker, WorkerFailed, serve

_RETRY_SECONDS = 5


def measure_clip(path: Path) -> Timing:
    if not _has_pyav():
        return Timing(*_decoder.call("measure", path))
    from impasto.dataset.media import video

    return video.measure(path)


def read_poster(path: Path, start: float = 0, end: float = math.inf) -> Image.Image:
    """Return the poster frame of a clip or a span of it, upright and at full size."""
    if not _has_pyav():
        mode, (width, height), pixels = _decoder.call("poster", path, start, end)
        return Image.frombytes(mode, (width, height), pixels)
    from impasto.dataset.media import video

    return video.read_poster(path, start, end)


def _has_pyav() -> bool:
    return importlib.util.find_spec("av") is not None


class _Decoder:
    """Runs this module as a worker under the engine's Python. All threads share that worker."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._worker: Worker | None = None
        self._no_engine_until = 0.0

    def call(self, function: str, path: Path, *arguments: object) -> Any:
        with self._lock:
            if not (self._worker and self._worker.takes_calls):
                self._worker = self._start()
            try:
                return self._worker.call(function, path.absolute(), *arguments)
            except WorkerFailed as error:
                repair = action("repair the engine if no clip can be read", "setup")
                cause = "the video decoder stopped on it"
                raise UnreadableClip(cause, "Export it again.", repair) from error
            except ImpastoError as error:
                raise UnreadableClip(error.cause, error.advice, *error.actions) from error

    def _start(self) -> Worker:
        # Retry the search only now and then: per clip is slow, and never would miss a new set-up.
        if time.monotonic() >= self._no_engine_until:
            if python := _engine_python():
                try:
                    return Worker.under(python, __name__, log=subprocess.DEVNULL, detached=True)
                except ImpastoError as error:
                    cause = "clips are read by the engine, which does not start"
                    raise UnreadableClip(cause, error.cause, *error.actions) from error
            self._no_engine_until = time.monotonic() + _RETRY_SECONDS
        cause = "clips are read by the engine, which is not set up yet"
        raise UnreadableClip(cause, "", action("set it up", "setup"))


def _engine_python() -> Path | None:
    """Find the Python of any backend's environment, whether or not its GPU works."""
    from impasto_installers.environments import current_environment, environments_folder
    from impasto_installers.project import running_project

    for record in sorted(environments_folder().glob("*.json")):
        environment = current_environment(record.stem)
        if environment and environment.python.exists():
            running_project().link_into(environment.site_packages)
            return environment.python
    return None


_decoder = _Decoder()

if __name__ == "__main__":
    from impasto.dataset.media import video

    def _poster(
        path: str, start: float, end: float, _: object
    ) -> tuple[str, tuple[int, int], bytes]:
        poster = video.read_poster(Path(path), start, end)
        return poster.mode, poster.size, poster.tobytes()

    serve(measure=lambda path, _: video.measure(Path(path)), poster=_poster)
