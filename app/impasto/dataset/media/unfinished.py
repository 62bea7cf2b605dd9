"""A download that broke off can leave zeros in place of the rest, and some decoders take those."""

import os
from typing import BinaryIO

from PIL import Image


def ends_blank(image: Image.Image, file: BinaryIO) -> bool:
    """For a picture that was just opened from `file`."""
    after_header = file.tell()
    try:
        if image.format in ("JPEG", "MPO"):
            if not _zeros_before(file, file.seek(0, os.SEEK_END), 32):
                return False
            file.seek(after_header)
            return b"\xff\xd9" not in file.read()  # Zeros after this end mark are only padding.
        # These have no end mark, and a plain area may be coded as a short run of zeros.
        too_many = 1024 + image.width * image.height // 1000
        if image.format == "WEBP":
            file.seek(4)
            return _zeros_before(file, 8 + int.from_bytes(file.read(4), "little"), too_many)
        if image.format in ("AVIF", "HEIF"):
            return _zeros_before(file, _end_of_media_box(file), too_many)
        return False
    finally:
        file.seek(after_header)


def _zeros_before(file: BinaryIO, end: int, count: int) -> bool:
    if end < count:
        return False
    file.seek(end - count)
    return file.read(count) == bytes(count)


def _end_of_media_box(file: BinaryIO) -> int:
    """0 if the file does not say."""
    start = 0
    while True:
        file.seek(start)
        header = file.read(16)
        length = int.from_bytes(header[:4])
        if length == 1:
            length = int.from_bytes(header[8:])
        if length < 8:
            return 0
        start += length
        if header[4:8] == b"mdat":
            return start
