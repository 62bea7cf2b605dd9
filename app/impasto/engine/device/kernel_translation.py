"""Shows a backend's compiling as progress, so that a stage that waits for it never looks stuck.

ZLUDA translates each kernel at its first use. The only sign is a line on the engine's output.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import BinaryIO

from impasto.engine.link import RunLink
from impasto.machine.probe import COMPILE_SIGN, COMPILE_STAGE
from impasto.runs import events
from impasto_backends.policy import Policy

_SECONDS_BETWEEN_LOOKS = 0.5


@contextlib.contextmanager
def reporting_compiles(link: RunLink, policy: Policy) -> Iterator[None]:
    if not policy.compiles_on_first_use:
        yield
        return
    with link.run.log.open("rb") as log:
        # Skip what earlier engines logged.
        log.seek(0, os.SEEK_END)
        done = threading.Event()
        watcher = threading.Thread(target=_watch, args=(log, link, done), daemon=True)
        watcher.start()
        try:
            yield
        finally:
            # Progress after the run's last event would make it look alive again.
            done.set()
            watcher.join()


def _watch(log: BinaryIO, link: RunLink, done: threading.Event) -> None:
    compiled, unfinished = 0, b""
    while not done.wait(_SECONDS_BETWEEN_LOOKS):
        lines, _, unfinished = (unfinished + log.read()).rpartition(b"\n")
        if new := lines.count(COMPILE_SIGN.encode()):
            compiled += new
            # Not `link.progress`, which would raise a pause in this thread.
            link.emit(events.Progress(stage=COMPILE_STAGE, done=compiled))
