"""`impasto queue`"""

import functools
from typing import Annotated, Any

import typer

from impasto.cli import train
from impasto.cli.options import RunArgument
from impasto.cli.pause import end_run
from impasto.cli.terminal import JsonFlag, out, print_json
from impasto_system.errors import Refused

command = typer.Typer(help="Line runs up: each GPU takes them one after another.")


@command.callback(invoke_without_command=True)
def _list_unless_asked_more(context: typer.Context, as_json: JsonFlag = False) -> None:
    if context.invoked_subcommand is None:
        show(as_json)


@command.command("list")
def show(as_json: JsonFlag = False) -> None:
    """Show the running and the waiting runs."""
    from impasto.runs.processes.queue import places

    line = places()
    if as_json:
        entries = [{"run": str(p.run.path), "device": p.device, "ahead": p.ahead} for p in line]
        print_json({"queue": entries})
    elif not line:
        out.print("The queue is empty. `impasto queue add` takes the arguments of `train`.")
    else:
        for place in line:
            position = f"waiting {place.ahead}" if place.ahead else "running"
            out.print(f"{position:11} {place.device}  {place.run.path}")


@command.command("add", help="Queue a run and return. Takes the arguments of `train`.")
@functools.wraps(train.command)
def add(**arguments: Any) -> None:
    arguments["detach"] = True
    train.command(**arguments)


@command.command()
def remove(folder: RunArgument, as_json: JsonFlag = False) -> None:
    """Take a waiting run out of the queue. Its folder stays, and `resume` queues it again."""
    from impasto.runs.history import find_run
    from impasto.runs.processes.queue import places

    run = find_run(folder)
    if any(place.run == run and place.ahead == 0 for place in places()):
        raise Refused(f"{run.path} has already begun.", f"Use `{run.command_line('pause')}`.")
    end_run(folder, "pause", as_json)


@command.command()
def move(
    folder: RunArgument,
    position: Annotated[
        int, typer.Argument(min=1, metavar="POSITION", help="1 makes it the next to run.")
    ],
    as_json: JsonFlag = False,
) -> None:
    """Change a waiting run's place."""
    from impasto.runs.history import find_run
    from impasto.runs.processes import queue

    queue.move(find_run(folder), position)
    show(as_json)
