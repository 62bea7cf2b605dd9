"""`impasto export`"""

from pathlib import Path
from typing import Annotated

import typer

from impasto.cli.options import CheckpointOption, RunArgument
from impasto.cli.terminal import JsonFlag, out, print_json


def command(
    folder: RunArgument,
    step: CheckpointOption = "last",
    destination: Annotated[
        Path | None,
        typer.Option("--out", help="A .safetensors file, or a folder such as ComfyUI's loras."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write any checkpoint of a run as a LoRA file."""
    from impasto.runs.checkpoints import find_checkpoint
    from impasto.runs.export import export_checkpoint, export_path
    from impasto.runs.history import find_run

    run = find_run(folder)
    saved, settings = find_checkpoint(run, step), run.settings()
    path = export_path(run, settings, saved, destination)
    # In the run folder, the file of that name can only be an earlier export of the same step.
    export_checkpoint(saved, settings, path, overwrite or destination is None)
    if as_json:
        print_json({"adapter": str(path), "step": saved.step})
    else:
        out.print(f"Step {saved.step}: {path}")
