"""Reads the TIFFs that Pillow lacks or gets wrong: floats, over 8 bits, extra channels."""

import logging
from typing import Any, BinaryIO

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags, Image

from impasto.dataset.media.colour import scaled_to_bytes

_MODES = {
    tifffile.PHOTOMETRIC.MINISWHITE: "L",
    tifffile.PHOTOMETRIC.MINISBLACK: "L",
    tifffile.PHOTOMETRIC.RGB: "RGB",
    tifffile.PHOTOMETRIC.SEPARATED: "CMYK",
}
# Silence tifffile's log: `pictures.opened` reports a damaged file, with its name.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


def read_unusual_tiff(file: BinaryIO, max_pixels: int) -> Image.Image | None:
    """Read the first page in 8 bits, or return None to leave it to Pillow, with its codecs."""
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        mode = _MODES.get(tifffile.PHOTOMETRIC(page.photometric))
        if mode is None or not _is_unusual(page, mode):
            return None
        if page.size > 4 * max_pixels or page.imagewidth * page.imagelength > max_pixels:
            raise Image.DecompressionBombError
        try:
            stored = page.asarray()
        except (ValueError, ImportError, NotImplementedError) as error:
            if "imagecodecs" in str(error):  # A large optional package, needed for LZW and JPEG.
                return None
            raise
        samples = np.moveaxis(stored, page.axes.index("S"), -1) if "S" in page.axes else stored
        image = _as_picture(np.atleast_3d(samples), page, mode)
        image.info["icc_profile"] = page.tags.valueof(ExifTags.Base.InterColorProfile)
        orientation = page.tags.valueof(ExifTags.Base.Orientation, 1)
        image.getexif()[ExifTags.Base.Orientation] = int(orientation)
        return image


def _is_unusual(page: tifffile.TiffPage, mode: str) -> bool:
    return page.bitspersample > 8 or page.samplesperpixel > len(mode) or page.sampleformat != 1


def _as_picture(samples: NDArray[Any], page: tifffile.TiffPage, mode: str) -> Image.Image:
    unsigned = samples.dtype.kind == "u" and page.bitspersample <= 16
    white = 2**page.bitspersample - 1 if unsigned else None
    colours = scaled_to_bytes(samples[..., : len(mode)], white)
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
        colours = 255 - colours
    size = (page.imagewidth, page.imagelength)
    picture = Image.frombytes(mode, size, colours.tobytes())
    extra = page.extrasamples[0] if page.extrasamples else tifffile.EXTRASAMPLE.UNSPECIFIED
    if extra == tifffile.EXTRASAMPLE.UNSPECIFIED:
        return picture
    alpha = Image.fromarray(scaled_to_bytes(samples[..., len(mode)], white))
    premultiplied = extra == tifffile.EXTRASAMPLE.ASSOCALPHA
    if mode == "CMYK":  # Where there is no ink, the paper is white.
        paper = Image.new(mode, size)
        return picture if premultiplied else Image.composite(picture, paper, alpha)
    with_alpha = Image.merge(mode + ("a" if premultiplied else "A"), (*picture.split(), alpha))
    return with_alpha.convert(f"{mode}A")
