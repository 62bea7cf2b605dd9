"""`impasto mask`: a mask of each picture's subject, made by a background-removal model."""

from typing import Annotated

import typer

from impasto.cli.caption import (
    CpuFlag,
    FilesArgument,
    FolderArgument,
    MasksOption,
    ModelOption,
    below,
    follow_job,
)
from impasto.cli.terminal import JsonFlag


def command(
    folder: FolderArgument,
    files: FilesArgument = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace masks.")] = False,
    masks: MasksOption = None,
    model: ModelOption = None,
    cpu: CpuFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Mask the subject of the pictures that have no mask."""
    from impasto.captioning.request import MaskRequest

    request = MaskRequest(
        folder=folder,
        files=below(folder, files),
        mode="replace" if overwrite else "missing",
        masks=masks,
        model=model,
        cpu=cpu,
    )
    follow_job(request, "mask", as_json)
