"""Starts a machine's ranks, sees to it that they all end, and says why they did.

A rank that runs out of memory may leave the others waiting inside a collective, which nothing can
safely interrupt. So a leaner plan begins with new processes.
"""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from impasto.runs.events import Outcome
from impasto.runs.folder import RunFolder
from impasto.runs.processes.crash import last_log
from impasto.runs.processes.ranks import EngineFinder, Rank, find_ranks
from impasto.settings.overrides import Overrides, build_settings
from impasto_backends.diagnosis import diagnose, learn_from_failure
from impasto_system.children import PYTHON_OUTPUT, start_child
from impasto_system.errors import ImpastoError, Refused
from impasto_system.progress import Reporter

# What a rank has, once the run is over, to save and to leave.
GRACE_SECONDS = 30


class Limits(BaseModel):
    """What earlier attempts have shown the cards to lack."""

    vram_gib: float | None = None
    compile: bool = True
    graphs: bool = True
    pin_gib: float | None = None


class AttemptResult(BaseModel):
    """How an attempt ended. `again` asks for another, within `limits`."""

    outcome: Outcome | Literal["again"]
    cause: str = ""
    remedy: str = ""
    refused: bool = False
    limits: Limits = Limits()
    peak_gib: float | None = None

    def raise_failure(self) -> None:
        if self.outcome == "failed":
            raise (Refused if self.refused else ImpastoError)(self.cause, self.remedy)


class Attempt(BaseModel):
    """A rank's one argument."""

    rank: Rank
    run: Path
    owner: int | None
    number: int
    limits: Limits
    # Where the ranks of one machine meet, and leave their verdicts.
    folder: Path

    @property
    def verdict_file(self) -> Path:
        return self.folder / f"verdict-{self.rank.number}.json"


def supervise(
    python: Path,
    run: RunFolder,
    ranks: Sequence[Rank],
    owner: int | None,
    reporter: Reporter,
    take_pause: Callable[[], bool],
) -> AttemptResult:
    """`take_pause` says whether a pause was asked for since it was last called."""
    number, limits = 0, Limits()
    while True:
        with tempfile.TemporaryDirectory(prefix="impasto-ranks-") as name:
            attempts = [
                Attempt(
                    rank=rank,
                    run=run.path,
                    owner=owner,
                    number=number,
                    limits=limits,
                    folder=Path(name),
                )
                for rank in ranks
            ]
            verdict = _judge(run, attempts, _run_ranks(python, attempts, take_pause))
        if verdict.outcome != "again":
            return verdict
        reporter.notice(verdict.cause)
        number, limits = number + 1, verdict.limits


def follow_under_torchrun(
    run: RunFolder, layer: Overrides, find: EngineFinder, reporter: Reporter
) -> None:
    """Any rank but the first. It is sent the settings, and takes only its device from `layer`."""
    device = build_settings({"device": layer.get("device", {})}).device
    with contextlib.suppress(ImpastoError):
        device = device.model_copy(
            update={"backend": device.backend or run.settings().device.backend}
        )
    engine, ranks = find_ranks(device, find)
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: signals.append(received))
    supervise(
        engine.python, run, ranks, None, reporter, lambda: bool(signals and signals.pop())
    ).raise_failure()


def _run_ranks(
    python: Path, attempts: Sequence[Attempt], take_pause: Callable[[], bool]
) -> list[int | None]:
    """Their exit codes; None for one that had to be killed."""
    with contextlib.ExitStack() as stack:
        processes = []
        for attempt in attempts:
            processes.append(stack.enter_context(_spawn(python, attempt)))
            stack.callback(processes[-1].kill)
        while all(process.poll() is None for process in processes):
            if take_pause():
                processes[0].terminate()
            time.sleep(0.05)
        # Those that have met know of it already, and go on to save. The others would wait for ever.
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
        # A rank leaves when this pipe closes, so none outlives a supervisor that is killed.
        stdin=subprocess.PIPE,
        environ=os.environ | variables,
        apart=True,
    )


def _judge(
    run: RunFolder, attempts: Sequence[Attempt], codes: Sequence[int | None]
) -> AttemptResult:
    verdicts = []
    for attempt, code in zip(attempts, codes, strict=True):
        if attempt.verdict_file.exists():
            verdicts.append(AttemptResult.model_validate_json(attempt.verdict_file.read_bytes()))
        elif code not in (None, -signal.SIGTERM):
            return _died(run, attempt.rank, code)
    failures = [verdict for verdict in verdicts if verdict.outcome == "failed"]
    return next(iter(failures or verdicts), AttemptResult(outcome="paused"))


def _died(run: RunFolder, rank: Rank, code: int | None) -> AttemptResult:
    log = last_log(run)
    with contextlib.suppress(ImpastoError):
        learn_from_failure(log, code)
    cause, known = f"{rank} ended unexpectedly with exit code {code}.", diagnose(log, code)
    if known:
        return AttemptResult(outcome="failed", cause=f"{cause} {known.cause}", remedy=known.remedy)
    return AttemptResult(
        outcome="failed", cause=cause, remedy=f"Its last lines are in {log_of(run, rank)}."
    )


def log_of(run: RunFolder, rank: Rank) -> str:
    return "torchrun's output" if rank.under_torchrun and rank.number else str(run.log)
