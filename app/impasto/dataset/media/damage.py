"""Finds damage inside a JPEG or PNG file, which Pillow would silently decode to wrong pixels."""

import re
from pathlib import Path

import simplejpeg
from PIL import Image

from impasto.dataset.media import formats
from impasto.dataset.media.pictures import UnusablePicture

_STRAY_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0x(\w\w)")
_AFTER_PIXELS = re.compile(r"d[0-79]")  # A restart marker, or the end mark.
_BETWEEN_SCANS = ("c4", "da")
# Some cameras leave a few stray bytes after an intact picture.
_MOST_STRAY_BYTES = 64


def check_inside(path: Path) -> bool:
    """Raise UnusablePicture for certain damage. Return whether the file is merely suspect."""
    kind = formats.format_of(formats.first_bytes(path))
    if kind == "PNG":
        _check_png(path)
    return kind == "JPEG" and _check_jpeg(path)


def _check_png(path: Path) -> None:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            image.verify()
    except (SyntaxError, OSError) as error:
        if "checksum in b'IDAT'" in str(error):  # What follows the pixels does not matter.
            raise _damaged(path, "a checksum is wrong") from error


def _check_jpeg(path: Path) -> bool:
    content = path.read_bytes()
    try:
        has_inks = simplejpeg.decode_jpeg_header(content)[2] in ("CMYK", "YCCK")
        # At the smallest scale all the data is still read, and little is computed.
        simplejpeg.decode_jpeg(content, "CMYK" if has_inks else "GRAY", min_height=1, min_width=1)
    except ValueError as error:
        warning = str(error)
    except KeyError:  # A chroma subsampling that simplejpeg has no name for.
        return False
    else:
        return False
    if stray := _STRAY_BYTES.search(warning):
        count, marker = int(stray[1]), stray[2]
        if not _follows_pixels(path, marker) or (marker == "d9" and _is_padded(content, count)):
            return False
        if count <= _MOST_STRAY_BYTES:
            return True
    elif "Corrupt JPEG data" not in warning:
        return "Inconsistent progression" in warning  # The rest are oddities of the header.
    raise _damaged(path, warning.rpartition(": ")[2])


def _follows_pixels(path: Path, marker: str) -> bool:
    if marker not in _BETWEEN_SCANS:
        return bool(_AFTER_PIXELS.fullmatch(marker))
    with Image.open(path, formats=["JPEG"]) as image:
        return "progressive" in image.info


def _is_padded(content: bytes, count: int) -> bool:
    """Tell whether the stray bytes are zeros, and no further zeros were decoded as data."""
    end = b"\xff\xd9"
    return bytes(count) + end in content and bytes(count + _MOST_STRAY_BYTES) + end not in content


def _damaged(path: Path, detail: str) -> UnusablePicture:
    advice = f"{formats.COPY_AGAIN} If it looks right, save it again in an editor."
    return UnusablePicture(path, f"it is damaged inside ({detail})", advice)
