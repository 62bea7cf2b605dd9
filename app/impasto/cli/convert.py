"""`impasto convert`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from impasto.cli.terminal import JsonFlag, err, out, print_json
from impasto_system.errors import Refused


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="An adapter's .safetensors file.")],
    destination: Annotated[
        Path | None,
        typer.Option(
            "--out",
            metavar="PATH",
            help="A .safetensors file or a folder. Beside FILE unless given.",
        ),
    ] = None,
    family: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The model's family, where the file does not tell."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
    as_json: JsonFlag = False,
    merge: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Write this model with the adapter merged into it."),
    ] = None,
    strength: Annotated[
        float | None,
        typer.Option(metavar="NUMBER", help="How strongly it is merged. 1 unless given."),
    ] = None,
) -> None:
    """Rewrite another trainer's adapter in the form that ComfyUI and diffusers both load.

    With --merge, add it to a model's weights instead.
    """
    from impasto.adapters.convert import convert_adapter
    from impasto.adapters.targets import examples_of
    from impasto.adapters.writing import file_to_write
    from impasto.runs.outputs.export import method_warning

    file = file.expanduser().absolute()
    usual_name = f"{file.stem}-{'merged' if merge else 'converted'}.safetensors"
    path = file_to_write(destination or file.parent, usual_name)
    if merge and family:
        raise Refused("--family has no use with --merge: the model tells.", "Leave it out.")
    if merge:
        _merge(file, merge, path, 1 if strength is None else strength, overwrite, as_json)
        return
    if strength is not None:
        raise Refused("--strength applies only to a merge.", "Name the model with --merge.")
    result = convert_adapter(file, path, family, overwrite)
    warning = method_warning(result.method, result.family)
    if as_json:
        print_json({"adapter": str(path), "warning": warning} | asdict(result))
        return
    out.print(f"{result.layers} layers for {' or '.join(result.families)}: {path}")
    if result.left_out:
        err.print(
            f"{len(result.left_out)} layers are not among those of {result.family} and were left "
            f"out, so the new file may draw differently: {examples_of(result.left_out)}."
        )
    if result.comfyui_only:
        err.print(
            f"ComfyUI applies its {len(result.comfyui_only)} layers for a text encoder that "
            f"diffusers loads no adapter into: {examples_of(result.comfyui_only)}."
        )
    _name_embeddings(result.embeddings)
    if warning:
        err.print(warning)


def _merge(
    file: Path, model: str, path: Path, strength: float, overwrite: bool, as_json: bool
) -> None:
    from impasto.adapters.merge import merge_adapter
    from impasto.adapters.targets import examples_of

    result = merge_adapter(file, model, path, strength, overwrite)
    if as_json:
        print_json({"model": str(path)} | asdict(result))
        return
    out.print(f"{result.layers} layers merged into {result.family}: {path}")
    if result.left_out:
        err.print(
            f"{len(result.left_out)} layers are not in that file and were left out, so it draws "
            f"differently from the model with the adapter: {examples_of(result.left_out)}."
        )
    _name_embeddings(result.embeddings)


def _name_embeddings(tokens: tuple[str, ...]) -> None:
    if tokens:
        err.print(
            f"The adapter's bundled embeddings were left out: {', '.join(tokens)}. "
            "Keep the original file for those words."
        )
