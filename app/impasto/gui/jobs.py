"""Slow work happens on other threads. They only fill a queue, which the Tk thread empties."""

import gc
import queue
import sys
import threading
import time
import tkinter as tk
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from impasto.gui.faults import explained
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter

T = TypeVar("T")
OnProgress = Callable[[str, int, int | None], None]

_POLL_MS = 15
_SECONDS_PER_POLL = 0.03
_SECONDS_BETWEEN_REPORTS = 0.1


class Cancelled(BaseException):
    """No `except Exception` on the way out may swallow it."""


@dataclass(eq=False)
class Job:
    """Also the `Reporter` that its work is given."""

    owner: tk.Misc
    post: Callable[["Job", Callable[[], None]], None]
    on_progress: OnProgress | None
    on_notice: Callable[[str], None] | None
    must_finish: bool
    thread: threading.Thread = field(init=False)
    is_cancelled: bool = False
    is_over: bool = False
    failure: ImpastoError | None = None
    _reported: tuple[str, float] = field(default=("", 0))

    def cancel(self) -> None:
        """None of its callbacks is called from now on, and it ends at its next report."""
        self.is_cancelled = True

    @property
    def is_going(self) -> bool:
        return not (self.is_cancelled or self.is_over)

    def progress(self, stage: str, done: int = 0, total: int | None = None) -> None:
        if self.is_cancelled:
            raise Cancelled
        last_stage, then = self._reported
        is_due = stage != last_stage or time.monotonic() - then > _SECONDS_BETWEEN_REPORTS
        if is_due and (show := self.on_progress):
            self._reported = stage, time.monotonic()
            self.post(self, lambda: show(stage, done, total))

    def notice(self, message: str) -> None:
        if show := self.on_notice:
            self.post(self, lambda: show(message))


class Jobs:
    def __init__(self, root: tk.Misc, complain: Callable[[BaseException], None]) -> None:
        self._root, self._complain = root, complain
        self._calls: queue.SimpleQueue[tuple[Job, Callable[[], None] | None]] = queue.SimpleQueue()
        self._open: set[Job] = set()
        self._is_polling = False
        # Each call into Tk gives up the interpreter's lock, and must get it back soon.
        sys.setswitchinterval(0.0002)
        # A collection on another thread could free a Tk picture, and so call Tk from there.
        gc.freeze()
        gc.disable()

    def run(
        self,
        owner: tk.Misc,
        work: Callable[[Reporter], T],
        done: Callable[[T], Any],
        *,
        failed: Callable[[ImpastoError], Any] | None = None,
        progress: OnProgress | None = None,
        notice: Callable[[str], None] | None = None,
        must_finish: bool = False,
    ) -> Job:
        """The callbacks run on the Tk thread, and only while `owner` exists.

        Work that `must_finish` goes on without its owner, and the program waits for it.
        If it then fails, the window says so.
        """
        job = Job(
            owner, lambda job, call: self._calls.put((job, call)), progress, notice, must_finish
        )

        def conclude(outcome: Callable[[], Any]) -> None:
            def call() -> None:
                job.is_over = True
                outcome()

            job.post(job, call)

        def attempt() -> None:
            try:
                result = work(job)
                conclude(lambda: done(result))
            except Cancelled:
                pass
            except Exception as error:
                job.failure = problem = explained(error)
                conclude(lambda: (failed or self._complain)(problem))
            finally:
                self._calls.put((job, None))

        self._open.add(job)
        job.thread = threading.Thread(target=attempt, daemon=True)
        job.thread.start()
        self._poll_soon()
        return job

    def to_wait_for(self) -> list[Job]:
        return [job for job in self._open if job.must_finish and job.is_going]

    def finish(self) -> None:
        """The window is gone."""
        for job in self._open:
            if not job.must_finish:
                job.cancel()
        for job in self._open:
            if job.must_finish:
                job.thread.join()

    def collect_garbage(self) -> None:
        young, middle, old = gc.get_count()
        if young > 2000:
            gc.collect(2 if old > 50 else 1 if middle > 10 else 0)

    def _poll_soon(self) -> None:
        if self._open and not self._is_polling:
            self._is_polling = True
            self._root.after(_POLL_MS, self._poll)

    def _poll(self) -> None:
        # First, because a callback may wait in a dialog.
        self._is_polling = False
        self._poll_soon()
        deadline = time.monotonic() + _SECONDS_PER_POLL
        while not self._calls.empty() and time.monotonic() < deadline:
            job, call = self._calls.get()
            if call is None:
                is_untold = job.must_finish and job.is_going
                job.is_over = True
                self._open.discard(job)
                if is_untold and job.failure:
                    self._complain(job.failure)
            elif not job.is_cancelled and job.owner.winfo_exists():
                call()
            elif not job.must_finish:
                job.cancel()
