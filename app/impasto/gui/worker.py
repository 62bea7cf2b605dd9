"""Runs the window's long work in another process.

A thread that works through 30,000 pictures holds the GIL, and every one of the
window's calls into Tk would have to wait for it.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import psutil

from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter
from impasto_system.worker import Worker, WorkerBug, WorkerFailed

T = TypeVar("T")


def call_in_worker(function: Callable[..., T], arguments: tuple[Any, ...], reporter: Reporter) -> T:
    """Run `function(*arguments, reporter)` in a worker. If `reporter` raises, cancel it."""
    worker = Worker.spawned(run=function)
    with contextlib.suppress(psutil.Error):
        psutil.Process(worker.pid).nice(getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 5))
    try:
        return cast(T, worker.call("run", *arguments, reporter=reporter))
    except WorkerBug as bug:
        raise RuntimeError(bug.traceback) from None
    except WorkerFailed as error:
        raise ImpastoError(
            "The process that was reading your files ended unexpectedly.",
            "Try again. If it repeats, a damaged picture or too little memory is likely.",
        ) from error
    finally:
        worker.cancel()
