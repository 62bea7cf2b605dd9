"""Colour that is stated without an ICC profile, and clean apertures."""

import struct

import numpy as np
import pytest
from PIL import Image, ImageCms
from PIL.PngImagePlugin import PngInfo

from impasto.dataset.media.pictures import read_picture
from tests.support.pictures import COLOURS, assert_shows, coded, encoded, put, quarters

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def card(primaries, curve):
    return quarters((255 * coded(COLOURS, primaries, curve)).round())


def png_with(pixels, chunks, **options):
    info = PngInfo()
    for name, body in chunks.items():
        info.add(name, body)
    return encoded(pixels, pnginfo=info, **options)


def stating(kind, pixels, primaries, curve):
    if kind == "PNG":
        return png_with(pixels, {b"cICP": bytes([primaries, curve, 0, 1])})
    if kind == "HEIF":
        stated = {"color_primaries": primaries, "transfer_characteristics": curve}
        return encoded(pixels, kind, quality=-1, chroma=444, **stated)
    content = bytearray(encoded(pixels, kind, quality=100))
    struct.pack_into(">2H", content, content.index(b"nclx") + 4, primaries, curve)
    return content


@pytest.mark.parametrize("kind", ["PNG", "AVIF", "HEIF"])
@pytest.mark.parametrize("space", [(9, 16), (9, 18), (12, 16), (12, 13), (9, 1), (1, 8), (1, 13)])
def test_cicp_colour_becomes_srgb(tmp_path, kind, space):
    file = put(tmp_path / "a.png", stating(kind, card(*space), *space))
    assert_shows(read_picture(file), within=8)


@pytest.mark.parametrize("curve", [16, 18])
def test_highlights_are_compressed_and_not_clipped(tmp_path, curve):
    greys = [coded([(255, 255, 255)], 9, curve, times)[0] for times in (0.18, 1, 2, 4.9)]
    content = stating("PNG", quarters((255 * np.array(greys)).round()), 9, curve)
    assert_shows(read_picture(put(tmp_path / "a.png", content)), [118, 240, 250, 253], within=1)


def test_cicp_outranks_a_pngs_profile_and_keeps_its_transparency(tmp_path):
    pixels = np.dstack([card(9, 16), quarters([255, 255, 255, 0])])
    content = png_with(pixels, {b"cICP": bytes([9, 16, 0, 1])}, icc_profile=SRGB_PROFILE)
    assert_shows(read_picture(put(tmp_path / "a.png", content)), [*COLOURS[:3], 255], within=6)


def test_a_profile_can_name_an_hdr_curve(tmp_path):
    profile = bytearray(SRGB_PROFILE + b"cicp\0\0\0\0" + bytes([9, 16, 0, 1]))
    struct.pack_into(">4s2I", profile, 132, b"cicp", len(SRGB_PROFILE), 12)
    content = encoded(card(9, 16), "TIFF", icc_profile=bytes(profile))
    assert_shows(read_picture(put(tmp_path / "a.tif", content)), within=6)


@pytest.mark.parametrize(
    ("space", "chunks"),
    [
        ((1, 8), {b"gAMA": (100_000).to_bytes(4)}),
        ((1, 13), {b"gAMA": (45_455).to_bytes(4)}),
        ((1, 13), {b"gAMA": (100_000).to_bytes(4), b"sRGB": b"\0"}),
        ((1, 13), {b"gAMA": bytes(4), b"cHRM": bytes(32)}),
        (
            (12, 13),
            {b"cHRM": struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000)},
        ),
    ],
)
def test_a_pngs_gamma_and_chromaticities(tmp_path, space, chunks):
    assert_shows(read_picture(put(tmp_path / "a.png", png_with(card(*space), chunks))), within=3)


def with_aperture(content, *fractions):
    """Puts a clap box in the place of the file's irot box."""
    content = bytearray(content)
    box = struct.pack(">I4s8i", 40, b"clap", *fractions)
    sizes = [content.index(name) - 4 for name in (b"meta", b"iprp", b"ipco")]
    table = content.index(b"iloc") + 4
    # libavif lists where each item starts; libheif gives a base that its extents start from.
    first, row = (12, 18) if content[table + 5] >> 4 else (14, 14)
    starts = [table + first + row * n for n in range(content[table + 7])]
    for at in sizes + starts:
        struct.pack_into(">I", content, at, int.from_bytes(content[at : at + 4]) + len(box) - 9)
    at = content.index(b"irot") - 4
    content[at : at + 9] = box
    return content


@pytest.mark.parametrize("kind", ["AVIF", "HEIF"])
def test_a_clean_aperture_is_cut_out(tmp_path, kind):
    whole, exif = np.zeros((96, 128, 3), np.uint8), Image.Exif()
    whole[4:68, 24:120], exif[274] = quarters(), 3
    content = encoded(whole, kind, exif=exif.tobytes(), quality=95)
    file = put(tmp_path / "a.avif", with_aperture(content, 192, 2, 64, 1, 8, 1, -12, 1))
    picture = read_picture(file)
    assert picture.size == (96, 64)
    assert_shows(picture)
