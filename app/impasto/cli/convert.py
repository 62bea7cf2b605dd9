"""`impasto convert`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from impasto.cli.terminal import JsonFlag, err, out, print_json


def command(
    file: Annotated[Path, typer.Argument(help="An adapter's .safetensors file.")],
    destination: Annotated[
        Path | None,
        typer.Option("--out", help="A .safetensors file or a folder. Beside FILE unless given."),
    ] = None,
    family: Annotated[
        str | None, typer.Option(help="The model's family, where the file does not tell.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Rewrite another trainer's adapter in the form that ComfyUI and diffusers both load."""
    from impasto.catalog.adapter_layers import examples_of
    from impasto.runs.adapter_tools import convert_adapter
    from impasto.runs.export import method_warning

    file = file.expanduser().absolute()
    path = (destination or file.parent).expanduser().absolute()
    if path.suffix.lower() != ".safetensors":
        path /= f"{file.stem}-converted.safetensors"
    result = convert_adapter(file, path, family, overwrite)
    warning = method_warning(result.method, result.family)
    if as_json:
        print_json({"adapter": str(path), "warning": warning} | asdict(result))
        return
    out.print(f"{result.layers} layers for {result.family}: {path}")
    if result.left_out:
        err.print(
            f"{len(result.left_out)} layers have no name in that form and were left out, so the "
            f"new file draws differently: {examples_of(result.left_out)}."
        )
    if warning:
        err.print(warning)
