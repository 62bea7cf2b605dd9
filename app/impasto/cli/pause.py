"""`impasto pause`"""

from pathlib import Path
from typing import Literal

from impasto.cli.options import RunArgument
from impasto.cli.terminal import JsonFlag, reporting
from impasto_common.errors import ImpastoError


def command(folder: RunArgument, as_json: JsonFlag = False) -> None:
    """Save a run and free its card. `resume` goes on from the same step."""
    end_run(folder, "pause", as_json)


def end_run(folder: Path, how: Literal["pause", "stop"], as_json: bool) -> None:
    from impasto.cli.training import report
    from impasto.runs import commands
    from impasto.runs.history import find_run
    from impasto.runs.state import read_state

    run = find_run(folder)
    commands.send(run, how)
    with reporting() as reporter:
        reporter.progress("Saving")
        commands.wait_until_ended(run)
    state = read_state(run)
    if state.ended and state.ended.outcome == "failed":
        raise ImpastoError(state.ended.cause, state.ended.remedy)
    report(run, state, as_json)
