"""`impasto scan`: what a folder would train, and why anything in it would not."""

from pathlib import Path
from typing import Annotated

import typer

from impasto.cli.options import CaptionExtensionOption, JsonFlag, MasksOption, ModelOption
from impasto.cli.terminal import reporting


def _paths(purpose: str) -> object:
    return typer.Option(metavar="PATH", help=purpose)


def command(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder of pictures or clips.")],
    model: ModelOption = None,
    resolution: Annotated[
        int | None,
        typer.Option(min=32, max=4096, metavar="PIXELS", help="In place of the model's, or 1024."),
    ] = None,
    trigger: Annotated[
        str, typer.Option(metavar="WORD", help="Name the captions that lack this trigger word.")
    ] = "",
    extension: CaptionExtensionOption = None,
    masks: MasksOption = None,
    alpha: Annotated[
        bool, typer.Option("--alpha", help="Take each picture's transparency as its mask.")
    ] = False,
    before: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Check edit pairs with these originals.")
    ] = None,
    previews: Annotated[
        Path | None,
        typer.Option(metavar="OUT", help="Write each picture to OUT as the trainer sees it."),
    ] = None,
    leave_out: Annotated[
        list[str] | None, _paths("From now on, do not train on this picture, folder or pattern.")
    ] = None,
    bring_back: Annotated[list[str] | None, _paths("Take back --leave-out.")] = None,
    hold_out: Annotated[
        list[str] | None, _paths("From now on, validate on this picture, folder or pattern.")
    ] = None,
    always_train: Annotated[list[str] | None, _paths("From now on, never hold this out.")] = None,
    automatic: Annotated[
        list[str] | None, _paths("Take back --hold-out or --always-train.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what will be trained on, why anything will not, and what could be better."""
    from impasto.cli.scan_report import ScanReport
    from impasto.dataset.editing import picture_lists
    from impasto.dataset.folders.previews import require_preview_folder, write_previews
    from impasto.dataset.folders.scan import list_folder
    from impasto.dataset.folders.selection import select
    from impasto.dataset.folders.survey import Survey
    from impasto.settings.data import DataFolder, DataSettings

    if previews:
        previews = previews.expanduser().absolute()
        require_preview_folder(previews)
    options = DataFolder(path=folder, masks=masks, before=before, caption_extension=extension)
    data = DataSettings(resolution=resolution, trigger=trigger, masks="alpha" if alpha else "auto")
    survey = Survey.for_model(model or "", data)
    if any(patterns := (leave_out, bring_back, automatic, hold_out, always_train)):
        listing = list_folder(options)
        # Every pattern must match before any list is changed.
        leaving, returning, freed, held, trained = (select(listing, p or []) for p in patterns)
        picture_lists.leave_out(listing.root, leaving)
        picture_lists.bring_back(listing.root, returning)
        picture_lists.set_split_choice(listing.root, freed, None)
        picture_lists.set_split_choice(listing.root, held, "hold_out")
        picture_lists.set_split_choice(listing.root, trained, "always_train")
    with reporting() as reporter:
        scan = survey.read(options, reporter)
        written = write_previews(scan, previews, reporter) if previews else {}
    report = ScanReport(survey, scan, written)
    if as_json:
        report.print_json()
    else:
        report.print()
