"""`impasto cache`"""

from typing import Annotated

import typer

from impasto.cli.terminal import JsonFlag, out, print_json
from impasto_system.errors import Refused

command = typer.Typer(help="Show how much room the cache and the undo history take, or free it.")
_UNDO = "undo"


@command.callback(invoke_without_command=True)
def _list_unless_asked_more(context: typer.Context, as_json: JsonFlag = False) -> None:
    if context.invoked_subcommand is None:
        show(as_json)


@command.command("list")
def show(as_json: JsonFlag = False) -> None:
    """Show each part with its size."""
    from impasto.dataset.editing.journal import histories_folder
    from impasto.machine.cache import PARTS, folder_bytes
    from impasto.runs.phrases import size
    from impasto_system.home import cache_folder

    rows = [(name, part.size(), part.holds) for name, part in PARTS.items()]
    rows.append((_UNDO, folder_bytes(histories_folder()), "Earlier captions and masks, for undo"))
    if as_json:
        parts = [{"name": name, "bytes": count, "holds": holds} for name, count, holds in rows]
        print_json({"folder": str(cache_folder()), "parts": parts})
        return
    out.print(f"The cache is in {cache_folder()}.")
    for name, count, holds in rows:
        out.print(f"  {name:9}{size(count):>10}  {holds}")
    out.print(f"`impasto cache clear` deletes all but {_UNDO}, which costs only time.")


@command.command()
def clear(
    parts: Annotated[
        list[str] | None,
        typer.Argument(metavar="PART", help="As listed. All but undo, unless given."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Delete what can be made again. Pictures, models and runs stay."""
    from impasto.dataset.editing.journal import forget_changes
    from impasto.machine.cache import PARTS, clear_cache

    chosen = set(parts or PARTS)
    if unknown := sorted(chosen - {*PARTS, _UNDO}):
        cause = f"The cache has no part {unknown[0]}."
        raise Refused(cause, f"Name any of {', '.join(PARTS)} and {_UNDO}.")
    if chosen - {_UNDO}:
        clear_cache(chosen - {_UNDO})
    if _UNDO in chosen:
        forget_changes()
    show(as_json)
