"""Starts a caption or mask job in a worker, and follows it without ever blocking.

This module is light: it loads neither onnxruntime nor a model.
"""

import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Literal

from impasto.captioning.request import Request
from impasto.captioning.routing import CPU
from impasto.machine.folder_users import using_folders
from impasto.runs.processes import queue
from impasto_installers.engines import Engine, NotSetUp, OutOfDate, choose_engine
from impasto_installers.project import running_project
from impasto_installers.uv import site_packages
from impasto_system.actions import action
from impasto_system.errors import ImpastoError
from impasto_system.files import WriteFailed
from impasto_system.home import data_folder
from impasto_system.progress import Cancelled
from impasto_system.worker import Worker, WorkerFailed, summarize

# A cancelled job is killed after this long. Every write is atomic, so that is safe.
_GRACE_SECONDS = 10
_LONGEST_LOG = 2**20


@dataclass
class Status:
    """A job's progress so far. The lists only grow. Pictures are named as in `Item.path`."""

    stage: str = "Starting"
    done: int = 0
    total: int | None = None
    # Which ONNX provider runs and why, once the model is loaded. Also listed in `notices`.
    provider_line: str | None = None
    notices: list[str] = field(default_factory=list)
    # The pictures whose caption or mask was really written.
    written: list[str] = field(default_factory=list)
    # For each skipped picture, its problem and the advice.
    skipped: dict[str, str] = field(default_factory=dict)
    # How many pictures needed no change.
    kept: int = 0
    # None while the job runs.
    outcome: Literal["finished", "cancelled", "failed"] | None = None
    error: ImpastoError | None = None


class _Recorder:
    """Records the worker's reports in a Status. Related fields change in one atomic assignment."""

    def __init__(self) -> None:
        self.status, self.provider = Status(), CPU

    def progress(self, stage: str, done: int = 0, total: int | None = None) -> None:
        self.status = replace(self.status, stage=stage, done=done, total=total)

    def notice(self, message: str) -> None:
        self.status.notices.append(message)

    def routed(self, provider: str, line: str | None = None) -> None:
        self.provider = provider
        if line:
            self.status.provider_line = line
            self.notice(line)

    def written(self, path: str) -> None:
        self.status.written.append(path)

    def skipped(self, path: str, problem: str) -> None:
        if path not in self.status.skipped:
            self.status.skipped[path] = problem
            self.notice(f"Skipped {path}: {problem}")

    def kept(self, count: int) -> None:
        self.status.kept += count


class Job:
    def __init__(self, request: Request) -> None:
        self.request = request
        self._recorder = _Recorder()
        self._cancelled, self._ended = threading.Event(), threading.Event()
        threading.Thread(target=self._supervise, daemon=True).start()

    def poll(self) -> Status:
        """Return a snapshot of the status."""
        now = self._recorder.status
        return replace(
            now, notices=now.notices.copy(), written=now.written.copy(), skipped=now.skipped.copy()
        )

    def cancel(self) -> None:
        """Ask the job to stop. Written files stay, and the same request resumes from there."""
        self._cancelled.set()

    def wait(self, seconds: float | None = None) -> Status:
        self._ended.wait(seconds)
        return self.poll()

    def _supervise(self) -> None:
        recorder = self._recorder
        try:
            with using_folders("captioning"):
                self._run(*_choose(self.request))
        except Cancelled:
            recorder.status = replace(recorder.status, outcome="cancelled")
        except Exception as error:  # Whoever polls must hear of the end, whatever it is.
            if not isinstance(error, ImpastoError):
                error = ImpastoError(f"The job failed with {summarize(error)}.", "Try again.")
            recorder.status = replace(recorder.status, outcome="failed", error=error)
        else:
            recorder.status = replace(recorder.status, outcome="finished")
        self._ended.set()

    def _run(self, engine: Engine, cpu_because: str | None) -> None:
        recorder = self._recorder
        try:
            self._call_worker(engine, cpu_because)
        except WorkerFailed as failure:
            if self._cancelled.is_set():
                raise Cancelled from failure
            if recorder.provider == CPU or failure.exit_code is None:
                raise ImpastoError(
                    f"The job ended unexpectedly. {failure.cause}",
                    "Try again: it goes on where it stopped.",
                    action("see its last lines", "log", _log_file()),
                ) from failure
            # A GPU driver can crash the whole process, so retry on the CPU.
            crashed, recorder.provider = recorder.provider, CPU
            recorder.status.kept = -len(recorder.status.written)  # The retry counts these as kept.
            self._run(engine, f"{crashed} crashed")

    def _call_worker(self, engine: Engine, cpu_because: str | None) -> None:
        def pass_on_cancel() -> None:
            if self._cancelled.is_set():
                worker.close(_GRACE_SECONDS)

        with _open_log() as log:
            # Detach, so that Ctrl-C reaches the worker only as a request to stop.
            worker = Worker.under(engine.python, "impasto.captioning", log=log, detached=True)
        fields = self.request.model_dump() | {"backend": engine.backend, "gpu": engine.gpu}
        arguments = self.request.kind, fields, cpu_because
        try:
            worker.call("run", *arguments, reporter=self._recorder, on_wait=pass_on_cancel)
        finally:
            worker.close(_GRACE_SECONDS)


def start_job(request: Request) -> Job:
    """Start a job and return at once. All errors, even a missing folder, come through `poll`."""
    return Job(request)


def _choose(request: Request) -> tuple[Engine, str | None]:
    """Return the engine whose Python runs the job, and any reason not to use its GPU."""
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
    """Choose an engine, even an outdated one if it meets the requirements. A run will update it."""
    try:
        return choose_engine(backend, gpu)
    except OutOfDate as outdated:
        packages = site_packages(outdated.engine.python.parents[1])
        if packages is None or running_project().unmet_requirements(packages):
            raise
        return outdated.engine


def _log_file() -> Path:
    return data_folder() / "captioning" / "jobs.log"


def _open_log() -> IO[bytes]:
    path = _log_file()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_long = path.exists() and path.stat().st_size > _LONGEST_LOG
        return path.open("wb" if is_long else "ab")
    except OSError as error:
        raise WriteFailed(path, error) from error
