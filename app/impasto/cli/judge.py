"""`impasto judge`"""

import os
from typing import Annotated

import typer

from impasto.cli.options import RunArgument
from impasto.cli.terminal import JsonFlag, print_json, reporting


def command(
    folder: RunArgument,
    rounds: Annotated[
        int | None,
        typer.Option(
            min=1, max=64, metavar="N", help="Seeds for each checkpoint: at least 6, unless given."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Say whether a run is good, and which checkpoint is the best. A running one says so far."""
    from impasto.cli.follow import follow
    from impasto.cli.verdict import print_judgements, print_verdict, summarise_verdict
    from impasto.runs.history import find_run
    from impasto.runs.starting.start import start_judging
    from impasto.runs.state import read_state

    run = find_run(folder)
    if run.is_alive() and not rounds:
        state = read_state(run)
    else:
        with reporting() as reporter:
            watcher = start_judging(run, rounds, owner=os.getpid(), reporter=reporter)
            state = follow(watcher, reporter)
    if as_json:
        print_json(summarise_verdict(state))
    else:
        print_judgements(state)
        print_verdict(run, state)
