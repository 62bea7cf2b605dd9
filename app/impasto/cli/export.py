"""`impasto export`"""

from pathlib import Path
from typing import Annotated

import typer

from impasto.cli.options import CheckpointOption, RunArgument
from impasto.cli.terminal import JsonFlag, err, out, print_json


def command(
    folder: RunArgument,
    step: CheckpointOption = "last",
    destination: Annotated[
        Path | None,
        typer.Option(
            "--out",
            metavar="PATH",
            help="A .safetensors file, or a folder such as ComfyUI's loras.",
        ),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write any checkpoint of a run as a file for ComfyUI or diffusers."""
    from impasto.adapters.writing import exported_files
    from impasto.runs.history import find_run
    from impasto.runs.outputs.choosing import find_checkpoint
    from impasto.runs.outputs.export import export_checkpoint, export_path, export_warning

    run = find_run(folder)
    saved, settings = find_checkpoint(run, step), run.settings()
    path = export_path(run, settings, saved, destination)
    export_checkpoint(saved, settings, path, overwrite)
    files = [str(file) for file in exported_files(path, saved.about.experts).values()]
    warning = export_warning(saved, settings, path)
    if as_json:
        print_json({"adapter": files[0], "files": files, "step": saved.step, "warning": warning})
        return
    for file in files:
        out.print(f"Step {saved.step}: {file}")
    if warning:
        err.print(warning)
