"""Reads what Pillow ignores in a picture file: CICP colour, an AVIF crop, and a zero-filled end."""

import struct
from collections.abc import Iterator
from fractions import Fraction
from typing import BinaryIO, NamedTuple

from PIL import Image

from impasto.dataset.media.cicp import ColourSpace, from_code_points, from_gamma

Box = tuple[int, int, int, int]
# A malformed entry is ignored, as viewers ignore it.
_MALFORMED = (struct.error, KeyError, IndexError, ValueError, ZeroDivisionError)


class PictureHeader(NamedTuple):
    space: ColourSpace | None = None  # Takes the place of any ICC profile.
    crop: Box | None = None  # In the pixels as they are stored.


def read_picture_header(image: Image.Image, file: BinaryIO) -> PictureHeader:
    """Read the colour space and the crop of a picture that was just opened from `file`."""
    try:
        if image.format == "AVIF":
            return _avif_header(image, memoryview(_content(file)))
        if image.format == "PNG" and (stated := _png_cicp(_content(file))):
            primaries, curve, _, full_range = stated
            srgb = ColourSpace() if "icc_profile" in image.info else None
            return PictureHeader(from_code_points(primaries, curve, bool(full_range)) or srgb)
        return PictureHeader(_space_in_info(image))
    except _MALFORMED:
        return PictureHeader()


def ends_blank(image: Image.Image, file: BinaryIO) -> bool:
    """Tell whether an interrupted download left zeros at the end, which decoders would accept."""
    if image.format in ("JPEG", "MPO"):
        content = _content(file)
        # Zeros after the end marker are padding. Skip the header: a thumbnail has a marker too.
        return content.endswith(bytes(32)) and content.find(b"\xff\xd9", file.tell()) < 0
    if image.format == "WEBP":
        content = _content(file)
        coded = memoryview(content)[: 8 + int.from_bytes(content[4:8], "little")]
    elif image.format in ("AVIF", "HEIF"):
        boxes = _boxes(memoryview(_content(file)))
        coded = next((body for name, body in boxes if name == b"mdat"), memoryview(b""))
    else:
        return False
    # These formats have no end marker, and a flat area may be coded as a short run of zeros.
    too_many = 1024 + image.width * image.height // 1000
    return bytes(coded[-too_many:]) == bytes(too_many)


def _content(file: BinaryIO) -> bytes:
    """Read the whole file without moving its position, which the decoder relies on."""
    position = file.tell()
    file.seek(0)
    content = file.read()
    file.seek(position)
    return content


def _space_in_info(image: Image.Image) -> ColourSpace | None:
    info = image.info
    if profile := info.get("icc_profile"):
        return _hdr_in_profile(profile) if isinstance(profile, bytes) else None
    if nclx := info.get("nclx_profile"):
        return from_code_points(nclx["color_primaries"], nclx["transfer_characteristics"])
    if image.format == "PNG" and "srgb" not in info:
        return from_gamma(info.get("gamma"), info.get("chromaticity", ())[2:])
    return None


def _hdr_in_profile(profile: bytes) -> ColourSpace | None:
    """Read an HDR ICC profile's cicp tag. The profile's own tables only approximate the curve."""
    (count,) = struct.unpack_from(">I", profile, 128)
    for name, offset, _ in struct.iter_unpack(">4s2I", profile[132 : 132 + 12 * count]):
        if name == b"cicp":
            space = from_code_points(profile[offset + 8], profile[offset + 9])
            return space if space and space.hdr_curve else None
    return None


def _png_cicp(content: bytes) -> bytes | None:
    at = 8
    while True:
        length, name = struct.unpack_from(">I4s", content, at)
        if name in (b"cICP", b"IDAT"):
            return content[at + 8 : at + 12] if name == b"cICP" else None
        at += length + 12


def _avif_header(image: Image.Image, content: memoryview) -> PictureHeader:
    space, crop = _space_in_info(image), None
    for name, body in _primary_properties(content):
        if name == b"colr" and bytes(body[:4]) == b"nclx":
            stated = from_code_points(*struct.unpack_from(">2H", body, 4))
            if stated and (stated.hdr_curve or not image.info.get("icc_profile")):
                space = stated
        elif name == b"clap":
            crop = _clean_aperture(body, image.size)
    return PictureHeader(space, crop)


def _primary_properties(content: memoryview) -> list[tuple[bytes, memoryview]]:
    """List the main picture's properties, and not a thumbnail's, alpha plane's or gain map's."""
    meta = dict(_boxes(dict(_boxes(content))[b"meta"][4:]))
    primary = int.from_bytes(meta[b"pitm"][4:])
    tables = dict(_boxes(meta[b"iprp"]))
    properties, links = list(_boxes(tables[b"ipco"])), tables[b"ipma"]
    id_size = 4 if links[0] else 2
    code, mask = ("H", 0x7FFF) if links[3] & 1 else ("B", 0x7F)
    at = 8
    while at < len(links):
        item, layout = int.from_bytes(links[at : at + id_size]), f">{links[at + id_size]}{code}"
        at += id_size + 1
        if item == primary:
            numbers = (number & mask for number in struct.unpack_from(layout, links, at))
            return [properties[number - 1] for number in numbers if number]
        at += struct.calcsize(layout)
    return []


def _boxes(content: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    while len(content) >= 8:
        length, name = struct.unpack_from(">I4s", content)
        start = 8
        if length == 1:
            length, start = int.from_bytes(content[8:16]), 16
        length = length if length >= start else len(content)
        yield name, content[start:length]
        content = content[length:]


def _clean_aperture(body: memoryview, size: tuple[int, int]) -> Box | None:
    """Read a crop from four fractions: a width, a height, and how far their centre is moved."""
    numbers = struct.unpack_from(">8i", body)
    width, height, right, down = map(Fraction, numbers[0::2], numbers[1::2])
    left, top = int((size[0] - width) / 2 + right), int((size[1] - height) / 2 + down)
    box = left, top, left + round(width), top + round(height)
    return box if 0 <= left < box[2] <= size[0] and 0 <= top < box[3] <= size[1] else None
