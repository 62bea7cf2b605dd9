"""Starts a machine's ranks, makes sure that they all exit, and reports why they did.

A rank that hits OOM may leave the others waiting inside a collective, which nothing can safely
interrupt. So a retry with a leaner memory plan starts new processes.
"""

import contextlib
import math
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, PlainSerializer, TypeAdapter

from impasto.runs.events import Ended
from impasto.runs.folder import RunFolder
from impasto.runs.processes.crash import last_log
from impasto.runs.processes.ranks import EngineFinder, Rank, find_ranks
from impasto.settings.overrides import Overrides, build_settings
from impasto_backends.diagnosis import diagnose, learn_from_failure
from impasto_system.children import PYTHON_OUTPUT, start_child
from impasto_system.errors import ImpastoError
from impasto_system.files import write_atomically
from impasto_system.progress import Reporter

# How long a rank gets to save and exit once the run is over.
GRACE_SECONDS = 30
# Sent as text, since JSON has no infinity.
_Gib = Annotated[float, PlainSerializer(str)]


class Limits(BaseModel):
    """Limits on the memory plan, learned from earlier failed attempts."""

    vram_gib: _Gib = math.inf
    pin_gib: _Gib = math.inf
    compile: bool = True
    graphs: bool = True


class Retry(BaseModel):
    """A request for another attempt, within `limits`."""

    reason: str
    limits: Limits


AttemptResult = Ended | Retry
_RESULTS: TypeAdapter[AttemptResult] = TypeAdapter(AttemptResult)


class Attempt(BaseModel):
    """A rank's command-line argument, passed as JSON."""

    rank: Rank
    run: Path
    owner: int | None
    number: int
    limits: Limits
    # A temporary folder for the local ranks' rendezvous and result files.
    folder: Path

    @property
    def result_file(self) -> Path:
        return self.folder / f"result-{self.rank.number}.json"

    def write_result(self, result: AttemptResult) -> None:
        write_atomically(self.result_file, _RESULTS.dump_json(result), durable=False)

    def read_result(self) -> AttemptResult:
        return _RESULTS.validate_json(self.result_file.read_bytes())


def supervise(
    python: Path,
    run: RunFolder,
    ranks: Sequence[Rank],
    owner: int | None,
    reporter: Reporter,
    take_pause: Callable[[], bool],
) -> Ended:
    """Run attempts until one ends the run, and raise its error if it failed.

    `take_pause` says whether a pause was asked for since it was last called.
    """
    number, limits = 0, Limits()
    while True:
        with tempfile.TemporaryDirectory(prefix="impasto-ranks-") as name:
            attempt = partial(Attempt, run=run.path, owner=owner, number=number, limits=limits)
            attempts = [attempt(rank=rank, folder=Path(name)) for rank in ranks]
            result = _result_of(run, attempts, _run_ranks(python, attempts, take_pause))
        if isinstance(result, Ended):
            return result
        reporter.notice(result.reason)
        number, limits = number + 1, result.limits


def follow_under_torchrun(
    run: RunFolder, overrides: Overrides, find: EngineFinder, reporter: Reporter
) -> None:
    """Run a torchrun rank other than 0. It reads only `device` here; rank 0 sends the rest."""
    device = build_settings({"device": overrides.get("device", {})}).device
    with contextlib.suppress(ImpastoError):
        device = device.model_copy(
            update={"backend": device.backend or run.settings().device.backend}
        )
    engine, ranks = find_ranks(device, find)
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: signals.append(received))
    supervise(engine.python, run, ranks, None, reporter, lambda: bool(signals and signals.pop()))


def _run_ranks(
    python: Path, attempts: Sequence[Attempt], take_pause: Callable[[], bool]
) -> list[int | None]:
    """Run the ranks, and return their exit codes: None for one that had to be killed."""
    with contextlib.ExitStack() as stack:
        processes = []
        for attempt in attempts:
            processes.append(stack.enter_context(_spawn(python, attempt)))
            stack.callback(processes[-1].kill)
        while all(process.poll() is None for process in processes):
            if take_pause():
                processes[0].terminate()
            time.sleep(0.05)
        # Connected ranks know that one has exited, and save. Unconnected ones would wait forever.
        for process in processes:
            process.terminate()
        deadline = time.monotonic() + GRACE_SECONDS + 5
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
        return [process.poll() for process in processes]


def _spawn(python: Path, attempt: Attempt) -> subprocess.Popen[bytes]:
    variables = dict(PYTHON_OUTPUT)
    if "OMP_NUM_THREADS" not in os.environ:
        threads = max(1, (os.cpu_count() or 1) // attempt.rank.local_count)
        variables["OMP_NUM_THREADS"] = str(threads)
    return start_child(
        [python, "-P", "-m", "impasto.engine.distributed", attempt.model_dump_json()],
        # A rank exits when this pipe closes, so none outlives a supervisor that is killed.
        stdin=subprocess.PIPE,
        environ=os.environ | variables,
        detached=True,
    )


def _result_of(
    run: RunFolder, attempts: Sequence[Attempt], codes: Sequence[int | None]
) -> AttemptResult:
    """Return the first rank's result. Raise the error of any that died or failed."""
    results = []
    for attempt, code in zip(attempts, codes, strict=True):
        if attempt.result_file.exists():
            results.append(attempt.read_result())
        elif code not in (None, -signal.SIGTERM):
            raise _explain_death(run, attempt.rank, code)
    for result in results:
        if isinstance(result, Ended) and result.outcome == "failed":
            raise result.error
    return results[0] if results else Ended(outcome="paused")


def _explain_death(run: RunFolder, rank: Rank, code: int | None) -> ImpastoError:
    log = last_log(run)
    with contextlib.suppress(ImpastoError):
        learn_from_failure(log, code)
    cause = f"{rank} ended unexpectedly with exit code {code}."
    if known := diagnose(log, code):
        return ImpastoError(f"{cause} {known.cause}", known.advice, *known.actions)
    return ImpastoError(cause, f"Its last lines are in {log_of(run, rank)}.")


def log_of(run: RunFolder, rank: Rank) -> str:
    return "torchrun's output" if rank.under_torchrun and rank.number else str(run.log)
