"""`impasto stop`"""

from typing import Annotated

import typer

from impasto.cli.options import RunArgument
from impasto.cli.pause import end_run
from impasto.cli.terminal import JsonFlag


def command(
    folder: RunArgument,
    discard: Annotated[
        bool,
        typer.Option("--discard", help="Give up the steps of a run that waits for room to save."),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """End a run early, and write what it has learned so far."""
    end_run(folder, "discard" if discard else "stop", as_json)
