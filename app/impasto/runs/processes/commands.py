"""What a front end asks of a living engine: one empty file in `commands/` for each request."""

import contextlib
import time
from typing import Literal, get_args

from impasto.runs.folder import RunFolder
from impasto_system.errors import Refused
from impasto_system.files import WriteFailed

Command = Literal["pause", "stop", "save", "sample", "discard"]


def send(run: RunFolder, command: Command) -> None:
    if not run.is_alive():
        remedy = f"`{run.command_line('status')}` says how it ended."
        raise Refused(f"{run.path} is not running.", remedy)
    try:
        run.commands.mkdir(exist_ok=True)
        (run.commands / command).touch()
    except OSError as error:
        raise WriteFailed(run.commands / command, error) from error


def take_all(run: RunFolder) -> set[Command]:
    taken = set()
    for command in get_args(Command):
        with contextlib.suppress(OSError):
            (run.commands / command).unlink()
            taken.add(command)
    return taken


def wait_until_ended(run: RunFolder) -> None:
    while run.is_alive():
        time.sleep(0.1)
