"""`impasto scan`: what a folder would train, and why anything in it would not."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from impasto.cli.caption import MasksOption
from impasto.cli.options import CaptionExtensionOption
from impasto.cli.terminal import JsonFlag, out, print_json, reporting

if TYPE_CHECKING:
    from impasto.dataset.editing.picture_lists import SplitChoice
    from impasto.dataset.examples.buckets import Framing
    from impasto.dataset.folders.health import Finding
    from impasto.dataset.folders.pairing import Before
    from impasto.dataset.folders.scan import Item, Scan
    from impasto.settings.data import DataSettings

_SHOWN_OF_A_KIND = 10


def command(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder of pictures or clips.")],
    previews: Annotated[
        Path | None,
        typer.Option(metavar="OUT", help="Write each picture to OUT as the trainer sees it."),
    ] = None,
    resolution: Annotated[
        int,
        typer.Option(
            min=32, max=4096, metavar="PIXELS", help="Check against this data.resolution."
        ),
    ] = 1024,
    trigger: Annotated[
        str, typer.Option(metavar="WORD", help="Name the captions that lack this trigger word.")
    ] = "",
    masks: MasksOption = None,
    alpha: Annotated[
        bool, typer.Option("--alpha", help="Take each picture's transparency as its mask.")
    ] = False,
    leave_out: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH", help="From now on, do not train on this picture, folder or pattern."
        ),
    ] = None,
    bring_back: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Take back --leave-out.")
    ] = None,
    as_json: JsonFlag = False,
    before: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", help="Check edit pairs against this folder of before pictures."
        ),
    ] = None,
    extension: CaptionExtensionOption = None,
    hold_out: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH", help="From now on, validate on this picture, folder or pattern."
        ),
    ] = None,
    always_train: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="From now on, never hold this out.")
    ] = None,
    automatic: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Take back --hold-out or --always-train."),
    ] = None,
) -> None:
    """Show what will be trained on, why anything will not, and what could be better."""
    from impasto.dataset.examples.buckets import frame_together
    from impasto.dataset.folders.health import check_health
    from impasto.dataset.folders.mask_sources import find_masks
    from impasto.dataset.folders.notices import (
        content_notices,
        folder_notices,
        listed,
        unused_notices,
    )
    from impasto.dataset.folders.pairing import find_pairs
    from impasto.dataset.folders.previews import require_preview_folder, write_previews
    from impasto.dataset.folders.reading import skip_short_clips
    from impasto.dataset.folders.scan import scan_folder
    from impasto.dataset.media.formats import is_clip
    from impasto.settings.data import DataFolder, DataSettings

    if previews:
        previews = previews.expanduser().absolute()
        require_preview_folder(previews)
    with reporting() as reporter:
        if leave_out or bring_back or hold_out or always_train or automatic:
            sides: dict[SplitChoice | None, list[str]] = {
                None: automatic or [],
                "hold_out": hold_out or [],
                "always_train": always_train or [],
            }
            _choose(folder, leave_out or [], bring_back or [], sides)
        scan = skip_short_clips(scan_folder(folder, reporter, caption_extension=extension))
        masked = find_masks(scan, "alpha" if alpha else "auto", masks, reporter)
        paired = find_pairs(masked.scan, before, reporter)
        scan = paired.scan
        written = write_previews(scan, previews, reporter) if previews else {}
    sizes = {item.path: item.size for item in scan.items if item.usable and item.size}
    step = min(64, resolution)
    by_size = frame_together(sizes.values(), resolution, step, upscale=False)
    framings = {path: by_size[size] for path, size in sizes.items()}
    notices = [*folder_notices(scan), *masked.notices, *paired.notices]
    if animations := [i.path for i in scan.items if i.usable and i.timing and not is_clip(i.path)]:
        notices.append(
            f"Animations are clips for a video model, and other models take only their first "
            f"frame: {listed(animations)}."
        )
    folders = (DataFolder(path=scan.root, before=before),)
    data = DataSettings(folders=folders, resolution=resolution, trigger=trigger)
    findings = check_health([scan], data, step)
    notices += _split_notices(scan, data)

    if as_json:
        items = [
            _as_json(i, framings.get(i.path), written.get(i.path), paired.befores.get(i.path))
            for i in scan.items
        ]
        health = [
            {
                "kind": each.kind,
                "paths": _paths(each, scan),
                "problem": each.problem,
                "remedy": each.remedy,
            }
            for each in findings
        ]
        report = {"folder": str(scan.root), "items": items, "notices": notices, "health": health}
        print_json(report | {"unmatched_before": [str(file) for file in paired.unmatched]})
        return
    _print_summary(scan, list(framings.values()), resolution)
    _print_split_choices(scan)
    in_health = {*unused_notices(scan), *content_notices(scan)}
    for notice in notices:
        if notice not in in_health:
            out.print(f"\n{notice}")
    _print_health(findings, scan)
    if written:
        out.print(f"\nThe previews are in {previews}.")


def _choose(
    folder: Path,
    to_leave_out: list[str],
    to_bring_back: list[str],
    sides: "dict[SplitChoice | None, list[str]]",
) -> None:
    from impasto.dataset.editing.picture_lists import bring_back, leave_out, set_split_choice
    from impasto.dataset.folders.scan import list_folder
    from impasto.dataset.folders.selection import select

    listing = list_folder(folder)
    leaving, returning = select(listing, to_leave_out), select(listing, to_bring_back)
    chosen = {choice: select(listing, names) for choice, names in sides.items()}
    leave_out(listing.root, [item.path for item in leaving])
    bring_back(listing.root, [item.path for item in returning])
    for choice, items in chosen.items():
        set_split_choice(listing.root, [item.path for item in items], choice)


def _split_notices(scan: "Scan", data: "DataSettings") -> list[str]:
    """Not a refusal, since a run may train on other folders beside this one."""
    from impasto.dataset.examples.split import choose_split, ranked_groups
    from impasto.settings.schema import Settings
    from impasto_system.errors import Refused

    usable = [item for item in scan.items if item.usable]
    if any(item.split_choice for item in usable):
        try:
            choose_split(ranked_groups([scan], data, Settings().train.revision), usable, None)
        except Refused as error:
            return [f"A run on this folder alone is refused. {error}"]
    return []


def _paths(finding: "Finding", scan: "Scan") -> list[str]:
    return [file.relative_to(scan.root).as_posix() for file in finding.files]


def _print_health(findings: "list[Finding]", scan: "Scan") -> None:
    from impasto.dataset.folders.notices import listed

    for kind in dict.fromkeys(finding.kind for finding in findings):
        alike = [finding for finding in findings if finding.kind == kind]
        out.print()
        for finding in alike[:_SHOWN_OF_A_KIND]:
            out.print(f"{finding.problem.removesuffix('.')}: {listed(_paths(finding, scan))}")
        if len(alike) > _SHOWN_OF_A_KIND:
            out.print(f"And {len(alike) - _SHOWN_OF_A_KIND:,} more such groups.")
        out.print(f"  {alike[0].remedy}", style="cyan")
    if findings:
        out.print("\n--leave-out PATH keeps a picture out of training. --json lists every path.")
    elif any(item.usable for item in scan.items):
        out.print("\nThe health check found nothing.")


def _as_json(
    item: "Item", framing: "Framing | None", preview: Path | None, before: "Before | None"
) -> dict[str, Any]:
    width, height = item.size or (None, None)
    return {
        "path": item.path,
        "usable": item.usable,
        "problem": item.problem,
        "width": width,
        "height": height,
        "frames": item.timing and item.timing.frames,
        "fps": item.timing and item.timing.fps,
        "duration": item.timing and item.timing.seconds,
        "before": before and str(before.file),
        "caption": item.caption.text,
        "caption_lines": len(item.caption.lines),
        "guessed_encoding": item.caption.guessed_encoding,
        "caption_source": item.caption_source,
        "mask": item.mask_name,
        "left_out": item.left_out,
        "split_choice": item.split_choice,
        "repeats": item.repeats,
        "bucket": framing and framing.bucket,
        "preview": preview and str(preview),
    }


def _print_summary(scan: "Scan", framings: "list[Framing]", resolution: int) -> None:
    from impasto.dataset.folders.notices import counted_media

    skipped = [item for item in scan.items if not item.usable and not item.left_out]
    left_out = [item.path for item in scan.items if item.left_out]
    usable = counted_media([item.timing for item in scan.items if item.usable])
    by_choice = f", {len(left_out):,} left out" if left_out else ""
    counts = f"{usable} to train on, {len(skipped):,} skipped{by_choice}"
    out.print(f"{scan.root}: {counts}.", style="bold")
    if not scan.items:
        out.print("Choose a folder of JPEG, PNG, WebP, HEIC or AVIF files.")
    if buckets := Counter(framing.bucket for framing in framings).most_common():
        out.print(f"\nBuckets at a resolution of {resolution}:")
        for (width, height), count in buckets:
            bar = "#" * max(1, round(30 * count / buckets[0][1]))
            out.print(f"  {width:>5} x {height:<5}{count:>7,}  {bar}")
    if skipped:
        out.print("\nSkipped:")
        for item in skipped:
            out.print(f"  {item.path}: {item.problem}")
    if left_out:
        out.print("\nLeft out, until --bring-back:")
        for path in left_out:
            out.print(f"  {path}")


def _print_split_choices(scan: "Scan") -> None:
    for choice, title in (("hold_out", "Held out"), ("always_train", "Always trained on")):
        if paths := [i.path for i in scan.items if i.usable and i.split_choice == choice]:
            out.print(f"\n{title}, until --automatic:")
            for path in paths:
                out.print(f"  {path}")
