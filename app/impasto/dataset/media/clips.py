"""Looks at clips with PyAV where it is installed, and else through a child process that has it.

PyAV's wheels carry GPL encoders, so only the engine's environment holds them.
"""

import atexit
import contextlib
import importlib.util
import json
import subprocess
import threading
import time
from pathlib import Path
from typing import Any

from PIL import Image

from impasto.dataset.media.timing import Timing, UnreadableClip
from impasto_system.children import start_child

_RETRY_SECONDS = 5


def measure_clip(path: Path) -> Timing:
    if not _has_pyav():
        return Timing(*_child.ask("measure", path)[0]["timing"])
    from impasto.dataset.media import video

    return video.measure(path)


def read_poster(path: Path) -> Image.Image:
    """The frame that stands for the clip, upright and at full size."""
    if not _has_pyav():
        answer, pixels = _child.ask("poster", path)
        return Image.frombytes(answer["mode"], tuple(answer["size"]), pixels)
    from impasto.dataset.media import video

    return video.read_poster(path)


def _has_pyav() -> bool:
    return importlib.util.find_spec("av") is not None


class _Child:
    """One process answers every thread in turn. It ends when its input closes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._no_engine_until = 0.0
        atexit.register(self.close)

    def ask(self, task: str, path: Path) -> tuple[dict[str, Any], bytes]:
        with self._lock:
            process = self._process = self._process or self._start()
            assert process.stdin
            assert process.stdout
            try:
                process.stdin.write(json.dumps([task, str(path.absolute())]).encode() + b"\n")
                process.stdin.flush()
                answer = json.loads(process.stdout.readline())
                pixels = process.stdout.read(answer["bytes"])
                if len(pixels) < answer["bytes"]:
                    raise EOFError
            except (OSError, ValueError, EOFError) as error:
                self.close()
                remedy = "Export it again. If no clip can be read, run `impasto setup`."
                raise UnreadableClip("the video decoder stopped on it", remedy) from error
            except BaseException:  # Its answer would be taken for the next question's.
                self.close()
                raise
        if "error" in answer:
            raise UnreadableClip(*answer["error"])
        return answer, pixels

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(OSError), process:
                process.kill()

    def _start(self) -> subprocess.Popen[bytes]:
        # Looking again for each of a thousand clips would be slow; never again would miss a set-up.
        if time.monotonic() >= self._no_engine_until:
            if python := _engine_python():
                return _spawn(python)
            self._no_engine_until = time.monotonic() + _RETRY_SECONDS
        raise UnreadableClip(
            "clips are read by the engine, which is not set up yet",
            "Set it up in the window or with `impasto setup`, then look again.",
        )


def _engine_python() -> Path | None:
    """Any backend's will do, whatever the state of its card."""
    from impasto_installers.environments import current_environment, environments_folder
    from impasto_installers.project import running_project

    for record in sorted(environments_folder().glob("*.json")):
        environment = current_environment(record.stem)
        if environment and environment.python.exists():
            running_project().link_into(environment.site_packages)
            return environment.python
    return None


def _spawn(python: Path) -> subprocess.Popen[bytes]:
    try:
        return start_child(
            [python, "-P", "-m", "impasto.dataset.media.clip_server"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            apart=True,
        )
    except OSError as error:
        cause = f"clips are read by the engine, which does not start ({error.strerror})"
        raise UnreadableClip(cause, "Run `impasto setup`, then look again.") from error


_child = _Child()
