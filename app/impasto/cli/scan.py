"""`impasto scan`: what a folder would train, and why anything in it would not."""

from pathlib import Path
from typing import Annotated

from impasto.cli.options import (
    CaptionExtensionOption,
    JsonFlag,
    MasksOption,
    argument,
    as_folder,
    option,
)
from impasto.cli.terminal import reporting

Paths = list[str] | None


def command(
    folder: Annotated[
        Path, argument("DIR", "A folder of pictures or clips, or a zip.", callback=as_folder)
    ],
    model: Annotated[
        str, option("--model MODEL", "Read clips and choose buckets as this model would.")
    ] = "",
    resolution: Annotated[
        int | None,
        option("--resolution PIXELS", "The model's, or 1024, unless given.", min=32, max=4096),
    ] = None,
    trigger: Annotated[str, option("--trigger WORD", "Name the captions that lack it.")] = "",
    extension: CaptionExtensionOption = None,
    masks: MasksOption = None,
    alpha: Annotated[bool, option("--alpha", "Take each one's transparency as its mask.")] = False,
    before: Annotated[
        Path | None, option("--before FOLDER", "Check edit pairs against these before pictures.")
    ] = None,
    references: Annotated[
        list[Path] | None, option("--references FOLDER", "And against these further references.")
    ] = None,
    previews: Annotated[
        Path | None, option("--previews OUT", "Write each picture to OUT as the trainer sees it.")
    ] = None,
    leave_out: Annotated[
        Paths,
        option("--leave-out PATH", "From now on, do not train on this picture, folder or pattern."),
    ] = None,
    bring_back: Annotated[Paths, option("--bring-back PATH", "Take back --leave-out.")] = None,
    hold_out: Annotated[Paths, option("--hold-out PATH", "From now on, validate on this.")] = None,
    always_train: Annotated[Paths, option("--always-train PATH", "Never hold this out.")] = None,
    automatic: Annotated[Paths, option("--automatic PATH", "Take back either of those.")] = None,
    outliers: Annotated[
        bool, option("--outliers", "Find pictures that do not belong, with the likeness model.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show what will be trained on, why anything will not, and what could be better."""
    from impasto.cli.scan_report import ScanReport
    from impasto.dataset.editing import picture_lists
    from impasto.dataset.folders.previews import require_preview_folder, write_previews
    from impasto.dataset.folders.reading import DatasetPreview
    from impasto.dataset.folders.scan import list_folder
    from impasto.dataset.folders.selection import select
    from impasto.machine.likeness import check_likeness
    from impasto.settings.data import DataFolder, DataSettings
    from impasto.settings.schema import JudgeSettings

    if previews:
        previews = previews.expanduser().absolute()
        require_preview_folder(previews)
    options = DataFolder(
        path=folder,
        masks=masks,
        before=before,
        references=tuple(references or ()),
        caption_extension=extension,
    )
    data = DataSettings(resolution=resolution, trigger=trigger, masks="alpha" if alpha else "auto")
    survey = DatasetPreview.for_model(model, data)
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
        likeness = (
            [check_likeness(scan.usable, JudgeSettings().model, reporter)] if outliers else []
        )
    report = ScanReport(survey, scan, written, [each for each in likeness if each.files])
    if as_json:
        report.print_json()
    else:
        report.print()
