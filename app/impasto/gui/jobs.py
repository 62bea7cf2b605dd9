"""Background jobs and timers, whose callbacks run on the Tk thread."""

import contextlib
import gc
import queue
import sys
import threading
import time
import tkinter as tk
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeVar

from impasto_system.errors import ImpastoError
from impasto_system.home import data_folder
from impasto_system.progress import Cancelled, Reporter, Throttle

T = TypeVar("T")

_POLL_MS = 15
_SECONDS_PER_POLL = 0.03
_SECONDS_BETWEEN_REPORTS = 0.1
_SECONDS_TO_STOP = 0.3
_LARGEST_LOG_BYTES = 2**20


def explained(error: BaseException) -> ImpastoError:
    """Wrap an unexpected exception in an ImpastoError, and log its traceback."""
    if isinstance(error, ImpastoError):
        return error
    log = data_folder() / "window.log"
    with contextlib.suppress(OSError):
        log.parent.mkdir(parents=True, exist_ok=True)
        mode = "w" if log.exists() and log.stat().st_size > _LARGEST_LOG_BYTES else "a"
        with log.open(mode, encoding="utf-8", errors="replace") as file:
            print(time.strftime("--- %Y-%m-%d %H:%M:%S"), file=file)
            traceback.print_exception(error, file=file)
    summary = (str(error).strip().splitlines() or [type(error).__name__])[-1][:200].rstrip(".")
    return ImpastoError(
        f"Something went wrong in the window: {summary}.",
        f"Your runs are not affected. If it happens again, please report it with {log}.",
    )


@dataclass(eq=False, kw_only=True)
class Job:
    """A background job. It is also the `Reporter` that its work function receives."""

    owner: tk.Misc
    post: Callable[["Job", Callable[[], Any]], None]
    on_progress: Callable[[str, int, int | None], None] | None
    on_notice: Callable[[str], None] | None
    must_finish: bool
    thread: threading.Thread = field(init=False)
    is_cancelled: bool = False
    is_over: bool = False
    failure: ImpastoError | None = None
    _throttle: Throttle = field(default_factory=partial(Throttle, _SECONDS_BETWEEN_REPORTS))

    def cancel(self) -> None:
        """Suppress the job's callbacks, and stop its work at the next progress report."""
        self.is_cancelled = True

    @property
    def is_running(self) -> bool:
        return not (self.is_cancelled or self.is_over)

    def progress(self, stage: str, done: int = 0, total: int | None = None) -> None:
        if self.is_cancelled:
            raise Cancelled
        if self.on_progress and self._throttle.is_due(stage, done, total):
            self.post(self, partial(self.on_progress, stage, done, total))

    def notice(self, message: str) -> None:
        if self.on_notice:
            self.post(self, partial(self.on_notice, message))


class Jobs:
    """Runs jobs on threads, which never call Tk: they queue callbacks for the Tk thread."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Job, Callable[[], Any] | None]] = queue.SimpleQueue()
        self._open: set[Job] = set()

    def serve(self, root: tk.Misc, show_error: Callable[[ImpastoError], None]) -> None:
        """Deliver callbacks in the loop of `root`, and unhandled failures to `show_error`."""
        self._timer, self._complain = Timer(root, self._poll), show_error
        # Each call into Tk releases the GIL, and a short interval gets it back quickly.
        sys.setswitchinterval(0.0002)
        # Garbage collection on another thread could free a PhotoImage, and so call Tk there.
        gc.freeze()
        gc.disable()

    def run(
        self,
        owner: tk.Misc,
        work: Callable[[Reporter], T],
        done: Callable[[T], Any] = lambda _: None,
        *,
        failed: Callable[[ImpastoError], Any] | None = None,
        progress: Callable[[str, int, int | None], None] | None = None,
        notice: Callable[[str], None] | None = None,
        must_finish: bool = False,
    ) -> Job:
        """Start `work` on a thread. The callbacks run on the Tk thread, while `owner` exists.

        A `must_finish` job outlives its owner, and the program waits for it before exiting.
        If it fails after its owner is gone, the window still shows the error.
        """

        def conclude(callback: Callable[[Any], Any], outcome: object) -> None:
            job.is_over = True
            callback(outcome)

        def attempt() -> None:
            try:
                job.post(job, partial(conclude, done, work(job)))
            except Cancelled:
                pass
            except Exception as error:
                job.failure = explained(error)
                job.post(job, partial(conclude, failed or self._complain, job.failure))
            finally:
                self._calls.put((job, None))

        job = Job(
            owner=owner,
            post=lambda job, call: self._calls.put((job, call)),
            on_progress=progress,
            on_notice=notice,
            must_finish=must_finish,
        )
        self._open.add(job)
        job.thread = threading.Thread(target=attempt, daemon=True)
        job.thread.start()
        self._timer.ensure(_POLL_MS)
        return job

    def to_wait_for(self) -> list[Job]:
        return [job for job in self._open if job.must_finish and job.is_running]

    def finish(self) -> bool:
        """Wait for the jobs that must finish, cancel the rest, and return whether all ended."""
        self.cancel_optional()
        deadline = time.monotonic() + _SECONDS_TO_STOP
        for job in self._open:
            job.thread.join(None if job.must_finish else max(0, deadline - time.monotonic()))
        return not any(job.thread.is_alive() for job in self._open)

    def cancel_optional(self) -> None:
        """Cancel every job that need not finish."""
        for job in self._open:
            if not job.must_finish:
                job.cancel()

    def collect_garbage(self) -> None:
        """Collect garbage on the Tk thread, since `serve` disables automatic collection."""
        young, middle, old = gc.get_count()
        if young > 2000:
            gc.collect(2 if old > 50 else 1 if middle > 10 else 0)

    def _poll(self) -> None:
        # The next poll is scheduled first, because a callback may block in a dialog.
        if self._open:
            self._timer.ensure(_POLL_MS)
        deadline = time.monotonic() + _SECONDS_PER_POLL
        while not self._calls.empty() and time.monotonic() < deadline:
            job, call = self._calls.get()
            if call is None:
                is_untold = job.must_finish and job.is_running
                job.is_over = True
                self._open.discard(job)
                if is_untold and job.failure:
                    self._complain(job.failure)
            elif not job.is_cancelled and job.owner.winfo_exists():
                call()
            elif not job.must_finish:
                job.cancel()


jobs = Jobs()


class SingleJob:
    """Runs one job at a time for a widget: a new one cancels the one before."""

    def __init__(self, owner: tk.Misc) -> None:
        self._owner = owner
        self._job: Job | None = None

    @property
    def is_running(self) -> bool:
        return self._job is not None and self._job.is_running

    def run(
        self, work: Callable[[Reporter], T], done: Callable[[T], Any] = lambda _: None, **more: Any
    ) -> None:
        """Start `work`, with the options of `Jobs.run`."""
        self.cancel()
        self._job = jobs.run(self._owner, work, done, **more)

    def cancel(self) -> None:
        if self._job and self._job.is_running:
            self._job.cancel()

    def join(self) -> None:
        if self._job:
            self._job.thread.join()


class Timer:
    """Calls `action` once after a delay in milliseconds, unless its owner is gone by then."""

    def __init__(self, owner: tk.Misc, action: Callable[[], Any]) -> None:
        self._owner, self._action, self._root = owner, action, owner.nametowidget(".")
        self._id: str | None = None

    @property
    def is_running(self) -> bool:
        return self._id is not None

    def restart(self, delay: int) -> None:
        self.cancel()
        self.ensure(delay)

    def ensure(self, delay: int | Literal["idle"]) -> None:
        """Start the timer, unless it is already running."""
        self._id = self._id or self._root.after(delay, self._fire)

    def cancel(self) -> None:
        if self._id:
            self._root.after_cancel(self._id)
        self._id = None

    def _fire(self) -> None:
        self._id = None
        if self._owner.winfo_exists():
            self._action()
