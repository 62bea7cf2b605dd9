"""Writes pictures as the reader sees them, under names that no scan takes for items."""

from pathlib import Path, PurePosixPath

from PIL import Image

from impasto.dataset.folders.scan import Item, Scan
from impasto.dataset.folders.walk import PREVIEW_SUFFIX, holds_pictures
from impasto.dataset.media.digests import unchanged
from impasto.dataset.media.pictures import READER_VERSION, Size, read_picture
from impasto_system.errors import Refused
from impasto_system.files import replacing
from impasto_system.progress import SILENT, Reporter
from impasto_system.threads import map_in_threads

PREVIEW_SIDE = 1024


def require_preview_folder(folder: Path) -> None:
    remedy = "Give a new or empty folder for the previews."
    try:
        if holds_pictures(folder):
            raise Refused(f"{folder} holds pictures, and previews would mix with them.", remedy)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise Refused(f"Cannot put previews in {folder}: {error.strerror}.", remedy) from error


def write_previews(scan: Scan, folder: Path, reporter: Reporter = SILENT) -> dict[str, Path]:
    """The preview of each usable item, by its path. One that is already there is left alone."""
    require_preview_folder(folder)

    def write(item: Item) -> Path:
        stem = PurePosixPath(item.path).stem[:40]
        preview = folder / f"{stem}-{item.digest:.12}-{READER_VERSION}{PREVIEW_SUFFIX}"
        if item.size and not preview.exists():
            with unchanged(scan.root / item.path, item.digest):
                picture = _shrunk(scan.root / item.path, item.size)
            with replacing(preview) as file:
                picture.save(file, "PNG", compress_level=1)
        return preview

    usable = [item for item in scan.items if item.usable]
    previews = {}
    for item, preview in zip(usable, map_in_threads(write, usable), strict=True):
        previews[item.path] = preview
        reporter.progress("Writing previews", len(previews), len(usable))
    return previews


def _shrunk(path: Path, size: Size) -> Image.Image:
    scale = min(1, PREVIEW_SIDE / max(size))
    wanted = (max(1, round(size[0] * scale)), max(1, round(size[1] * scale)))
    return read_picture(path, at_least=wanted).resize(wanted, Image.Resampling.LANCZOS)
