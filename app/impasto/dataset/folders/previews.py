"""Writes previews of pictures as Impasto decodes them, under names that scans ignore."""

from pathlib import Path

from PIL import Image

from impasto.dataset.folders.scan import Item, Scan
from impasto.dataset.folders.walk import PREVIEW_SUFFIX, holds_pictures
from impasto.dataset.media.digests import unchanged
from impasto.dataset.media.pictures import READER_VERSION, within
from impasto_system.errors import Refused
from impasto_system.files import replacing
from impasto_system.progress import Reporter
from impasto_system.threads import map_in_threads

PREVIEW_SIDE = 1024


def require_preview_folder(folder: Path) -> None:
    advice = "Give a new or empty folder for the previews."
    try:
        if holds_pictures(folder):
            raise Refused(f"{folder} holds pictures, and previews would mix with them.", advice)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise Refused(f"Cannot put previews in {folder}: {error.strerror}.", advice) from error


def write_previews(scan: Scan, folder: Path, reporter: Reporter) -> dict[str, Path]:
    """Write any missing previews, and return each usable item's preview by its name."""

    def write(item: Item) -> Path:
        name = f"{item.file.stem[:40]}-{item.content_digest:.12}-{READER_VERSION}{PREVIEW_SUFFIX}"
        if item.size and not (folder / name).exists():
            size = within(item.size, PREVIEW_SIDE)
            with unchanged(item.file, item.digest):
                picture = item.read(size).resize(size, Image.Resampling.LANCZOS)
            with replacing(folder / name) as file:
                picture.save(file, "PNG", compress_level=1)
        return folder / name

    usable, previews = scan.usable, {}
    for item, preview in zip(usable, map_in_threads(write, usable), strict=True):
        previews[item.name] = preview
        reporter.progress("Writing previews", len(previews), len(usable))
    return previews
