"""`impasto relink`"""

from pathlib import Path
from typing import Annotated

import typer

from impasto.cli.options import RunArgument
from impasto.cli.terminal import JsonFlag, out, print_json


def command(
    folder: RunArgument,
    old: Annotated[str, typer.Argument(metavar="OLD", help="The folder or file as it was.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="Where it is now.")],
    as_json: JsonFlag = False,
) -> None:
    """Tell a run where its pictures or its model have moved. Every option stays."""
    from impasto.runs.starting.relinking import find_moved_run, relink

    run = find_moved_run(folder, old, new)
    moves = relink(run, old, new)
    if as_json:
        changed = [{"old": before, "new": now} for before, now in moves.items()]
        print_json({"run": str(run.path), "changed": changed})
        return
    for before, now in moves.items():
        out.print(f"{before} is now {now}")
    out.print(f"`{run.command_line('resume')}` goes on with the run.")
