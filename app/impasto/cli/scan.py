"""`impasto scan`: what a folder would train, and why anything in it would not."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from impasto.cli.terminal import JsonFlag, out, print_json, reporting

if TYPE_CHECKING:
    from impasto.dataset.buckets import Framing
    from impasto.dataset.scan import Item, Scan


def command(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder of pictures.")],
    previews: Annotated[
        Path | None,
        typer.Option(metavar="OUT", help="Write each picture to OUT as the trainer sees it."),
    ] = None,
    resolution: Annotated[
        int, typer.Option(min=32, max=4096, help="Show the buckets for this data.resolution.")
    ] = 1024,
    as_json: JsonFlag = False,
) -> None:
    """Show what will be trained on, and why anything will not."""
    from impasto.dataset.buckets import frame_together
    from impasto.dataset.notices import folder_notices
    from impasto.dataset.previews import require_preview_folder, write_previews
    from impasto.dataset.scan import scan_folder

    if previews:
        previews = previews.expanduser().absolute()
        require_preview_folder(previews)
    with reporting() as reporter:
        scan = scan_folder(folder, reporter)
        written = write_previews(scan, previews, reporter) if previews else {}
    sizes = {item.path: item.size for item in scan.items if item.usable and item.size}
    by_size = frame_together(sizes.values(), resolution, min(64, resolution), upscale=False)
    framings = {path: by_size[size] for path, size in sizes.items()}
    notices = list(folder_notices(scan))

    if as_json:
        items = [_as_json(i, framings.get(i.path), written.get(i.path)) for i in scan.items]
        print_json({"folder": str(scan.root), "items": items, "notices": notices})
        return
    _print_summary(scan, list(framings.values()), resolution)
    for notice in notices:
        out.print(f"\n{notice}")
    if written:
        out.print(f"\nThe previews are in {previews}.")


def _as_json(item: "Item", framing: "Framing | None", preview: Path | None) -> dict[str, Any]:
    width, height = item.size or (None, None)
    return {
        "path": item.path,
        "usable": item.usable,
        "problem": item.problem,
        "width": width,
        "height": height,
        "caption": item.caption.text,
        "caption_lines": len(item.caption.lines),
        "guessed_encoding": item.caption.guessed_encoding,
        "repeats": item.repeats,
        "bucket": framing and framing.bucket,
        "preview": preview and str(preview),
    }


def _print_summary(scan: "Scan", framings: "list[Framing]", resolution: int) -> None:
    from impasto.dataset.notices import counted

    skipped = [item for item in scan.items if not item.usable]
    usable = counted(len(framings), "picture")
    out.print(f"{scan.root}: {usable} to train on, {len(skipped):,} skipped.", style="bold")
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
