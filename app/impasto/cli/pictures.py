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
from impasto.cli.parts import parse_box
from impasto.cli.terminal import INTERRUPTED, can_prompt, err, out, print_json, reporting
from impasto_system.errors import Refused
from impasto_system.text import counted

if TYPE_CHECKING:
    from impasto.captioning.request import CaptionRequest, MaskRequest, Request

FilesArgument = Annotated[list[Path] | None, argument("PICTURE", "Only these, from DIR.")]
NetworkOption = Annotated[
    str | None, option("--model MODEL", "A name, a folder, a file or a Hugging Face id.")
]
CpuFlag = Annotated[bool, option("--cpu", "Leave the GPU alone.")]


def caption(
    folder: FolderArgument,
    files: FilesArgument = None,
    captioner: Annotated[
        Literal["prose", "tags"] | None, option("--captioner", "Sentences, or a list of tags.")
    ] = None,
    purpose: Annotated[
        str | None, option("--purpose WHAT", "Leave out the character, style, object or motion.")
    ] = None,
    base_model: Annotated[
        str | None, option("--for MODEL", "Write as the model that you will train likes it.")
    ] = None,
    overwrite: Annotated[bool, option("--overwrite", "Replace captions.")] = False,
    prepend: Annotated[bool, option("--prepend", "Add before captions.")] = False,
    append: Annotated[bool, option("--append", "Add after captions.")] = False,
    trigger: Annotated[str, option("--trigger WORD", "Put this in front.")] = "",
    length: Annotated[
        Literal["short", "detailed"] | None, option("--length", "Prose: how much to write.")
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
    library: Annotated[
        Literal["onnxruntime", "transformers"] | None, option("--library", "What runs SmolVLM.")
    ] = None,
    server: Annotated[
        str | None, option("--server URL", "Prose: use --model on this OpenAI-compatible server.")
    ] = None,
    allow_upload: Annotated[
        bool, option("--allow-upload", "Let the pictures go to a server on another machine.")
    ] = False,
    dry_run: Annotated[
        bool, option("--dry-run", "Only show the model, its download and the instruction.")
    ] = False,
    cpu: CpuFlag = False,
    extension: CaptionExtensionOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write captions for the pictures that have none."""
    from pydantic import ValidationError

    from impasto.captioning.instructions import form_for
    from impasto.captioning.request import CaptionRequest

    modes = {"replace": overwrite, "prepend": prepend, "append": append}
    if sum(modes.values()) > 1:
        raise Refused("--overwrite, --prepend and --append exclude each other.", "Give one.")
    by_captioner: dict[str, dict[str, Any]] = {
        "prose": {
            "length": length,
            "instruction": instruction,
            "library": library,
            "server": server,
        },
        "tags": {
            "threshold": threshold,
            "character_threshold": character_threshold,
            "block": block,
        },
    }
    if captioner is None:
        is_open = model is None and all(each is None for each in by_captioner["prose"].values())
        captioner = "tags" if is_open and form_for(base_model) == "tags" else "prose"
    if server is not None and (cpu or library):
        raise Refused("--cpu and --library have no effect on a server.", "Leave them out.")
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
            purpose=purpose,
            base_model=base_model,
            may_upload=allow_upload,
            model=model,
            cpu=cpu,
            caption_extension=extension,
            **given,
        )
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{_option(str(first['loc'][0]))} cannot be used."
        raise Refused(cause, f"{first['msg'].removeprefix('Value error, ')}.") from error
    if dry_run:
        _show_plan(request, as_json)
    else:
        _follow_job(_agreed(request), "caption", as_json)


def mask(
    folder: FolderArgument,
    files: FilesArgument = None,
    overwrite: Annotated[bool, option("--overwrite", "Replace masks.")] = False,
    subject: Annotated[
        Literal["all", "largest", "left", "centre", "right"],
        option("--subject", "Which to keep, of several that do not touch."),
    ] = "all",
    box: Annotated[
        str | None, option("--box LEFT,TOP,RIGHT,BOTTOM", "Mask what is in it, in one PICTURE.")
    ] = None,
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
        subject=subject,
        masks=masks,
        model=model,
        cpu=cpu,
    )
    if box is None:
        _follow_job(request, "mask", as_json)
    else:
        _mask_box(request, parse_box(box), as_json)


def _mask_box(request: "MaskRequest", box: tuple[int, int, int, int], as_json: bool) -> None:
    from impasto.captioning.boxed_subject import mask_box

    if len(request.files or ()) != 1 or request.subject != "all":
        raise Refused("--box chooses one subject of one picture.", "Name it, with no --subject.")
    with reporting() as reporter:
        name = mask_box(request, box, reporter)
    if as_json:
        counts = {"done": 1, "written": [name], "kept": 0, "skipped": []}
        print_json({"outcome": "finished", **counts, "provider": None})
    else:
        out.print("Wrote 1 mask.")


def _agreed(request: "CaptionRequest") -> "CaptionRequest":
    """Say where the pictures will go and what will be downloaded, and ask where that matters."""
    from impasto.captioning.destination import Destination
    from impasto.captioning.job import plan_job

    if request.server is not None:
        destination = Destination.of(request.server, request.model)
        if destination.leaves_machine and request.may_upload:
            err.print(destination.line)
        elif destination.leaves_machine and can_prompt():
            if not typer.confirm(f"{destination.line} Send them?", err=True):
                raise Refused("No picture was sent.", "Leave out --server to caption them here.")
            return request.model_copy(update={"may_upload": True})
    elif request.kind == "prose" and (offer := plan_job(request).offer) and offer.download:
        err.print(f"{offer.title} is downloaded once, which is {offer.download}.")
        is_our_choice = not (request.model or offer.is_small)
        if is_our_choice and can_prompt() and not typer.confirm("Go on?", default=True, err=True):
            raise Refused(
                "Nothing was downloaded.", "Name a smaller model, as in --model smolvlm-256m."
            )
    return request


def _show_plan(request: "CaptionRequest", as_json: bool) -> None:
    from impasto.captioning.destination import Destination
    from impasto.captioning.instructions import blocked_tags, form_for
    from impasto.captioning.job import plan_job
    from impasto.captioning.models import known_models

    plan: dict[str, str | None]
    if request.kind == "tags":
        blocked = ", ".join([*request.blocked, *blocked_tags(request.purpose)])
        plan = {"model": request.model or next(iter(known_models("tags"))), "blocked": blocked}
    else:
        if request.server is None and (offer := plan_job(request).offer):
            plan, is_small = {"model": offer.title, "download": offer.download}, offer.is_small
        else:
            server = Destination.of(request.server or "", request.model)
            plan, is_small = {"model": server.model, "destination": server.line}, server.is_small
        _, plan["instruction"] = request.asking(form_for(request.base_model), is_small)
    if as_json:
        print_json(plan)
    else:
        out.print("\n".join(f"{key.capitalize()}: {text}" for key, text in plan.items() if text))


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
