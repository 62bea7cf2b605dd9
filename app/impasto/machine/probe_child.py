"""The probe's child process, as its parent sees it."""

import contextlib
import json
import os
import queue
import subprocess
import threading
from collections import deque
from typing import Any

import psutil

from impasto_system.children import PYTHON_OUTPUT, start_child
from impasto_system.errors import ImpastoError

# Sets the child's messages apart from whatever drivers print.
MARKER = "impasto-probe: "
COMPILE_SIGN = "Compilation is in progress"


class Child:
    def __init__(self, command: list[str]) -> None:
        try:
            self._process = start_child(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                environ=os.environ | PYTHON_OUTPUT,
            )
        except OSError as error:
            raise ImpastoError(
                f"Could not start {command[0]}: {error.strerror}.", "Run `impasto setup`."
            ) from error
        self.output: deque[str] = deque(maxlen=80)
        self.compiled = 0
        self._messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, request: object) -> None:
        assert self._process.stdin is not None
        # If it is dead, its next message says so.
        with contextlib.suppress(OSError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()

    def next_message(self, timeout_s: float) -> dict[str, Any] | None:
        try:
            return self._messages.get(timeout=timeout_s)
        except queue.Empty:
            return None

    def end(self, patience_s: float) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._process.stdin.close()
            self._process.wait(patience_s)
        if self._process.poll() is not None:
            return
        # On Windows an environment's python.exe only launches the real one.
        with contextlib.suppress(psutil.Error):
            for descendant in psutil.Process(self._process.pid).children(recursive=True):
                descendant.kill()
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for raw in lines:
                line = raw.decode("utf-8", "replace").strip()
                if line.startswith(MARKER):
                    self._messages.put(json.loads(line.removeprefix(MARKER)))
                elif COMPILE_SIGN in line:
                    self.compiled += 1
                elif line:
                    self.output.append(line)
        self._messages.put({"type": "died", "exit_code": self._process.wait()})
