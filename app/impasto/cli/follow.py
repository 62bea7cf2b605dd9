"""Starts and ends runs from the terminal, and shows their progress. Ctrl-C pauses a run."""

import contextlib
import functools
import itertools
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import typer

from impasto.cli.report import print_run
from impasto.cli.setup import ensure_engine
from impasto.cli.terminal import INTERRUPTED, TerminalReporter, can_prompt, err, reporting
from impasto.runs import events
from impasto.runs.folder import RunFolder
from impasto.runs.history import find_run
from impasto.runs.phrases import describe_plan, duration, pace
from impasto.runs.processes import commands
from impasto.runs.processes.ranks import EngineFinder, Torchrun
from impasto.runs.processes.supervisor import follow_under_torchrun
from impasto.runs.starting.provenance import PicturesMissing
from impasto.runs.starting.start import start_training
from impasto.runs.starting.sweep import Sweep, SweepOutlook, start_sweep
from impasto.runs.starting.waiting import release_queue
from impasto.runs.state import RunState, RunWatcher
from impasto.settings.overrides import Overrides
from impasto_installers.engines import Engine
from impasto_system.actions import action
from impasto_system.errors import ImpastoError

_SECONDS_BETWEEN_LINES = 15


def run_training(
    run: RunFolder,
    overrides: Overrides,
    *,
    resume: bool = False,
    detach: bool = False,
    cpu_will_do: bool = False,
    allow_missing: bool = False,
) -> RunState:
    """Start a run, setting up an engine if there is none, and follow it unless `detach`."""
    with reporting() as reporter:
        find_engine = _engine_finder(reporter, cpu_will_do)
        if (torchrun := Torchrun.here()) and torchrun.number:
            follow_under_torchrun(run, overrides, find_engine, reporter)
            # Only rank 0 prints the result.
            raise typer.Exit
        start = functools.partial(
            start_training,
            resume=resume,
            owner=None if detach else os.getpid(),
            find_engine=find_engine,
            reporter=reporter,
        )
        try:
            watcher = start(run, overrides, allow_missing=allow_missing)
        except PicturesMissing as error:
            with reporter.hidden():
                question = f"{error.cause} Go on without the missing ones?"
                if not (can_prompt() and typer.confirm(question, err=True)):
                    raise
            watcher = start(run, overrides, allow_missing=True)
        return _follow_until_placed(watcher, reporter) if detach else follow(watcher, reporter)


def run_sweep(sweep: Sweep) -> SweepOutlook:
    """Check and queue a sweep's runs, setting up an engine if there is none."""
    with reporting() as reporter:
        return start_sweep(sweep, reporter, _engine_finder(reporter))


def resume_queue() -> list[RunFolder]:
    with reporting() as reporter:
        return release_queue(reporter, _engine_finder(reporter))


def _engine_finder(reporter: TerminalReporter, cpu_will_do: bool = False) -> EngineFinder:
    def find_engine(backend: str | None, gpu: int | None) -> Engine:
        # Set-up may ask questions, and has bars of its own.
        with reporter.hidden():
            return ensure_engine(backend, gpu, cpu_will_do)

    return find_engine


def end_run(folder: Path, how: commands.Ending, as_json: bool) -> None:
    run = find_run(folder)
    with reporting() as reporter:
        state = commands.end_run(run, how, reporter)
    print_run(run, state, as_json)


def follow(watcher: RunWatcher, reporter: TerminalReporter) -> RunState:
    """Show an engine's events until it ends. Raises the engine's own error if it fails."""
    run, state, printed = watcher.run, watcher.state, 0.0
    with _pausing_on_ctrl_c(watcher) as presses:
        for event in itertools.chain.from_iterable(watcher.follow()):
            _show(event, run, state, reporter)
            is_due = not err.is_terminal and event.time - printed > _SECONDS_BETWEEN_LINES
            if is_due and isinstance(event, events.Step):
                printed = event.time
                reporter.notice(_step_line(state))
        commands.wait_until_ended(run)
    if state.failure:
        raise state.failure
    if presses and state.ended and state.ended.outcome == "paused":
        go_on = action("go on", "judge" if state.task == "judge" else "resume", run.path)
        reporter.notice(f"Paused. {go_on}")
        raise typer.Exit(INTERRUPTED)
    return state


def _follow_until_placed(watcher: RunWatcher, reporter: TerminalReporter) -> RunState:
    """Wait until the engine has either started work or been queued."""
    state = watcher.state
    for news in watcher.follow():
        has_begun = any(isinstance(event, events.TrainingBegan) for event in news)
        if has_begun or state.progress or state.waiting:
            break
    if state.ended:
        # An engine that leaves its run waiting in the queue says so after its `Ended` event.
        commands.wait_until_ended(watcher.run)
        watcher.poll()
    for notice in state.notices:
        reporter.notice(notice)
    return state


def _show(event: events.Event, run: RunFolder, state: RunState, reporter: TerminalReporter) -> None:
    match event:
        case events.Queued():
            reporter.progress(f"Waiting for the device, with {event.ahead} ahead")
        case events.Notice():
            reporter.notice(event.message)
        case events.Waiting():
            reporter.notice(str(commands.WaitingToSave(run, event.cause)))
            reporter.progress("Paused until the run can save")
        case events.Progress():
            reporter.progress(event.stage, event.done, event.total)
        case events.TrainingBegan():
            start = f", {event.step} of them done," if event.step else ""
            plan = describe_plan(event.plan)
            reporter.notice(f"Training {event.total} steps{start} on {state.device}: {plan}.")
        case events.Step():
            reporter.progress("Training", event.step, state.total)
            reporter.detail(_step_line(state))
            if event.skipped:
                reporter.notice(f"Step {event.step} was skipped: its gradient was not finite.")
        case events.Judgement() if event.step and state.task == "train":
            reporter.notice(f"Likeness at step {event.step}: {event.likeness:.2f}")
        case events.Validation() if event.loss is not None:
            measure = "Validation loss" if state.held_out else "Loss on training pictures"
            by_noise = state.change_by_noise and f" ({state.change_by_noise})"
            reporter.notice(f"{measure} at step {event.step}: {event.loss:.4f}{by_noise}")


def _step_line(state: RunState) -> str:
    parts = [f"step {state.step}/{state.total}"]
    if (loss := state.losses.get(state.step)) is not None:
        parts.append(f"loss {loss:.4f}")
    if state.seconds_per_step and state.seconds_left is not None:
        parts += [pace(state.seconds_per_step), f"{duration(state.seconds_left)} left"]
    return ", ".join(parts)


@contextlib.contextmanager
def _pausing_on_ctrl_c(watcher: RunWatcher) -> Iterator[list[float]]:
    """Pause the run at the first press and kill it at the second. Yields the presses' times."""
    presses: list[float] = []

    def on_ctrl_c(*_: object) -> None:
        # A launcher may pass on the same press that the terminal already sent.
        if presses and time.monotonic() - presses[-1] < 0.5:
            return
        presses.append(time.monotonic())
        with contextlib.suppress(ImpastoError, psutil.Error):
            if len(presses) == 1:
                err.print("Pausing. Press Ctrl-C again to quit at once, without saving.")
                commands.send(watcher.run, "pause")
            elif watcher.state.started:
                psutil.Process(watcher.state.started.pid).kill()

    before = signal.signal(signal.SIGINT, on_ctrl_c)
    try:
        yield presses
    finally:
        signal.signal(signal.SIGINT, before)
