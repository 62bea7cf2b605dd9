"""The commands for what the user already has: model files, and other trainers' configs."""

import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from impasto.cli.options import JsonFlag, OverwriteFlag, argument, listing_group, option
from impasto.cli.terminal import out, print_json, program, reporting
from impasto_system.files import refuse_to_replace
from impasto_system.paths import quoted

if TYPE_CHECKING:
    from impasto.models.inventory import LibraryModel

Folder = Annotated[Path, argument("FOLDER", "ComfyUI's or Forge's folder, or any with models.")]
Model = Annotated[str, argument("MODEL", "A model, as for `train --model`.")]
Expert = Annotated[str | None, option("--expert NAME", "Wan 2.2 A14B: high_noise or low_noise.")]
Vram = Annotated[float | None, option("--vram GIB", "Say what fits this much VRAM.", min=1)]
_HEADINGS = {"model": "Your models", "part": "Parts", "unusable": "Cannot be trained"}


def list_models(vram: Vram = None, as_json: JsonFlag = False) -> None:
    """Show your models and the catalog: what each is good for, what it lacks, and if it fits."""
    _report(as_json, vram, with_catalog=True)


def _report(as_json: bool, vram: float | None = None, with_catalog: bool = False) -> None:
    from impasto.machine.model_list import listed_catalog, listed_own, plan_fits
    from impasto.models.inventory import take_inventory
    from impasto.models.library import library_folders, problems

    folders, entries = library_folders(), take_inventory()
    catalog = listed_catalog() if with_catalog else []
    listed = [*listed_own(entries), *catalog]
    fits = plan_fits((each.family for each in listed), vram_gib=vram)
    if as_json:
        files = {"folders": folders, "files": [*map(asdict, entries)], "problems": problems()}
        print_json(
            files | {"models": [asdict(m) | {"fit": asdict(fits[m.family])} for m in listed]}
        )
        return
    if catalog:
        out.print("Catalog", style="bold")
        for each in catalog:
            licence = f"{each.licence}, gated" if each.is_gated else each.licence
            out.print(f"  {each.source}: {each.title}\n    {each.good_for}")
            out.print(f"    {fits[each.family].headline}. {each.whereabouts}. Licence: {licence}")
        out.print("`impasto plan --model NAME` says more of how one fits.\n")
    _print_library(entries, {family: fit.headline for family, fit in fits.items()})


def _print_library(entries: "list[LibraryModel]", fits: dict[str, str]) -> None:
    from impasto.models.library import library_folders, problems

    folders = library_folders()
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
            fit = f". {fits[entry.family]}" if entry.family else ""
            out.print(f"  {entry.path}\n    {entry.title}{fit}{lacks}")
    if any(entry.missing for entry in entries):
        out.print("\n`impasto models fetch FILE` downloads only what a model lacks.")


models = listing_group(
    "List the models to train: the catalog's, and yours in ComfyUI, Forge or any folder.",
    list_models,
)


@models.command()
def add(folder: Folder, as_json: JsonFlag = False) -> None:
    """Remember a folder. Its files are read where they are, and never changed."""
    from impasto.models.library import add_folder

    add_folder(folder)
    _report(as_json)


@models.command()
def remove(folder: Folder, as_json: JsonFlag = False) -> None:
    """Forget a folder. Nothing in it is deleted."""
    from impasto.models.library import remove_folder

    remove_folder(folder)
    _report(as_json)


@models.command()
def show(model: Model, expert: Expert = None, as_json: JsonFlag = False) -> None:
    """Show what a model is, and which file each of its parts comes from."""
    from impasto.models.distilled import title_of, untrainable
    from impasto.models.hub.download import source_of_parts
    from impasto.models.lookup import describe_model
    from impasto.models.single_file.lineage import derivative_of
    from impasto.settings.overrides import build_settings

    settings = build_settings({"model": {"expert": expert}}).model
    found = describe_model(model, settings)
    derivative = untrainable(derivative_of(found), found, settings)
    refusal = derivative and derivative.refusal("It").cause
    parts = found.folders | {name: part.place for name, part in found.parts.items()}
    if as_json:
        facts = {"family": found.spec.full_name, "parts": parts, "missing": found.missing}
        print_json(facts | {"refused": refusal, "passed_over": found.passed_over})
        return
    out.print(f"{title_of(found, settings)} ({found.spec.full_name})")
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


@models.command()
def fetch(model: Model, expert: Expert = None, as_json: JsonFlag = False) -> None:
    """Download what a model lacks, and nothing else."""
    from impasto.models.lookup import fetch_model
    from impasto.settings.overrides import build_settings

    with reporting() as reporter:
        fetch_model(model, reporter, build_settings({"model": {"expert": expert}}).model)
    show(model, expert, as_json)


def import_(
    file: Annotated[
        Path,
        argument(
            "FILE", "A config of sd-scripts, kohya_ss, musubi-tuner, OneTrainer or ai-toolkit."
        ),
    ],
    destination: Annotated[Path, option("--out CONFIG", "The TOML file to write.")],
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Turn another trainer's config into Impasto's, and say what became of each setting."""
    from impasto.importers.import_config import import_config
    from impasto.importers.report import LEGEND, readable
    from impasto.settings.presets import write_preset

    file, path = file.expanduser().absolute(), destination.expanduser().absolute()
    with reporting() as reporter:
        imported = import_config(file, reporter)
    refuse_to_replace(path, overwrite, inputs=imported.files, verb="import")
    write_preset(path, imported.overrides)
    if as_json:
        entries = [asdict(entry) for entry in imported.entries]
        facts = {"tool": imported.tool, "like": imported.like, "missing": imported.missing}
        lead = {"differences": imported.differences, "config": path}
        print_json(lead | facts | {"settings": entries})
        return
    wrapper = textwrap.TextWrapper(
        out.width, "  ", "      ", break_long_words=False, break_on_hyphens=False
    )
    parts = readable(imported.entries, imported.differences)
    urgent = [part for part in parts if part.fate == "attention"]
    height = sum(len(wrapper.wrap(line)) for part in parts for line in part.lines)
    # A long report scrolls off the screen, so its urgent parts are repeated at the end.
    for part in [*parts, *urgent] if out.is_terminal and height > out.height // 2 else parts:
        out.print(part.heading, style="yellow" if part.fate == "attention" else "bold")
        for line in part.lines:
            out.print(wrapper.fill(line))
        out.print()
    options = {"model.source": f"--model {imported.like}", "data.folders": "--data FOLDER"}
    needed = "".join(f" {options[key]}" for key in imported.missing)
    out.print(f"Imported from {imported.tool} into {path}.\n{LEGEND}")
    headings = " and ".join(f'"{part.heading.partition(" (")[0]}"' for part in urgent)
    when = f"Read {headings} above. Then" if urgent else "To train"
    out.print(f"{when}: {program()} train {quoted(path)}{needed}")
