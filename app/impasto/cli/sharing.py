"""The commands that hand a result to ComfyUI, or make it ready for a website."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from impasto.cli.options import JsonFlag, OverwriteFlag, RunArgument, option
from impasto.cli.results import StepOption, export
from impasto.cli.terminal import err, out, print_json
from impasto_system.actions import action
from impasto_system.errors import Refused

_LICENCE = typer.Option(
    "--licence",
    "--license",
    metavar="ID",
    help="Such as cc-by-4.0, or base for the base model's own. It is remembered.",
)


def publish(
    folder: RunArgument,
    destination: Annotated[Path, option("--out DIR", "A new or empty folder.")],
    step: StepOption = "best",
    name: Annotated[str | None, option("--name TEXT", "The title, and the file's name.")] = None,
    author: Annotated[str | None, option("--author TEXT", "Your name. It is remembered.")] = None,
    description: Annotated[str | None, option("--description TEXT", "What it is for.")] = None,
    licence: Annotated[str | None, _LICENCE] = None,
    triggers: Annotated[
        list[str] | None, option("--trigger WORD", "A trigger word; the run's unless given.")
    ] = None,
    base_model: Annotated[
        str | None, option("--base-model NAME", "The base model's public name or hub id.")
    ] = None,
    cover: Annotated[
        Path | None, option("--cover FILE", "A sample or another picture, never a training photo.")
    ] = None,
    files: Annotated[
        list[Path] | None, option("--picture FILE", "One to show; the step's samples unless given.")
    ] = None,
    share_prompts: Annotated[
        bool, option("--share-prompts", "Share the samples' prompts, which may be your captions.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Make a folder for Civitai or Hugging Face, with samples and a card. It uploads nothing."""
    from impasto.runs.history import find_run
    from impasto.runs.outputs.choosing import find_checkpoint
    from impasto.runs.publishing import publish as publishing
    from impasto.runs.publishing.details import remember_details, suggest_details
    from impasto.runs.publishing.pictures import offer_pictures, picture_at, prompts_of
    from impasto.runs.state import read_state

    run = find_run(folder)
    checkpoint, settings = find_checkpoint(run, step), run.settings()
    given = {
        "name": name,
        "author": author,
        "description": description,
        "licence": licence,
        "triggers": ",".join(triggers) if triggers else None,
        "base_model": base_model,
    }
    suggested = suggest_details(run, settings, checkpoint.metadata)
    details = replace(suggested, **{k: v for k, v in given.items() if v is not None}).checked()
    offer = offer_pictures(run, settings, read_state(run), checkpoint)
    first = [picture_at(cover, offer, run, settings)] if cover else []
    rest = [picture_at(file, offer, run, settings) for file in files or ()] or offer.samples
    pictures = list(dict.fromkeys([*first, *rest]))
    made = publishing.publish(checkpoint, settings, details, pictures, destination, share_prompts)
    remember_details(run, details, chose_licence=licence is not None)
    made, prompts = replace(made, warnings=[*offer.notes, *made.warnings]), prompts_of(pictures)
    if as_json:
        shared = {"prompts": prompts, "prompts_shared": share_prompts}
        print_json(asdict(made) | {"step": checkpoint.step} | shared)
        return
    out.print(f"Step {checkpoint.step} is ready to upload: {made.folder}")
    for file in filter(None, (*made.adapters, made.cover, *made.samples, made.card)):
        out.print(f"  {file.relative_to(made.folder)}")
    if prompts:
        left_out = "Left out, since they may be your captions (--share-prompts shares them):"
        out.print("These prompts are shared with it:" if share_prompts else left_out)
        out.print("\n".join(f"  {prompt}" for prompt in prompts))
    for warning in made.warnings:
        err.print(warning)


def send(
    folder: RunArgument,
    step: StepOption = "best",
    name: Annotated[str, option("--name TEXT", "The file's name in ComfyUI.")] = "",
    subfolder: Annotated[str, option("--subfolder PATH", "A folder in ComfyUI's loras.")] = "",
    comfyui: Annotated[
        Path | None, option("--comfyui DIR", "ComfyUI's folder, unless Impasto knows it.")
    ] = None,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Export a checkpoint into ComfyUI, under a name and in a subfolder that you choose."""
    from impasto.runs.history import find_run
    from impasto.runs.outputs.choosing import find_checkpoint
    from impasto.runs.outputs.comfyui import folder_in_comfyui, typed_file_name, typed_subfolder

    below = typed_subfolder(subfolder) / (typed_file_name(name) or "")
    checkpoint = find_checkpoint(find_run(folder), step)
    path = folder_in_comfyui(_loras(comfyui), checkpoint.metadata.method) / below
    export(folder, str(checkpoint.step), path, overwrite, as_json)


def _loras(comfyui: Path | None) -> Path:
    from impasto.gui.state.preferences import load_preferences
    from impasto.models.library import comfyui_loras
    from impasto.runs.outputs.comfyui import known_loras

    if comfyui:
        return comfyui_loras(comfyui.expanduser().absolute())
    preferences, problem = load_preferences()
    if problem:
        err.print(problem)
    if loras := known_loras(preferences.comfyui_folder):
        return loras
    raise Refused(
        "Impasto does not know where ComfyUI is.",
        "Name its folder with --comfyui.",
        action("have it remembered", "models add", "FOLDER"),
    )
