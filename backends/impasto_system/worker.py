"""Calls functions in a child process, so that a crash or a hang cannot take the parent down.

A message is a name and its arguments. The parent sends a call, and the child answers with any
number of reports and then a result or an error. The end of the child's input cancels its work, so
a child also stops when its parent dies.
"""

import contextlib
import faulthandler
import json
import math
import multiprocessing
import os
import queue
import signal
import subprocess
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Protocol, Self

import psutil

from impasto_system.actions import action
from impasto_system.children import PYTHON_OUTPUT, Stream, start_child
from impasto_system.errors import ImpastoError, Refused
from impasto_system.progress import SILENT, Cancelled, Reporter, Throttle

_POLL_S = 0.1
_KILL_TIMEOUT_S = 10
# This byte marks messages, to tell them from whatever Python prints at startup. JSON escapes it.
_MARKER = b"\x1e"


class WorkerFailed(ImpastoError):
    """A call ended with neither a result nor an ImpastoError."""

    def __init__(self, cause: str, exit_code: int | None = None) -> None:
        super().__init__(cause, "Try again.")
        self.exit_code = exit_code


class WorkerHung(WorkerFailed):
    """The child was silent for too long."""


class WorkerBug(WorkerFailed):
    """The function raised something other than an ImpastoError."""

    def __init__(self, summary: str, traceback: str) -> None:
        super().__init__(f"It failed with {summary}.")
        self.traceback = traceback


class _Pipe(Protocol):
    def send(self, message: Sequence[Any], /) -> None: ...

    def recv(self) -> Any: ...

    def close(self) -> None: ...


class Worker:
    """The parent's end of a child process. It takes one call at a time."""

    def __init__(self, pid: int, wait: Callable[[], object], calls: _Pipe, replies: _Pipe) -> None:
        self.pid = pid
        self._calls = calls
        self._replies: queue.SimpleQueue[Sequence[Any]] = queue.SimpleQueue()
        self._last_heard = time.monotonic()
        self._lock = threading.Lock()
        self.takes_calls = True
        self._reader = threading.Thread(target=self._read, args=(replies, wait), daemon=True)
        self._reader.start()

    @classmethod
    def under(cls, python: Path, module: str, *, log: Stream, detached: bool) -> Self:
        """Run a module that calls `serve`, under a Python of any version. Values go as JSON."""
        try:
            process = start_child(
                [python, "-P", "-m", module],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                environ=os.environ | PYTHON_OUTPUT,
                detached=detached,
            )
        except OSError as error:
            cause = f"Could not start {python}: {error.strerror}."
            raise ImpastoError(cause, "", action("repair it", "setup")) from error
        assert process.stdin
        assert process.stdout
        return cls(process.pid, process.wait, _JsonPipe(process.stdin), _JsonPipe(process.stdout))

    @classmethod
    def spawned(cls, **functions: Callable[..., Any]) -> Self:
        """Serve `functions` from a copy of this program, even a bundle. Values are pickled."""
        context = multiprocessing.get_context("spawn")
        their_calls, calls = context.Pipe(duplex=False)
        replies, their_replies = context.Pipe(duplex=False)
        process = context.Process(
            target=_serve, args=(functions, their_calls, their_replies), daemon=True
        )
        with their_calls, their_replies:
            process.start()

        def wait() -> int | None:
            process.join()
            return process.exitcode

        assert process.pid
        return cls(process.pid, wait, calls, replies)

    def call(
        self,
        function: str,
        *arguments: object,
        reporter: Reporter = SILENT,
        timeout_s: float = math.inf,
        on_wait: Callable[[], None] = lambda: None,
    ) -> Any:
        """Call `function(*arguments, caller)` in the child, and return or raise its outcome.

        Raises WorkerFailed if the child dies, is silent for `timeout_s`, or raises anything but an
        ImpastoError, and Cancelled after `cancel`. `on_wait` runs ten times a second. If it or
        `reporter` raises, the worker is cancelled.
        """
        with contextlib.suppress(OSError, ValueError):  # A dead child is reported below.
            self._calls.send([function, *arguments])
        try:
            name, *values = self._await_end(reporter, timeout_s, on_wait)
        except BaseException:
            self.cancel()  # Otherwise its late reply would be taken for the next call's.
            raise
        if name == "return":
            return values[0]
        if name == "raise":
            raise values[0]
        if name == "bug":
            raise WorkerBug(*values)
        if name == "cancelled":
            raise Cancelled
        self._replies.put([name, *values])  # Later calls must also see that the child died.
        raise WorkerFailed(f"The process died with exit code {values[0]}.", values[0])

    def keep_waiting(self) -> None:
        """Restart the call's timeout."""
        self._last_heard = time.monotonic()

    def cancel(self) -> None:
        """Ask the child to end at its next report, and return at once."""
        with self._lock, contextlib.suppress(OSError):
            self.takes_calls = False
            self._calls.close()

    def close(self, patience_s: float = 0) -> None:
        """Cancel the child, and kill it if it has not ended in that time."""
        self.cancel()
        self._reader.join(patience_s)
        if self._reader.is_alive():
            with contextlib.suppress(psutil.Error):
                # On Windows an environment's python.exe only launches the real one.
                child = psutil.Process(self.pid)
                for process in (child, *child.children(recursive=True)):
                    process.kill()
            self._reader.join(_KILL_TIMEOUT_S)

    def _await_end(
        self, reporter: Reporter, timeout_s: float, on_wait: Callable[[], None]
    ) -> Sequence[Any]:
        self.keep_waiting()
        progress: list[Any] = []
        while time.monotonic() - self._last_heard < timeout_s:
            on_wait()
            try:
                name, *values = message = self._replies.get(timeout=_POLL_S)
            except queue.Empty:
                if progress:  # Repeat the last report, so the reporter can cancel a slow step.
                    reporter.progress(*progress)
                continue
            if name in ("return", "raise", "bug", "cancelled", "died"):
                return message
            self.keep_waiting()
            progress = values if name == "progress" else progress
            getattr(reporter, name)(*values)
        raise WorkerHung(f"It gave no answer in {timeout_s:g} s.")

    def _read(self, replies: _Pipe, wait: Callable[[], object]) -> None:
        try:
            _drain(replies, self._replies)
        finally:
            self.cancel()
            self._replies.put(["died", wait()])


class Caller:
    """The child's end of a call: a `Reporter` that reports to the parent's."""

    def __init__(self, replies: _Pipe, cancelled: threading.Event) -> None:
        self.cancelled = cancelled
        self._replies = replies
        self._throttle = Throttle(_POLL_S)
        self._unsent: tuple[Any, ...] = ()

    def progress(self, stage: str, done: int = 0, total: int | None = None) -> None:
        if self.cancelled.is_set():
            raise Cancelled
        self._unsent = stage, done, total
        if self._throttle.is_due(stage, done, total):
            self._flush()

    def notice(self, message: str) -> None:
        self.tell("notice", message)

    def tell(self, name: str, *values: object) -> None:
        """Call the method of that name on the parent's reporter."""
        self._flush()
        self._send(name, *values)

    def _flush(self) -> None:
        if progress := self._unsent:
            self._unsent = ()
            self._send("progress", *progress)

    def _send(self, *message: object) -> None:
        with contextlib.suppress(OSError):  # The parent has gone, which cancels the work.
            self._replies.send(message)


def serve(**functions: Callable[..., Any]) -> None:
    """Serve the calls of a parent's `Worker.under`, until the parent closes the pipe."""
    faulthandler.enable()
    # Messages move to private descriptors, because libraries print to stdout. On Windows, loading a
    # library can also hang while another thread is reading standard input.
    calls, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    _serve(functions, _JsonPipe(calls), _JsonPipe(replies))


def _serve(functions: Mapping[str, Callable[..., Any]], calls: _Pipe, replies: _Pipe) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    inbox: queue.SimpleQueue[Sequence[Any]] = queue.SimpleQueue()
    cancelled = threading.Event()

    def listen() -> None:
        try:
            _drain(calls, inbox)
        finally:
            cancelled.set()
            inbox.put(())

    threading.Thread(target=listen, daemon=True).start()
    for name, *arguments in iter(inbox.get, ()):
        caller = Caller(replies, cancelled)
        try:
            caller.tell("return", functions[name](*arguments, caller))
        except Cancelled:
            caller.tell("cancelled")
        except ImpastoError as error:
            caller.tell("raise", error)
        except Exception as error:
            traceback.print_exc()
            caller.tell("bug", summarize(error), traceback.format_exc())


def summarize(error: Exception) -> str:
    """Return an unforeseen error's type and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:500].rstrip('.')}"


def _drain(pipe: _Pipe, messages: queue.SimpleQueue[Sequence[Any]]) -> None:
    """Queue what comes through the pipe, until its other end is closed."""
    with contextlib.closing(pipe), contextlib.suppress(EOFError, OSError):
        while True:
            messages.put(pipe.recv())


class _JsonPipe:
    """A line of JSON for each message, followed by any `bytes` in it as they are."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def send(self, message: Sequence[Any], /) -> None:
        raw: list[bytes] = []

        def encode(value: Any) -> object:
            if isinstance(value, bytes):
                raw.append(value)
                return {"$bytes": len(value)}
            if isinstance(value, ImpastoError):
                actions = [(each.purpose, each.kind, *each.arguments) for each in value.actions]
                return {"$error": [isinstance(value, Refused), value.cause, value.advice, actions]}
            return os.fspath(value)

        line = _MARKER + json.dumps(message, default=encode).encode() + b"\n"
        self._stream.writelines([line, *raw])
        self._stream.flush()

    def recv(self) -> Any:
        for line in self._stream:
            _, marker, message = line.rpartition(_MARKER)
            if marker and line.endswith(b"\n"):  # A crash may have cut the line short.
                return json.loads(message, object_hook=self._decode)
        raise EOFError

    def close(self) -> None:
        self._stream.close()

    def _decode(self, value: dict[str, Any]) -> object:
        match value:
            case {"$bytes": length}:
                if len(raw := self._stream.read(length)) < length:
                    raise EOFError
                return raw
            case {"$error": [is_refusal, cause, advice, actions]}:
                kind = Refused if is_refusal else ImpastoError
                return kind(cause, advice, *(action(*each) for each in actions))
        return value
