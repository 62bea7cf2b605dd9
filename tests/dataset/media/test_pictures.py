import io
import os
import struct

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageCms, ImageFile

from impasto.dataset.media.appearance import examine
from impasto.dataset.media.pictures import UnusablePicture, read_picture
from tests.support.pictures import COLOURS, SIZE, WHITE, assert_shows, encoded, png, put, quarters

pytestmark = pytest.mark.filterwarnings("ignore:::PIL.Image", "ignore:Corrupt EXIF")

GREYS = [20, 90, 150, 230]
FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "JPEG2000", "PPM", "TGA"]
# For each value of the tag, how the upright pixels are stored.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: a[:, ::-1].swapaxes(0, 1),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: a[::-1].swapaxes(0, 1),
}


@pytest.fixture
def read(tmp_path):
    """Every file is named .jpg, so only its content can choose the decoder."""
    return lambda content, **options: read_picture(put(tmp_path / "a.jpg", content), **options)


def tiff(samples, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, samples, **options)
    return buffer.getvalue()


def linear_profile(grey=False):
    """sRGB's primaries with no gamma curve, so that ignoring it gives far too dark colours."""
    srgb = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    curve = srgb.index(b"para")
    srgb[curve : curve + 12] = b"curv" + bytes(8)
    if grey:
        srgb[16:20] = b"GRAY"
        return bytes(srgb).replace(b"rTRC", b"kTRC")
    return bytes(srgb)


def linear(levels):
    return np.round(((np.array(levels) / 255 + 0.055) / 1.055) ** 2.4 * 255)


@pytest.mark.parametrize("kind", FORMATS)
def test_the_decoder_is_chosen_by_content(read, kind):
    picture = read(encoded(quarters(), kind))
    assert picture.size == SIZE
    assert_shows(picture)


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "LZW", "FLOAT"])
def test_orientation_is_applied_exactly_once(tmp_path, kind, orientation):
    stored = np.ascontiguousarray(STORED[orientation](quarters()))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    if kind == "FLOAT":
        tag = (ExifTags.Base.Orientation, "H", 1, orientation)
        content = tiff(stored / 255, photometric="rgb", extratags=[tag])
    elif kind == "LZW":
        content = encoded(stored, "TIFF", exif=exif.tobytes(), compression="tiff_lzw")
    else:
        content = encoded(stored, kind, exif=exif.tobytes())
    path = put(tmp_path / "a.jpg", content)

    assert examine(path)[0] == read_picture(path).size == SIZE
    assert_shows(read_picture(path))
    reduced = read_picture(path, at_least=(40, 10))
    assert reduced.size == (48, 32)
    assert_shows(reduced)
    assert ExifTags.Base.Orientation not in reduced.getexif()


@pytest.mark.parametrize("exif", [b"Exif\0\0MM\0*\xff\xff\xff\xff", b"Exif\0\0nonsense"])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_broken_metadata_does_not_cost_the_picture(read, kind, exif):
    assert_shows(read(encoded(quarters(), kind, exif=exif, icc_profile=b"not a profile")))


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "AVIF", "HEIF", "TIFF", "TGA", "JPEG2000"])
@pytest.mark.parametrize("at_least", [None, (8, 8)])
def test_alpha_is_laid_on_white(read, kind, at_least):
    pixels = quarters([(210, 50, 40, 255), (0, 99, 0, 0), (0, 0, 0, 128), (9, 9, 9, 0)])
    assert_shows(read(encoded(pixels, kind), at_least=at_least), [COLOURS[0], WHITE, 127, WHITE])


def test_transparency_without_an_alpha_channel(read):
    indexed = Image.fromarray(quarters([0, 1, 2, 3]))
    indexed.putpalette(np.ravel(COLOURS).tolist())
    holed = [COLOURS[0], WHITE, *COLOURS[2:]]
    assert_shows(read(encoded(indexed, "PNG", transparency=1)), holed)
    assert_shows(read(encoded(indexed, "PNG", transparency=b"\xff\0\xff\xff")), holed)
    assert_shows(read(encoded(indexed, "GIF", transparency=1)), holed)
    assert_shows(read(encoded(quarters(), transparency=COLOURS[1])), holed)
    assert_shows(read(encoded(quarters(GREYS), transparency=90)), [20, 255, 150, 230])


def test_a_transparent_colour_at_other_depths(read):
    deep = quarters(dtype=np.uint16) * 257
    rows = [row.astype(">u2").tobytes() for row in deep]
    assert_shows(read(png(SIZE, 16, 2, rows, key=deep[0, 0].tolist())), [WHITE, *COLOURS[1:]])
    rows = [row.astype(">u2").tobytes() for row in quarters(GREYS, dtype=np.uint16) * 257]
    assert_shows(read(png(SIZE, 16, 0, rows, key=[20 * 257])), [255, *GREYS[1:]])
    rows = [row.tobytes() for row in quarters([0x11, 0x55, 0x99, 0xDD], (48, 64))]
    assert_shows(read(png(SIZE, 4, 0, rows, key=[5])), [0x11, 255, 0x99, 0xDD])


def test_hidden_colours_do_not_bleed_into_a_reduced_picture(read):
    pixels = np.full((64, 64, 4), 255, dtype=np.uint8)
    pixels[::2] = (0, 255, 0, 0)
    assert np.asarray(read(encoded(pixels), at_least=(8, 8))).min() >= 254


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
def test_a_colour_profile_is_converted_to_srgb(read, kind):
    picture = read(
        encoded(quarters(linear(COLOURS)), kind, icc_profile=linear_profile(), quality=95)
    )
    assert_shows(picture)
    assert "icc_profile" not in picture.info


def test_profiles_of_grey_indexed_and_transparent_pictures(read):
    assert_shows(read(encoded(quarters(linear(GREYS)), icc_profile=linear_profile(True))), GREYS)
    stored = Image.fromarray(quarters(linear(COLOURS)))
    assert_shows(read(encoded(stored.quantize(4), icc_profile=linear_profile())))
    assert_shows(read(encoded(stored.convert("RGBA"), icc_profile=linear_profile())))


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
@pytest.mark.parametrize("profile", [None, linear_profile()], ids=["none", "one for RGB"])
def test_cmyk_without_its_profile_follows_the_plain_formula(read, kind, profile):
    inks = quarters([(255, 0, 0, 0), (0, 0, 0, 255), (0, 0, 0, 0), (0, 128, 255, 128)])
    content = encoded(Image.frombytes("CMYK", SIZE, inks.tobytes()), kind, icc_profile=profile)
    assert_shows(read(content), [(0, 255, 255), 0, WHITE, (127, 63, 0)])


def test_cmyk_follows_its_profile(read):
    """A press on which full ink of any kind prints the middle grey L* = 50."""
    ramp = bytes(range(256))
    table = b"".join(bytes([128 if corner else 255, 128, 128]) for corner in range(16))
    matrix = (np.eye(3) * 65536).astype(">i4").tobytes()
    lut = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + matrix + ramp * 4 + table + ramp * 3
    header = (
        struct.pack(">I4xI", 144 + len(lut), 0x02100000) + b"prtrCMYKLab " + bytes(12) + b"acsp"
    )
    profile = header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(lut)) + lut
    inks = quarters([(255, 0, 0, 0), (0, 255, 0, 0), (0, 0, 0, 0), (0, 0, 255, 0)])
    picture = read(
        encoded(Image.frombytes("CMYK", SIZE, inks.tobytes()), "TIFF", icc_profile=profile)
    )
    assert np.ptp(np.asarray(picture), axis=2).max() <= 3
    assert picture.getpixel((0, 0))[0] < 130 < 250 < picture.getpixel((0, 63))[0]


@pytest.mark.parametrize(
    ("kind", "dtype", "white", "options"),
    [
        ("PNG", np.uint16, 65535, {}),
        ("PPM", np.uint16, 65535, {}),
        ("JPEG2000", np.uint16, 65535, {}),
        ("TIFF", np.uint16, 65535, {"compression": "tiff_lzw"}),
        ("TIFF", np.float32, 1, {"compression": "tiff_lzw"}),
        ("TIFF", np.float32, 255, {}),
        ("TIFF", np.int32, 65535, {}),
    ],
)
def test_deep_grey_is_scaled_and_not_clipped(read, kind, dtype, white, options):
    samples = quarters(np.array(GREYS) / 255 * white, dtype=dtype)
    assert_shows(read(encoded(samples, kind, **options)), GREYS, within=1)


def test_a_dark_deep_picture_stays_dark(read):
    assert_shows(read(encoded(quarters([0, 100, 200, 250], dtype=np.uint16))), [0] * 4, within=1)


@pytest.mark.parametrize("planes", [False, True])
@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2", "u4", "f2", "f4", "f8"])
@pytest.mark.parametrize("alpha", [None, "unassalpha", "assocalpha"])
@pytest.mark.parametrize("space", ["minisblack", "rgb", "separated"])
def test_every_tiff_layout(read, space, alpha, dtype, planes):
    seen = GREYS if space == "minisblack" else COLOURS
    levels = np.reshape(seen, (4, -1)) / 255
    if space == "separated":
        levels = np.c_[1 - levels, np.zeros(4)]
    if alpha:
        cover = np.array([[1], [0], [1], [1]])
        levels = np.c_[levels * cover if alpha == "assocalpha" else levels, cover]
        seen = [seen[0], WHITE, *seen[2:]]
    samples = quarters(levels * (1 if "f" in dtype else np.iinfo(dtype).max), dtype=float)
    layout = "separate" if planes and samples.ndim == 3 else None
    samples = (np.moveaxis(samples, -1, 0) if layout else samples).astype(dtype)
    options = {"planarconfig": layout, "extrasamples": [alpha] if alpha else None}
    assert_shows(read(tiff(samples, photometric=space, compression="zlib", **options)), seen, 2)


def test_other_channel_layouts(read):
    assert_shows(read(encoded(quarters([0, 255, 255, 0]) > 0)), [0, 255, 255, 0])
    assert_shows(
        read(encoded(quarters([(9, 255), (9, 0), (0, 128), (90, 255)]))), [9, 255, 127, 90]
    )
    assert_shows(read(encoded(Image.fromarray(quarters()).convert("LAB"), "TIFF")))
    inverted = 65535 - quarters(GREYS, dtype=np.uint16) * 257
    assert_shows(read(tiff(inverted, photometric="miniswhite")), GREYS)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_of_several_frames_the_first_is_read(read, kind):
    more = [Image.new("RGB", SIZE)]
    assert_shows(read(encoded(quarters(), kind, save_all=True, append_images=more)))


def test_a_photo_of_200_megapixels(tmp_path):
    size = (16384, 12288)
    photo = Image.fromarray(quarters(GREYS, (2, 2))).resize(size, Image.Resampling.NEAREST)
    path = put(tmp_path / "a.jpg", encoded(photo, "JPEG"))
    assert examine(path)[0] == size
    picture = read_picture(path, at_least=(1024, 768))
    assert picture.size == (1024, 768)
    assert_shows(picture, GREYS)


@pytest.mark.parametrize("side", [23_000, 2_000_000])
def test_a_picture_over_the_limit_is_refused_from_its_header(read, side):
    with pytest.raises(UnusablePicture, match="limit of 500 megapixels"):
        read(png((side, side), 8, 2, [b""]))


@pytest.mark.parametrize("share", [0.02, 0.5, 0.9])
@pytest.mark.parametrize(
    ("kind", "zeros"),
    [(kind, False) for kind in [*FORMATS, "progressive"]]
    + [(kind, True) for kind in ["JPEG", "progressive", "PNG", "WEBP", "AVIF", "HEIF"]],
)
def test_an_unfinished_file_is_never_padded(tmp_path, monkeypatch, kind, share, zeros):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    noise = np.random.default_rng(0).integers(0, 256, (192, 256, 3), dtype=np.uint8)
    whole = (
        encoded(noise, "JPEG", progressive=True) if kind == "progressive" else encoded(noise, kind)
    )
    part = whole[: int(len(whole) * share)].ljust(len(whole) if zeros else 0, b"\0")
    with pytest.raises(UnusablePicture, match="cut off"):
        examine(put(tmp_path / "a.jpg", part))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF"])
def test_padding_after_the_picture_is_harmless(read, kind):
    assert_shows(read(encoded(quarters(), kind) + (50_000).to_bytes(4) + b"free" + bytes(49_992)))


def test_a_large_plain_area_is_not_taken_for_a_blank_end(read):
    assert read(encoded(Image.new("RGB", (4000, 4000)), "WEBP", method=0)).size == (4000, 4000)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.png", b"", "empty"),
        ("a.png", bytes(4096), "not a picture"),
        ("a.jpg", b"\n<!doctype HTML><title>Sign in</title>", "web page"),
        ("a.jpg", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.jpg", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 64 64\n", "not a picture"),
        ("a.jxl", b"\xff\x0a" + bytes(64), "pillow-jxl-plugin"),
        ("a.NEF", encoded(quarters(), "TIFF"), "raw file"),
        ("a.kra", b"PK", "Export it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_picture_is_named_with_its_cause(tmp_path, name, content, cause):
    with pytest.raises(UnusablePicture, match=cause) as raised:
        read_picture(put(tmp_path / name, content))
    assert name in raised.value.cause


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "a.png")
    with pytest.raises(UnusablePicture, match="not an ordinary file"):
        read_picture(tmp_path / "a.png")
