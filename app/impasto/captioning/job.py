"""Starts a caption or mask job in a process of its own, and follows it without ever blocking.

This module is light: it loads neither onnxruntime nor a model.
"""

import contextlib
import json
import os
import subprocess
import tempfile
import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from impasto.captioning.messages import JobRequest, Message, Outcome, log_file
from impasto.captioning.request import CaptionRequest, Request
from impasto.captioning.routing import CPU
from impasto.runs.processes import queue
from impasto_installers.engines import Engine, NotSetUp, OutOfDate, choose_engine
from impasto_installers.project import running_project
from impasto_installers.uv import site_packages
from impasto_system.children import PYTHON_OUTPUT, start_child
from impasto_system.errors import ImpastoError, Refused
from impasto_system.files import WriteFailed

# After this, a cancelled job is ended by force. Every write is safe against that.
_GRACE_SECONDS = 10
_VARIABLES = PYTHON_OUTPUT | {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


@dataclass
class Status:
    """All that has happened so far. The lists only grow. Pictures are named as in `Item.path`."""

    stage: str = "Starting"
    done: int = 0
    total: int | None = None
    # Which provider really runs, and why, once the model is loaded. It is among the notices too.
    provider_line: str | None = None
    notices: list[str] = field(default_factory=list)
    # The pictures whose caption or mask was really written.
    written: list[str] = field(default_factory=list)
    # Each with its problem, and what to do about that.
    skipped: dict[str, str] = field(default_factory=dict)
    # How many needed no change.
    kept: int = 0
    # None while it runs.
    outcome: Outcome | None = None
    error: ImpastoError | None = None


class Job:
    def __init__(self, request: Request) -> None:
        self.request = request
        self._status = Status()
        self._lock = threading.Lock()
        self._cancelled = threading.Event()
        self._ended = threading.Event()
        self._provider = CPU

    def poll(self) -> Status:
        """A copy, which stays as it is."""
        with self._lock:
            now = self._status
            return replace(
                now, notices=[*now.notices], written=[*now.written], skipped={**now.skipped}
            )

    def cancel(self) -> None:
        """Returns at once. What was written stays, and the same request goes on from there."""
        self._cancelled.set()

    def wait(self, seconds: float | None = None) -> Status:
        self._ended.wait(seconds)
        return self.poll()

    def _supervise(self) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="impasto-job-") as scratch:
                end = self._run(Path(scratch, "cancel"))
        except Exception as error:  # Whoever polls must hear of the end, whatever it is.
            end = Message.of_failure(error)
        with self._lock:
            self._status.outcome = end.outcome
            if end.error:
                self._status.error = (Refused if end.refused else ImpastoError)(*end.error)
        self._ended.set()

    def _run(self, cancel_file: Path) -> Message:
        request = self.request
        engine, cpu_because = _choose(request)
        order = JobRequest(
            caption=request if isinstance(request, CaptionRequest) else None,
            mask=None if isinstance(request, CaptionRequest) else request,
            backend=engine.backend,
            gpu=engine.gpu,
            cpu_because=cpu_because,
            owner=os.getpid(),
            cancel_file=cancel_file,
        )
        while not self._cancelled.is_set():
            end = self._follow(engine.python, order)
            if isinstance(end, Message):
                return end
            if self._cancelled.is_set():
                break
            if self._provider == CPU:
                raise ImpastoError(
                    f"The job ended unexpectedly with exit code {end}.",
                    f"Its last lines are in {log_file()}. Try again: it goes on where it stopped.",
                )
            # A driver can take the whole process with it.
            order.cpu_because, self._provider = f"{self._provider} crashed", CPU
            with self._lock:
                self._status.kept = -len(self._status.written)  # It will count those as kept.
        return Message(outcome="cancelled")

    def _follow(self, python: Path, order: JobRequest) -> Message | int:
        """The last message, or the exit code if there was none."""
        end = None
        with _open_log() as log, _spawn(python, log) as process:
            assert process.stdin
            assert process.stdout
            threading.Thread(
                target=self._pass_on_cancel, args=(process, order), daemon=True
            ).start()
            with contextlib.suppress(OSError), process.stdin:
                process.stdin.write(json.dumps(order.model_dump(), default=str).encode())
            for line in process.stdout:
                try:
                    message = Message.model_validate(json.loads(line))
                except ValueError:  # Torn by a crash, or printed as Python started.
                    continue
                self._note(message)
                end = message if message.outcome else end
        return end or process.returncode

    def _pass_on_cancel(self, process: subprocess.Popen[bytes], order: JobRequest) -> None:
        while not self._cancelled.wait(0.2):
            if process.returncode is not None:
                return
        with contextlib.suppress(OSError):
            order.cancel_file.touch()
        if not self._ended.wait(_GRACE_SECONDS):
            process.kill()

    def _note(self, message: Message) -> None:
        self._provider = message.provider or self._provider
        with self._lock:
            status = self._status
            if message.progress:
                status.stage, status.done, status.total = message.progress
            status.provider_line = message.provider_line or status.provider_line
            status.notices += filter(None, (message.notice, message.provider_line))
            if message.written:
                status.written.append(message.written)
            if message.skipped and message.skipped[0] not in status.skipped:
                path, problem = message.skipped
                status.skipped[path] = problem
                status.notices.append(f"Skipped {path}: {problem}")
            status.kept += message.kept


def start_job(request: Request) -> Job:
    """Returns at once: even a folder that does not exist is told of by `poll`."""
    job = Job(request)
    threading.Thread(target=job._supervise, daemon=True).start()
    return job


def _choose(request: Request) -> tuple[Engine, str | None]:
    """Whose Python runs it, and any reason not to use its card."""
    try:
        engine = _usable_engine(request.backend, request.gpu)
    except NotSetUp as error:
        if request.backend is not None:
            raise
        try:
            return _usable_engine("cpu", None), "the graphics card is not set up"
        except NotSetUp:
            raise error from None
    if request.cpu:
        return engine, "you asked for it"
    if engine.backend != "cpu" and any(p.device == engine.device_key for p in queue.places()):
        return engine, f"a run is training on the {engine.device_name}"
    return engine, None


def _usable_engine(backend: str | None, gpu: int | None) -> Engine:
    """An environment that only differs from the lock will do. The next run updates it."""
    try:
        return choose_engine(backend, gpu)
    except OutOfDate as outdated:
        packages = site_packages(outdated.engine.python.parents[1])
        if packages is None or running_project().unmet_requirements(packages):
            raise
        return outdated.engine


def _open_log() -> IO[bytes]:
    try:
        log_file().parent.mkdir(parents=True, exist_ok=True)
        is_long = log_file().exists() and log_file().stat().st_size > 2**20
        return log_file().open("wb" if is_long else "ab")
    except OSError as error:
        raise WriteFailed(log_file(), error) from error


def _spawn(python: Path, log: IO[bytes]) -> subprocess.Popen[bytes]:
    # Apart from the terminal, so that Ctrl-C reaches it only as a request to stop.
    return start_child(
        [python, "-P", "-m", "impasto.captioning"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        environ=os.environ | _VARIABLES,
        apart=True,
    )
