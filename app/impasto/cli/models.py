"""`impasto models`"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from impasto.cli.terminal import JsonFlag, out, print_json, reporting

if TYPE_CHECKING:
    from impasto.settings.schema import ModelSettings

command = typer.Typer(help="Use the models that you already have, in ComfyUI, Forge or any folder.")
Folder = Annotated[
    Path, typer.Argument(metavar="FOLDER", help="ComfyUI's or Forge's folder, or any with models.")
]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model, as for `train --model`.")]
Expert = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Wan 2.2 A14B: only high_noise or low_noise, as model.expert."
    ),
]
_HEADINGS = {"model": "Models", "part": "Parts", "unusable": "Cannot be trained"}


@command.callback(invoke_without_command=True)
def _list_unless_asked_more(context: typer.Context, as_json: JsonFlag = False) -> None:
    if context.invoked_subcommand is None:
        list_models(as_json)


@command.command("list")
def list_models(as_json: JsonFlag = False) -> None:
    """Show what the library's folders hold, and what each model lacks."""
    from impasto.models.inventory import take_inventory
    from impasto.models.library import library_folders, problems

    folders, entries = library_folders(), take_inventory()
    if as_json:
        files = [asdict(entry) | {"path": str(entry.path)} for entry in entries]
        print_json({"folders": [*map(str, folders)], "files": files, "problems": problems()})
        return
    if not folders:
        out.print("The library is empty. `impasto models add FOLDER` adds ComfyUI's or any other.")
    for folder in folders:
        out.print(f"Folder: {folder}{'' if folder.is_dir() else ' (not there now)'}")
    for problem in problems():
        out.print(problem, style="yellow")
    for kind, heading in _HEADINGS.items():
        if listed := [entry for entry in entries if entry.kind == kind]:
            out.print(f"\n{heading}", style="bold")
        for entry in listed:
            lacks = f". Lacks: {', '.join(entry.missing)}" if entry.missing else ""
            out.print(f"  {entry.path}\n    {entry.title}{lacks}")
    if any(entry.missing for entry in entries):
        out.print("\n`impasto models fetch FILE` downloads only what a model lacks.")


@command.command()
def add(folder: Folder, as_json: JsonFlag = False) -> None:
    """Remember a folder. Its files are read where they are, and never changed."""
    from impasto.models.library import add_folder

    add_folder(folder)
    list_models(as_json)


@command.command()
def remove(folder: Folder, as_json: JsonFlag = False) -> None:
    """Forget a folder. Nothing in it is deleted."""
    from impasto.models.library import remove_folder

    remove_folder(folder)
    list_models(as_json)


@command.command()
def show(model: Model, expert: Expert = None, as_json: JsonFlag = False) -> None:
    """Show what a model is, and which file each of its parts comes from."""
    from impasto.models.hub.download import source_of_parts
    from impasto.models.lookup import describe_model
    from impasto.models.single_file.lineage import derivative_of

    found = describe_model(model, _settings(expert))
    derivative = derivative_of(found)
    refusal = derivative and derivative.refusal("It").cause
    places = found.folders | {name: part.place for name, part in found.parts.items()}
    parts = {name: str(place) for name, place in places.items()}
    if as_json:
        about = {"family": found.spec.full_name, "parts": parts, "missing": found.missing}
        print_json(about | {"refused": refusal, "passed_over": found.passed_over})
        return
    out.print(f"{found.spec.title} ({found.spec.full_name})")
    if refusal:
        out.print(refusal, style="yellow")
    for name, place in parts.items():
        out.print(f"  {name:17} {place}")
    for name, title in found.missing.items():
        out.print(f"  {name:17} no {title} here; {source_of_parts(found.spec)} has it")
    for reason in found.passed_over:
        out.print(reason)
    if found.missing:
        out.print("`impasto models fetch` downloads just that, and so does the first run.")
    if found.spec.components.autoencoder in found.missing:
        out.print("A VAE is found only if its name says whose it is. model.vae takes any.")


@command.command()
def fetch(model: Model, expert: Expert = None, as_json: JsonFlag = False) -> None:
    """Download what a model lacks, and nothing else."""
    from impasto.models.lookup import fetch_model

    with reporting() as reporter:
        fetch_model(model, reporter, _settings(expert))
    show(model, expert, as_json)


def _settings(expert: str | None) -> "ModelSettings":
    from impasto.settings.overrides import build_settings

    return build_settings({"model": {"expert": expert}}).model
