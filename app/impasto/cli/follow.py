"""Shows a run in the terminal until it ends. Ctrl-C pauses it."""

import contextlib
import signal
import time
from collections.abc import Iterator

import psutil
import typer

from impasto.cli.terminal import TerminalReporter, err
from impasto.runs import events
from impasto.runs.folder import RunFolder
from impasto.runs.phrases import describe_plan, duration, pace
from impasto.runs.processes import commands
from impasto.runs.processes.launch import how_to_end_the_wait
from impasto.runs.state import RunState, RunWatcher
from impasto_system.errors import ImpastoError, Refused

_INTERRUPTED = 130
_SECONDS_BETWEEN_LINES = 15


def follow(watcher: RunWatcher, reporter: TerminalReporter) -> RunState:
    """Raises the run's own error if it fails."""
    state, printed = watcher.state, 0.0
    with _pausing_on_ctrl_c(watcher) as presses:
        while state.ended is None:
            time.sleep(0.1)
            for event in watcher.poll():
                _show(event, watcher.run, state, reporter)
                is_due = not err.is_terminal and event.time - printed > _SECONDS_BETWEEN_LINES
                if is_due and isinstance(event, events.Step):
                    printed = event.time
                    reporter.notice(_summary(state))
        commands.wait_until_ended(watcher.run)
    if state.ended.outcome == "failed":
        raise (Refused if state.ended.refused else ImpastoError)(
            state.ended.cause, state.ended.remedy
        )
    if presses and state.ended.outcome == "paused":
        is_judging = state.started and state.started.task == "judge"
        again = watcher.run.command_line("judge" if is_judging else "resume")
        reporter.notice(f"Paused. `{again}` goes on.")
        raise typer.Exit(_INTERRUPTED)
    return state


def _show(event: events.Event, run: RunFolder, state: RunState, reporter: TerminalReporter) -> None:
    match event:
        case events.Queued():
            reporter.progress(f"Waiting for the device, with {event.ahead} ahead")
        case events.Notice():
            reporter.notice(event.message)
        case events.Waiting():
            reporter.notice(f"{event.cause} {how_to_end_the_wait(run)}")
            reporter.progress("Paused until the run can save")
        case events.Progress():
            reporter.progress(event.stage, event.done, event.total)
        case events.TrainingBegan() if state.started:
            start = f", {event.step} of them done," if event.step else ""
            reporter.notice(
                f"Training {event.total} steps{start} on {state.started.device}: "
                f"{describe_plan(event.plan)}."
            )
        case events.Step():
            reporter.progress("Training", event.step, state.total)
            reporter.detail(_summary(state))
            if event.skipped:
                reporter.notice(f"Step {event.step} was skipped: its gradient was not finite.")
        case events.Judgement() if event.step and state.started and state.started.task == "train":
            reporter.notice(f"Likeness at step {event.step}: {event.likeness:.2f}")
        case events.Validation() if event.loss is not None:
            measure = "Validation loss" if state.held_out else "Loss on training pictures"
            by_noise = state.change_by_noise and f" ({state.change_by_noise})"
            reporter.notice(f"{measure} at step {event.step}: {event.loss:.4f}{by_noise}")


def _summary(state: RunState) -> str:
    parts = [f"step {state.step}/{state.total}"]
    if (loss := state.losses.get(state.step)) is not None:
        parts.append(f"loss {loss:.4f}")
    if state.seconds_per_step and state.seconds_left is not None:
        parts += [pace(state.seconds_per_step), f"{duration(state.seconds_left)} left"]
    return ", ".join(parts)


@contextlib.contextmanager
def _pausing_on_ctrl_c(watcher: RunWatcher) -> Iterator[list[float]]:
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
