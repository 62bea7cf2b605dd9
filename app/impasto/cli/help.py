"""`impasto help`"""

import difflib
from typing import Annotated

import typer

from impasto_system.errors import Refused


def command(
    context: typer.Context,
    names: Annotated[
        list[str] | None, typer.Argument(metavar="COMMAND", help="Such as train.")
    ] = None,
) -> None:
    """List the commands, or explain one."""
    shown = context.find_root()
    for name in names or ():
        below = getattr(shown.command, "commands", {})
        if name not in below:
            nearest = difflib.get_close_matches(name, below, n=1)
            raise Refused(
                f"{shown.command_path} has no command {name}.",
                f"Did you mean {nearest[0]}?" if nearest else "`impasto help` lists the commands.",
            )
        shown = type(shown)(below[name], parent=shown, info_name=name)
    print(shown.get_help())
