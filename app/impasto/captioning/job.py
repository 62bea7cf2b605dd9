"""Starts a caption or mask job in a worker, and follows it without ever blocking.

This module is light: it loads neither onnxruntime nor a model.
"""

import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Literal, NamedTuple

from impasto.captioning.choosing import Offer, best_offer, offer_named, offers, usable_vram_gib
from impasto.captioning.destination import Destination
from impasto.captioning.instructions import form_for
from impasto.captioning.request import Assignment, CaptionRequest, Request
from impasto.captioning.routing import CPU
from impasto.machine.folder_users import using_folders
from impasto.runs.processes import queue
from impasto_installers.engines import Engine, NotSetUp, OutOfDate, choose_engine
from impasto_installers.project import running_project
from impasto_installers.uv import site_packages
from impasto_system.actions import action
from impasto_system.errors import ImpastoError, Refused
from impasto_system.files import WriteFailed
from impasto_system.home import data_folder
from impasto_system.progress import Cancelled
from impasto_system.worker import Worker, WorkerFailed, summarize

# A cancelled job is killed after this long. Every write is atomic, so that is safe.
_GRACE_SECONDS = 10
_LONGEST_LOG = 2**20


@dataclass
class Status:
    """A job's progress so far. The lists only grow. Pictures are named as in `Item.name`."""

    stage: str = "Starting"
    done: int = 0
    total: int | None = None
    # Where the model runs and why, once the model is loaded. Also listed in `notices`.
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
        self.status, self.provider, self.is_loading = Status(), CPU, False

    def progress(self, stage: str, done: int = 0, total: int | None = None) -> None:
        self.status = replace(self.status, stage=stage, done=done, total=total)

    def notice(self, message: str) -> None:
        self.status.notices.append(message)

    def loading(self, is_loading: bool) -> None:
        self.is_loading = is_loading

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


class JobPlan(NamedTuple):
    # Its Python runs the job.
    engine: Engine
    # Any reason not to use its GPU.
    cpu_because: str | None
    # The model that writes sentences, unless a server does.
    offer: Offer | None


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
                self._run(plan_job(self.request))
        except Cancelled:
            recorder.status = replace(recorder.status, outcome="cancelled")
        except Exception as error:  # Whoever polls must hear of the end, whatever it is.
            if not isinstance(error, ImpastoError):
                error = ImpastoError(f"The job failed with {summarize(error)}.", "Try again.")
            recorder.status = replace(recorder.status, outcome="failed", error=error)
        else:
            recorder.status = replace(recorder.status, outcome="finished")
        self._ended.set()

    def _run(self, plan: JobPlan) -> None:
        recorder, offer = self._recorder, plan.offer
        if offer and offer.is_small and not self.request.model:
            recorder.notice(
                f"Using {offer.title}. Qwen3-VL writes better captions, given the card."
            )
        try:
            self._call_worker(plan)
        except WorkerFailed as failure:
            if self._cancelled.is_set():
                raise Cancelled from failure
            if recorder.provider == CPU or failure.exit_code is None:
                raise ImpastoError(
                    f"The job ended unexpectedly. {failure.cause}",
                    "Try again: it goes on where it stopped.",
                    action("see its last lines", "log", log_file()),
                ) from failure
            # A GPU driver can crash the whole process.
            self._run_on_cpu(plan.engine, f"{recorder.provider} crashed")
        except ImpastoError as error:
            is_our_choice = offer and not (offer.is_small or self.request.model)
            is_cards_fault = recorder.provider != CPU and not isinstance(error, Refused)
            # A download that broke off can go on, which beats a folder of poorer captions.
            broke_off = recorder.status.stage.startswith("Downloading") and recorder.status.done
            did_not_start = recorder.is_loading and not broke_off
            if not (offer and did_not_start and (is_our_choice or is_cards_fault)):
                raise
            recorder.notice(error.cause)
            self._run_on_cpu(plan.engine, f"{offer.title} did not start on the card")

    def _run_on_cpu(self, engine: Engine, because: str) -> None:
        recorder = self._recorder
        recorder.provider, recorder.is_loading = CPU, False
        recorder.status.kept = -len(recorder.status.written)  # The retry counts these as kept.
        self._run(JobPlan(engine, because, _offer_for(self.request, 0)))

    def _call_worker(self, plan: JobPlan) -> None:
        def pass_on_cancel() -> None:
            if self._cancelled.is_set():
                worker.close(_GRACE_SECONDS)

        (engine, cpu_because, offer), request = plan, self.request
        needs_torch = offer and offer.library == "transformers"
        module = "impasto.engine.captioning" if needs_torch else "impasto.captioning"
        with _open_log() as log:
            # Detach, so that Ctrl-C reaches the worker only as a request to stop.
            worker = Worker.under(engine.python, module, log=log, detached=True)
        fields = request.model_dump() | {"backend": engine.backend, "gpu": engine.gpu}
        key = request.key if isinstance(request, CaptionRequest) else None
        assignment = Assignment(
            model=offer.name if offer else request.model,
            title=offer.title if offer else "",
            device=engine.device_key,
            cpu_because=cpu_because,
            key=key.get_secret_value() if key else None,
        )
        arguments = request.kind, fields, assignment._asdict()
        try:
            worker.call("run", *arguments, reporter=self._recorder, on_wait=pass_on_cancel)
        finally:
            worker.close(_GRACE_SECONDS)


def start_job(request: Request) -> Job:
    """Start a job and return at once. All errors, even a missing folder, come through `poll`."""
    return Job(request)


def plan_job(request: Request) -> JobPlan:
    """Decide which model runs, and where. No weights are downloaded, and no picture is sent."""
    if isinstance(request, CaptionRequest):
        form_for(request.base_model)  # A wrong name is refused before any download.
        if request.server is not None:
            Destination.of(request.server, request.model).require_consent(request.may_upload)
    engine, cpu_because = _choose(request)
    has_card = engine.backend != "cpu" and not cpu_because
    is_busy = has_card and any(place.device == engine.device_key for place in queue.places())
    offer = _offer_for(request, usable_vram_gib(engine) if has_card and not is_busy else 0)
    # Only a model that transformers runs is worth waiting for the card.
    if is_busy and not (offer and offer.library == "transformers"):
        cpu_because = f"a run is training on the {engine.device_name}"
    return JobPlan(engine, cpu_because, offer)


def _offer_for(request: Request, vram_gib: float) -> Offer | None:
    if not isinstance(request, CaptionRequest) or request.kind != "prose" or request.server:
        return None
    room = 0 if request.library == "onnxruntime" else vram_gib
    name = request.model or best_offer(offers(request.base_model), room).name
    offer = offer_named(name, request.library)
    if request.library not in (None, offer.library):
        raise Refused(f"{offer.title} runs only on {offer.library}.", "Name no library.")
    return offer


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
    return engine, "you asked for it" if request.cpu else None


def _usable_engine(backend: str | None, gpu: int | None) -> Engine:
    """Choose an engine, even an outdated one if it meets the requirements. A run will update it."""
    try:
        return choose_engine(backend, gpu)
    except OutOfDate as outdated:
        packages = site_packages(outdated.engine.python.parents[1])
        if packages is None or running_project().unmet_requirements(packages):
            raise
        return outdated.engine


def log_file() -> Path:
    return data_folder() / "captioning" / "jobs.log"


def _open_log() -> IO[bytes]:
    path = log_file()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_long = path.exists() and path.stat().st_size > _LONGEST_LOG
        return path.open("wb" if is_long else "ab")
    except OSError as error:
        raise WriteFailed(path, error) from error
