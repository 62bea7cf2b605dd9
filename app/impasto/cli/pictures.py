"""The commands that have a model write captions or masks."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from impasto.cli.options import (
    CaptionExtensionOption,
    FolderArgument,
    JsonFlag,
    MasksOption,
    argument,
    option,
)
from impasto.cli.terminal import INTERRUPTED, err, out, print_json, reporting
from impasto_system.errors import Refused
from impasto_system.text import counted

if TYPE_CHECKING:
    from impasto.captioning.request import Request

FilesArgument = Annotated[list[Path] | None, argument("PICTURE", "Only these, from DIR.")]
NetworkOption = Annotated[
    str | None, option("--model MODEL", "A name, a folder, a file or a Hugging Face id.")
]
CpuFlag = Annotated[bool, option("--cpu", "Leave the GPU alone.")]


def caption(
    folder: FolderArgument,
    files: FilesArgument = None,
    captioner: Annotated[
        Literal["prose", "tags"], option("--captioner", "Sentences, or a list of tags.")
    ] = "prose",
    overwrite: Annotated[bool, option("--overwrite", "Replace captions.")] = False,
    prepend: Annotated[bool, option("--prepend", "Add before captions.")] = False,
    append: Annotated[bool, option("--append", "Add after captions.")] = False,
    trigger: Annotated[str, option("--trigger WORD", "Put this in front.")] = "",
    length: Annotated[
        Literal["short", "detailed"] | None, option("--length", "Prose: short, unless set.")
    ] = None,
    instruction: Annotated[str | None, option("--instruction TEXT", "Prose: what to ask.")] = None,
    threshold: Annotated[
        float | None, option("--threshold SCORE", "Tags: the least score, 0.35 unless set.")
    ] = None,
    character_threshold: Annotated[
        float | None, option("--character-threshold SCORE", "Tags: that of names, 0.85 unless set.")
    ] = None,
    block: Annotated[
        list[str] | None, option("--block TAGS", "Tags: never write these, like 'solo, * hair'.")
    ] = None,
    model: NetworkOption = None,
    cpu: CpuFlag = False,
    extension: CaptionExtensionOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write captions for the pictures that have none."""
    from pydantic import ValidationError

    from impasto.captioning.request import CaptionRequest

    modes = {"replace": overwrite, "prepend": prepend, "append": append}
    if sum(modes.values()) > 1:
        raise Refused("--overwrite, --prepend and --append exclude each other.", "Give one.")
    by_captioner: dict[str, dict[str, Any]] = {
        "prose": {"length": length, "instruction": instruction},
        "tags": {
            "threshold": threshold,
            "character_threshold": character_threshold,
            "block": block,
        },
    }
    given = {
        name: value for name, value in by_captioner.pop(captioner).items() if value is not None
    }
    for other, options in by_captioner.items():
        if idle := [name for name, value in options.items() if value is not None]:
            cause = f"{_option(idle[0])} has no effect on {captioner}."
            raise Refused(cause, f"Leave it out, or add `--captioner {other}`.")
    try:
        request = CaptionRequest(
            folder=folder,
            files=_within(folder, files),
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
    _follow_job(request, "caption", as_json)


def mask(
    folder: FolderArgument,
    files: FilesArgument = None,
    overwrite: Annotated[bool, option("--overwrite", "Replace masks.")] = False,
    masks: MasksOption = None,
    model: NetworkOption = None,
    cpu: CpuFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Mask the subject of the pictures that have no mask."""
    from impasto.captioning.request import MaskRequest

    request = MaskRequest(
        folder=folder,
        files=_within(folder, files),
        mode="replace" if overwrite else "missing",
        masks=masks,
        model=model,
        cpu=cpu,
    )
    _follow_job(request, "mask", as_json)


def _option(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _within(folder: Path, files: list[Path] | None) -> tuple[str, ...] | None:
    """Make paths relative to `folder`. A shell wildcard gives them relative to the cwd."""
    root = folder.expanduser().absolute()
    paths = (
        file.absolute().relative_to(root) if file.absolute().is_relative_to(root) else file
        for file in files or ()
    )
    return tuple(path.as_posix() for path in paths) or None


def _follow_job(request: "Request", noun: str, as_json: bool) -> None:
    from impasto.captioning.job import start_job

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
        raise typer.Exit(INTERRUPTED)
