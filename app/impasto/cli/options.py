"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from impasto.cli.terminal import JsonFlag as JsonFlag


def _as_extension(written: str | None) -> str | None:
    if written is None:
        return None
    from impasto.settings.overrides import build_settings

    folder = {"path": ".", "caption_extension": written}
    return build_settings({"data": {"folders": [folder]}}).data.folders[0].caption_extension


RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="The run's folder, or its name.")]
ConfigArgument = Annotated[
    Path | None, typer.Argument(metavar="CONFIG", help="A TOML file of settings.")
]
ModelOption = Annotated[
    str | None,
    typer.Option("--model", metavar="MODEL", help="A catalog name (sdxl), hub id, folder or file."),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, like train.steps=1000."),
]
DetachFlag = Annotated[
    bool, typer.Option("--detach", help="Queue the run and return; it goes on by itself.")
]
AllowMissingFlag = Annotated[
    bool, typer.Option("--allow-missing", help="Go on though many of the run's pictures are gone.")
]
CheckpointOption = Annotated[
    str, typer.Option("--step", metavar="STEP", help="last, best or a step number.")
]
GpusOption = Annotated[
    str | None,
    typer.Option(metavar="N", help="The GPU's number in `impasto doctor`, or several: 0,1."),
]
OverwriteFlag = Annotated[bool, typer.Option("--overwrite", help="Replace that file.")]
FolderArgument = Annotated[Path, typer.Argument(metavar="DIR", help="A folder of pictures.")]
MasksOption = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="A folder of masks. A relative path starts at DIR."),
]
CaptionExtensionOption = Annotated[
    str | None,
    typer.Option(
        "--caption-extension",
        metavar="EXT",
        callback=_as_extension,
        help="Caption files end so, such as .tags. They come before .txt.",
    ),
]


def gpu_settings(gpus: str | None) -> dict[str, Any]:
    """What --gpus sets."""
    from impasto.settings.overrides import split_entries

    if gpus is None:
        return {}
    numbers = split_entries("device.gpus", gpus)
    return {"device": {"gpus": numbers} if len(numbers) > 1 else {"gpu": gpus.strip(", ")}}
