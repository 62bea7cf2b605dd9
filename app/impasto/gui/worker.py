"""Calls a function in another process.

A thread that works through 30,000 pictures holds the interpreter's lock, and every one of the
window's calls into Tk would have to wait for it.
"""

import contextlib
import multiprocessing
import signal
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import psutil

from impasto.settings.overrides import BadSetting
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter

T = TypeVar("T")
_SECONDS_BETWEEN_REPORTS = 0.1


def call_in_worker(function: Callable[..., T], arguments: tuple[Any, ...], reporter: Reporter) -> T:
    """`function(*arguments, reporter)`. If the reporter raises, it ends at its next report."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(function, arguments, theirs), daemon=True)
    process.start()
    theirs.close()
    threading.Thread(target=process.join, daemon=True).start()
    with ours:
        while True:
            try:
                kind, *content = ours.recv()
            except EOFError:
                raise ImpastoError(
                    "The process that was reading your files ended unexpectedly.",
                    "Try again. If it repeats, a damaged picture or too little memory is likely.",
                ) from None
            if kind == "result":
                result: T = content[0]
                return result
            if kind == "bug":
                raise RuntimeError(content[0])
            if kind == "error":
                raise BadSetting(*content) if content[0] else ImpastoError(*content[1:])
            getattr(reporter, kind)(*content)


class _Relay:
    def __init__(self, pipe: Any) -> None:
        self._pipe, self._sent = pipe, 0.0

    def progress(self, stage: str, done: int = 0, total: int | None = None) -> None:
        if time.monotonic() - self._sent > _SECONDS_BETWEEN_REPORTS:
            self._sent = time.monotonic()
            self._send("progress", stage, done, total)

    def notice(self, message: str) -> None:
        self._send("notice", message)

    def _send(self, *message: object) -> None:
        try:
            self._pipe.send(message)
        except OSError:
            raise SystemExit from None


def _serve(function: Callable[..., Any], arguments: tuple[Any, ...], pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the window's to handle.
    with contextlib.suppress(psutil.Error):
        psutil.Process().nice(getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 5))
    message: tuple[Any, ...]
    try:
        message = "result", function(*arguments, _Relay(pipe))
    except ImpastoError as error:
        message = "error", getattr(error, "key", ""), error.cause, error.remedy
    except Exception:
        message = "bug", traceback.format_exc()
    with contextlib.suppress(OSError):
        pipe.send(message)
