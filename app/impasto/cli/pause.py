"""`impasto pause`"""

import time
from pathlib import Path
from typing import Literal

from impasto.cli.options import RunArgument
from impasto.cli.terminal import JsonFlag, reporting
from impasto_system.errors import ImpastoError, Refused


def command(folder: RunArgument, as_json: JsonFlag = False) -> None:
    """Save a run and free its card. `resume` goes on from the same step."""
    end_run(folder, "pause", as_json)


def end_run(folder: Path, how: Literal["pause", "stop", "discard"], as_json: bool) -> None:
    from impasto.cli.training import report
    from impasto.runs.history import find_run
    from impasto.runs.processes import commands
    from impasto.runs.state import RunWatcher, read_state

    run = find_run(folder)
    watcher = RunWatcher(run)
    watcher.poll()
    if how == "discard" and not watcher.state.waiting:
        raise Refused(f"{run.path} is not waiting to save.", "Leave out --discard.")
    commands.send(run, how)
    with reporting() as reporter:
        reporter.progress("Saving")
        while run.is_alive() and (how == "discard" or not watcher.state.waiting):
            time.sleep(0.1)
            watcher.poll()
    state = read_state(run)
    if state.ended and state.ended.outcome == "failed" and how != "discard":
        raise ImpastoError(state.ended.cause, state.ended.remedy)
    report(run, state, as_json)
