"""`impasto caption`: a caption file for each picture, written by a model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from impasto.cli.options import CaptionExtensionOption
from impasto.cli.terminal import JsonFlag, err, out, print_json, reporting
from impasto_system.errors import Refused

if TYPE_CHECKING:
    from impasto.captioning.request import Request

FolderArgument = Annotated[Path, typer.Argument(metavar="DIR", help="A folder of pictures.")]
FilesArgument = Annotated[
    list[Path] | None, typer.Argument(metavar="PICTURE", help="Only these, from DIR.")
]
ModelOption = Annotated[
    str | None,
    typer.Option("--model", metavar="MODEL", help="A name, a folder, a file or a Hugging Face id."),
]
MasksOption = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="A folder of masks. A relative path starts at DIR."),
]
CpuFlag = Annotated[bool, typer.Option("--cpu", help="Leave the graphics card alone.")]

_ONLY_FOR = {
    "length": "prose",
    "instruction": "prose",
    "threshold": "tags",
    "character_threshold": "tags",
    "block": "tags",
}


def command(
    folder: FolderArgument,
    files: FilesArgument = None,
    captioner: Annotated[
        Literal["prose", "tags"], typer.Option(help="Sentences, or a list of tags.")
    ] = "prose",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace captions.")] = False,
    prepend: Annotated[bool, typer.Option("--prepend", help="Add before captions.")] = False,
    append: Annotated[bool, typer.Option("--append", help="Add after captions.")] = False,
    trigger: Annotated[str, typer.Option(metavar="WORD", help="Put this in front.")] = "",
    length: Annotated[
        Literal["short", "detailed"] | None, typer.Option(help="Prose: short, unless set.")
    ] = None,
    instruction: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Prose: what to ask of the model.")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(metavar="SCORE", help="Tags: the least score, 0.35 unless set.")
    ] = None,
    character_threshold: Annotated[
        float | None,
        typer.Option(metavar="SCORE", help="Tags: the least score of a name, 0.85 unless set."),
    ] = None,
    block: Annotated[
        list[str] | None,
        typer.Option(metavar="TAGS", help="Tags: never write these, like 'solo, * hair'."),
    ] = None,
    model: ModelOption = None,
    cpu: CpuFlag = False,
    as_json: JsonFlag = False,
    extension: CaptionExtensionOption = None,
) -> None:
    """Write captions for the pictures that have none."""
    from pydantic import ValidationError

    from impasto.captioning.request import CaptionRequest

    modes = {"replace": overwrite, "prepend": prepend, "append": append}
    if sum(modes.values()) > 1:
        raise Refused("--overwrite, --prepend and --append exclude each other.", "Give one.")
    values = (length, instruction, threshold, character_threshold, block)
    given: dict[str, Any] = {
        name: value for name, value in zip(_ONLY_FOR, values, strict=True) if value is not None
    }
    for name in given:
        if _ONLY_FOR[name] != captioner:
            cause = f"{_option(name)} has no effect on {captioner}."
            raise Refused(cause, f"Leave it out, or add `--captioner {_ONLY_FOR[name]}`.")
    try:
        request = CaptionRequest(
            folder=folder,
            files=below(folder, files),
            captioner=captioner,
            mode=next((mode for mode in modes if modes[mode]), "missing"),
            trigger=trigger,
            blocked=tuple(tag for tags in given.pop("block", ()) for tag in tags.split(",")),
            model=model,
            cpu=cpu,
            caption_extension=extension,
            **given,
        )
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{_option(str(first['loc'][0]))} cannot be used."
        raise Refused(cause, f"{first['msg']}.") from error
    follow_job(request, "caption", as_json)


def _option(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def below(folder: Path, files: list[Path] | None) -> tuple[str, ...] | None:
    """Pictures may be named from the folder, or from here as a shell's wildcard does."""
    root = folder.expanduser().absolute()
    inside = [(file, file.absolute().is_relative_to(root)) for file in files or ()]
    paths = [file.absolute().relative_to(root) if is_in else file for file, is_in in inside]
    return tuple(path.as_posix() for path in paths) or None


def follow_job(request: "Request", noun: str, as_json: bool) -> None:
    from impasto.captioning.job import start_job
    from impasto.dataset.folders.notices import counted

    job, told = start_job(request), 0
    status = job.poll()
    with reporting() as reporter:
        while True:
            try:
                for notice in status.notices[told:]:
                    reporter.notice(notice)
                    told += 1
                if status.outcome:
                    break
                reporter.progress(status.stage, status.done, status.total)
                status = job.wait(0.1)
            except KeyboardInterrupt:
                job.cancel()

    summary = f"Wrote {counted(len(status.written), noun)}"
    if status.error:
        if status.written:
            err.print(f"{summary} before this:")
        raise status.error
    if as_json:
        print_json(
            {
                "outcome": status.outcome,
                "done": len(status.written),
                "written": status.written,
                "kept": status.kept,
                "skipped": [{"path": path, "problem": why} for path, why in status.skipped.items()],
                "provider": status.provider_line,
            }
        )
    else:
        out.print(f"{summary}, left {status.kept:,} unchanged, skipped {len(status.skipped):,}.")
        if status.kept and not status.written and request.mode == "missing":
            out.print(f"Add --overwrite to replace the {noun}s that are there.")
    if status.outcome == "cancelled":
        err.print("Stopped. The same command goes on from here.")
        raise typer.Exit(130)
