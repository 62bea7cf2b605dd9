"""Starts a run's engine process, which outlives the process that started it."""

import contextlib
import json
import os
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil
from filelock import Timeout
from pydantic import BaseModel

from impasto.runs.events import Task
from impasto.runs.folder import RunFolder
from impasto.runs.phrases import devices
from impasto.runs.processes import commands, queue, variables
from impasto.runs.processes.crash import explain_crash, log_exit, log_start
from impasto.runs.processes.ranks import Rank
from impasto.runs.state import RunWatcher, read_state, watch
from impasto.settings.schema import JudgeSettings
from impasto_installers.engines import Engine
from impasto_system.actions import action
from impasto_system.children import PYTHON_OUTPUT, start_child
from impasto_system.errors import ImpastoError, Refused
from impasto_system.files import WriteFailed
from impasto_system.progress import Reporter


class Assignment(BaseModel):
    """What an engine is started for."""

    task: Task = "train"
    # A PID. The run pauses when that process ends. With None, the run is independent.
    owner: int | None = None
    checkpoint: str = "last"
    prompts: tuple[str, ...] = ()
    # For the judge task: replaces the run's own judge settings.
    judge: JudgeSettings | None = None
    # How the pictures have changed since the run last trained, for its events.
    news: str | None = None


class Launch(BaseModel):
    """The engine's command-line argument, passed as JSON."""

    run: str
    assignment: Assignment
    backend: str
    gpu: int | None
    device_key: str
    device_name: str
    # For multi-GPU: the engine then only supervises one process per rank.
    ranks: tuple[Rank, ...] = ()

    @property
    def devices(self) -> list[str]:
        """The keys of the devices that it queues for."""
        return list(dict.fromkeys(rank.device_key for rank in self.ranks)) or [self.device_key]


class Ticket(BaseModel):
    """All that it takes to start an engine. The queue stores one for a run that waits."""

    python: Path
    launch: Launch
    variables: dict[str, str]

    def stored(self) -> queue.Ticket:
        return self.model_dump() | {"python": str(self.python)}


@contextlib.contextmanager
def claimed(run: RunFolder, reporter: Reporter) -> Iterator[None]:
    """Hold the launch lock, after checking that no engine is running in the folder."""
    try:
        run.commands.mkdir(parents=True, exist_ok=True)
        held = run.launch_lock().acquire(timeout=30)
    except Timeout:
        raise _in_use(run) from None
    except OSError as error:
        raise Refused(
            f"Cannot write to {run.path}: {error.strerror}.", "Choose another output folder."
        ) from error
    with held:
        require_idle(run, reporter)
        yield


def require_idle(run: RunFolder, reporter: Reporter) -> None:
    """Refuse a run that is active, and wait for one whose engine is shutting down."""
    if not run.is_alive():
        return
    state = read_state(run)
    if state.waiting:
        raise commands.WaitingToSave(run, f"{run.path} is waiting to save. {state.waiting}")
    owner = state.started.owner if state.started else None
    if state.is_active and (owner is None or is_running(owner)):
        raise _in_use(run)
    reporter.progress("Waiting for the last engine to finish")
    commands.wait_until_ended(run)


def require_unqueued(run: RunFolder, unless_held: bool = False) -> None:
    """Refuse a run that waits in the queue, which it may do with no engine."""
    if (place := queue.place_of(run)) and place.is_asleep and not (unless_held and place.is_held):
        take_out = action("take it out", "queue", "remove", run.path)
        raise Refused(f"{run.path} is waiting in the queue.", "", take_out)


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def launch(
    run: RunFolder, engine: Engine, assignment: Assignment, ranks: tuple[Rank, ...] = ()
) -> RunWatcher:
    """Start an engine for a `claimed` run. The watcher has read up to the engine's start."""
    # After a restart, a run goes on by itself, and must not take those on hold with it.
    queue.withdraw_if_asleep(run)
    return launch_again(run, ticket_for(run, engine, assignment, ranks), os.environ)


def ticket_for(
    run: RunFolder, engine: Engine, assignment: Assignment, ranks: tuple[Rank, ...]
) -> Ticket:
    argument = Launch(
        run=str(run.path),
        assignment=assignment,
        backend=engine.backend,
        gpu=engine.gpu,
        device_key=engine.device_key,
        device_name=devices(engine.device_name, ranks[0].count if ranks else 1),
        ranks=ranks,
    )
    return Ticket(python=engine.python, launch=argument, variables=variables.of_a_run(os.environ))


def launch_again(run: RunFolder, ticket: Ticket, environ: Mapping[str, str]) -> RunWatcher:
    """Start an engine as `launch` does, from a ticket."""
    watcher = watch(run)
    earlier = watcher.state.started
    commands.take_all(run)
    log_start(run)
    command = [str(ticket.python), "-P", "-m", "impasto.engine"]
    process = _spawn(run, command, ticket.launch, environ)
    reaper = threading.Thread(target=lambda: log_exit(run, process.wait()), daemon=True)
    reaper.start()
    while watcher.state.started is earlier:
        has_exited = not reaper.is_alive()
        if not watcher.poll(most_bytes=1):
            if has_exited:
                raise explain_crash(run)
            time.sleep(0.02)
    return watcher


def _spawn(
    run: RunFolder, command: list[str], argument: Launch, environ: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    try:
        log = run.log.open("ab")
    except OSError as error:
        raise WriteFailed(run.log, error) from error
    try:
        with log:
            return start_child(
                [*command, json.dumps(argument.model_dump())],
                stdout=log,
                stderr=log,
                environ={**environ, **PYTHON_OUTPUT},
                # Detach, so that Ctrl-C reaches the engine only as a request to pause.
                detached=True,
            )
    except OSError as error:
        raise ImpastoError(
            f"Could not start {command[0]}: {error.strerror}.",
            "Check that an antivirus program has not blocked it.",
            action("install it again", "setup"),
        ) from error


def _in_use(run: RunFolder) -> Refused:
    pause = action("end that run", "pause", run.path)
    return Refused(f"Another run is using {run.path}.", "Choose another output folder.", pause)
