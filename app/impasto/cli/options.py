"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="The run's folder, or its name.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, like train.steps=1000."),
]
DetachFlag = Annotated[
    bool, typer.Option("--detach", help="Queue the run and return; it goes on by itself.")
]
CheckpointOption = Annotated[str, typer.Option("--step", help="last, best or a step number.")]
