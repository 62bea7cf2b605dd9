"""`impasto inspect`"""

from pathlib import Path
from typing import Annotated

import typer

from impasto.cli.terminal import JsonFlag, out, print_json


def command(
    file: Annotated[Path, typer.Argument(help="An adapter's .safetensors file.")],
    as_json: JsonFlag = False,
) -> None:
    """Show an adapter's family, kind, rank, trigger words and settings."""
    from impasto.runs.adapter_tools import inspect_adapter

    facts = inspect_adapter(file.expanduser())
    if as_json:
        print_json(facts)
        return
    family, obstacle = " or ".join(facts.pop("families")) or "unknown", facts.pop("obstacle")
    settings = facts.pop("settings")
    for name, value in ({"family": family} | facts | settings).items():
        if value:
            text = ", ".join(value) if isinstance(value, list) else value
            out.print(f"{name.replace('_', ' ').capitalize():14} {text}")
    if obstacle:
        out.print(f"It cannot be converted or trained further, since it holds {obstacle}.")
