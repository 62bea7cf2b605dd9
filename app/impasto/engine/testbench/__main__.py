"""The test bench's process. It holds the device until it is idle or a run wants it."""

import contextlib
import os
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from wakepy import keep

from impasto.engine import process
from impasto.engine.imports import import_libraries
from impasto.machine.folder_users import using_folders
from impasto.runs.processes import queue
from impasto.runs.testbench.client import log_file
from impasto.runs.testbench.grid import Column
from impasto_backends.activation import activate
from impasto_system.errors import ImpastoError
from impasto_system.progress import Cancelled
from impasto_system.worker import Caller, serve

IDLE_SECONDS = 600
_POLL_SECONDS = 0.5


@dataclass
class _Stoppable:
    """A reporter whose `progress` is also where a request to stop is taken."""

    caller: Caller
    stop_file: Path

    def progress(self, stage: str, done: int = 0, total: int | None = None) -> None:
        if self.stop_file.exists():
            raise Cancelled
        self.caller.progress(stage, done, total)

    def notice(self, message: str) -> None:
        self.caller.notice(message)


class _Server:
    def __init__(self) -> None:
        self._busy, self._last_used = threading.Lock(), time.monotonic()
        self._held = contextlib.ExitStack()

    def start(self, backend: str, gpu: int | None, device: str, caller: Caller) -> None:
        """Wait for the device, which this process then holds until it ends."""

        def while_waiting(_ahead: int) -> None:
            caller.progress("Waiting for the card, which is in use")

        activate(backend, gpu)
        self._held.enter_context(queue.borrow_device(device, while_waiting))
        self._held.enter_context(using_folders("bench"))
        import_libraries(caller)
        from impasto.engine.testbench.session import Session

        self._device, self._session = device, Session(backend, gpu)

    def draw(self, order: list[dict[str, Any]], stop_file: str, caller: Caller) -> None:
        with self._busy, keep.running(on_fail="pass"):
            try:
                self._session.draw(
                    list(map(Column.model_validate, order)),
                    _Stoppable(caller, Path(stop_file)),
                    lambda file: caller.tell("drawn", file),
                )
            except ImpastoError:
                raise
            except Exception as error:
                traceback.print_exc()
                self._session.unload()
                raise process.explain(error, log_file()) from error
            finally:
                self._last_used = time.monotonic()
                # Only now, so that a bench that has waited for its turn gets to use it.
                threading.Thread(target=self._watch, args=[self._last_used], daemon=True).start()

    def _watch(self, since: float) -> None:
        """End the process if it is not used again before it is idle or the device is wanted."""
        while True:
            time.sleep(_POLL_SECONDS)
            with self._busy:
                if self._last_used != since:
                    return
                if time.monotonic() - since > IDLE_SECONDS or queue.is_wanted(self._device):
                    _leave()


def _leave() -> NoReturn:
    process.finish_gpu_work()
    # Leaving at once frees the locks and the GPU together, and skips a slow teardown.
    os._exit(0)


if __name__ == "__main__":
    process.set_up_process()
    server = _Server()
    serve(start=server.start, draw=server.draw)
    _leave()
