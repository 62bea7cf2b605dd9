"""Helpers that declare arguments and options, and the options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from impasto.cli.terminal import reporting


def argument(name: str, explanation: str, **rules: Any) -> Any:
    return typer.Argument(metavar=name, help=explanation, **rules)


def option(usage: str, explanation: str, **rules: Any) -> Any:
    """Declare an option as the help shows it: "--steps N", or "--resume" for a flag."""
    name, _, value = usage.partition(" ")
    return typer.Option(name, metavar=value or None, help=explanation, **rules)


def _as_extension(written: str | None) -> str | None:
    if written is None:
        return None
    from impasto.settings.overrides import build_settings

    folder = {"path": ".", "caption_extension": written}
    return build_settings({"data": {"folders": [folder]}}).data.folders[0].caption_extension


def as_folder(path: Path) -> Path:
    """Take a zip for the folder that it is unpacked in."""
    if path.suffix.lower() != ".zip":
        return path
    from impasto.dataset.folders.archives import unpacked

    with reporting() as reporter:
        return unpacked(path, reporter)


def _as_folders(paths: list[Path] | None) -> list[Path] | None:
    return paths and list(map(as_folder, paths))


JsonFlag = Annotated[bool, option("--json", "Print the result as one JSON object.")]
OverwriteFlag = Annotated[bool, option("--overwrite", "Replace that file.")]
RunArgument = Annotated[Path, argument("RUN", "The run's folder, or its name.")]
FolderArgument = Annotated[
    Path, argument("DIR", "A folder of pictures, or a zip.", callback=as_folder)
]
ModelOption = Annotated[
    str | None, option("--model MODEL", "A catalog name (sdxl), hub id, folder or file.")
]
DataOption = Annotated[
    list[Path] | None,
    option(
        "--data DIR",
        "A folder of pictures, or a zip. May be given several times.",
        callback=_as_folders,
    ),
]
TriggerOption = Annotated[
    str | None, option("--trigger WORD", "The word that calls up what was learned.")
]
SetOption = Annotated[
    list[str] | None, option("--set KEY=VALUE", "Change a setting, like train.steps=1000.")
]
MasksOption = Annotated[
    Path | None, option("--masks FOLDER", "A folder of masks. A relative path starts at DIR.")
]
CaptionExtensionOption = Annotated[
    str | None,
    option(
        "--caption-extension EXT",
        "Caption files end so, such as .tags. They come before .txt.",
        callback=_as_extension,
    ),
]


def listing_group(explanation: str, list_command: Callable[..., None]) -> typer.Typer:
    """Make a command group whose default subcommand is `list`."""
    group = typer.Typer(help=explanation)
    group.command("list")(list_command)

    @group.callback(invoke_without_command=True)
    def list_unless_asked_more(context: typer.Context, as_json: JsonFlag = False) -> None:
        if context.invoked_subcommand is None:
            list_command(as_json=as_json)
        else:
            context.default_map = {context.invoked_subcommand: {"as_json": as_json}}

    return group
