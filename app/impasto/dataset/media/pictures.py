"""Decodes any picture file to upright 8-bit sRGB, as an image viewer shows it.

A clip is read as its poster: the frame that stands for it in previews, captions and masks.
"""

import contextlib
import importlib
import math
import stat
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import pi_heif
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from impasto.dataset.media import formats
from impasto.dataset.media.clips import read_poster
from impasto.dataset.media.colour import SPACE_KEY, load_pixels, to_srgb
from impasto.dataset.media.headers import PictureHeader, ends_blank, read_picture_header
from impasto.dataset.media.timing import UnreadableClip
from impasto_system.actions import Action
from impasto_system.errors import ImpastoError

# Part of cache keys: raise it whenever a file would give other pixels than before.
READER_VERSION = 2
MAX_PIXELS = 500_000_000

Size = tuple[int, int]
# Converts a loaded image to a new one, with its sides divided by the int.
Conversion = Callable[[Image.Image, int], Image.Image]

# The EXIF orientations that swap width and height.
_SIDEWAYS = (5, 6, 7, 8)

# However many threads read, only one at a time holds a picture of this many pixels.
_HUGE_PIXELS = 50_000_000
_huge_picture = threading.Lock()

pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
with contextlib.suppress(ImportError):
    importlib.import_module("pillow_jxl")
Image.init()
# Pillow's default limit is below a phone's 200 megapixels. Its warnings about odd metadata
# name no file and need no action.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", module=r"PIL\.")


class UnusablePicture(ImpastoError):
    """A file that cannot be trained on. `problem` says why, without the path."""

    def __init__(self, path: Path, problem: str, advice: str, *actions: Action) -> None:
        super().__init__(f"Cannot use {path}: {problem}.", advice, *actions)
        self.problem = problem
        # The message without the path, for lists that already show the file's name.
        self.explanation = f"{problem[0].upper()}{problem[1:]}. {advice}".strip()


class Decoded(NamedTuple):
    picture: Image.Image
    full_size: Size


def read_picture(path: Path, at_least: Size | None = None) -> Image.Image:
    """Read the upright RGB picture. With `at_least`, it may be reduced, but not below that."""
    return decode(path, at_least).picture


def within(size: Size, longest_side: int) -> Size:
    """Scale a size down, if need be, until neither side is longer than `longest_side`."""
    scale = min(1, longest_side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def turned_like(path: Path, image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation of `path` to `image`, if that swaps width and height."""
    if formats.is_clip(path.name):
        return image
    with open_file(path) as file:
        orientation = _orientation(_open(file))
    return _transposed(image, orientation) if orientation in _SIDEWAYS else image


def decode(path: Path, at_least: Size | None = None, convert: Conversion = to_srgb) -> Decoded:
    """Decode all of a file, however small `at_least` is, and return its full size too."""
    if formats.is_clip(path.name):
        with reading_clip(path):
            poster = read_poster(path)
        return Decoded(convert(poster, reduction_to(poster.size, at_least)), poster.size)
    with opened(path) as (image, header):
        return upright(image, header, at_least, convert)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[Image.Image, PictureHeader]]:
    """Open a picture file. A decoder's error within the block becomes UnusablePicture."""
    with open_file(path) as file:
        try:
            image = _open(file)
            if math.prod(image.size) > MAX_PIXELS:
                raise _too_large(path)
            if ends_blank(image, file):
                raise EOFError("its end is blank")
            yield image, read_picture_header(image, file)
        except UnusablePicture:
            raise
        except UnidentifiedImageError as error:
            file.seek(0)
            raise UnusablePicture(path, *formats.why_unknown(file.read(512))) from error
        except Image.DecompressionBombError as error:
            raise _too_large(path) from error
        except MemoryError as error:
            problem = "there is not enough free memory to read it"
            raise UnusablePicture(path, problem, "Close other programs.") from error
        except Exception as error:  # On damaged data, decoders raise errors of every type.
            if "Security limit" in str(error):  # libheif 1.23.0 also reports this for a heavy crop.
                problem = "its size or its crop is beyond what the HEIC decoder allows"
                raise UnusablePicture(path, problem, formats.EXPORT) from error
            detail = " ".join(str(error).split(" (")[0].split()).rstrip(".")
            problem = f"it is cut off or damaged ({detail or type(error).__name__})"
            raise UnusablePicture(path, problem, formats.COPY_AGAIN) from error


@contextlib.contextmanager
def reading_clip(path: Path) -> Iterator[None]:
    """Turn an UnreadableClip within the block into UnusablePicture."""
    with open_file(path) as file:
        if not file.read(1):
            raise UnusablePicture(path, *formats.why_unknown(b""))
    try:
        yield
    except UnreadableClip as error:
        raise UnusablePicture(path, error.cause, error.advice, *error.actions) from error


def open_file(path: Path) -> BinaryIO:
    if refusal := formats.why_unsupported(path.name):
        raise UnusablePicture(path, *refusal)
    try:
        # Opening a pipe or a device could wait for ever.
        if not stat.S_ISREG(path.stat().st_mode):
            raise UnusablePicture(path, "it is not an ordinary file", "Remove it.")
        return path.open("rb")
    except OSError as error:
        raise unreadable(path, error) from error


def unreadable(path: Path, error: OSError) -> UnusablePicture:
    problem = f"it cannot be opened ({error.strerror or error})"
    return UnusablePicture(path, problem, "Check that it is there and that you may read it.")


def _too_large(path: Path) -> UnusablePicture:
    problem = f"it is over the limit of {MAX_PIXELS // 10**6} megapixels"
    return UnusablePicture(path, problem, "Scale it down.")


def _open(file: BinaryIO) -> Image.Image:
    is_tiff = formats.format_of(file.read(16)) == "TIFF"
    file.seek(0)
    if is_tiff:
        from impasto.dataset.media import tiff  # Slow to import, and seldom needed.

        with _huge_picture:
            if image := tiff.read_unusual_tiff(file, MAX_PIXELS):
                return image
    # Some libraries turn this on when imported; a truncated file would then be padded with grey.
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    return Image.open(file, formats=[name for name in formats.DECODERS if name in Image.OPEN])


def upright(
    image: Image.Image,
    header: PictureHeader,
    at_least: Size | None = None,
    convert: Conversion = to_srgb,
) -> Decoded:
    """Decode the current frame of an opened file, then crop, convert and orient it."""
    full_size = image.size
    if at_least and image.format in ("JPEG", "MPO"):
        image.draft(None, _turned(at_least, _orientation(image)))
    drafted = image.size != full_size

    with _huge_picture if math.prod(image.size) > _HUGE_PIXELS else contextlib.nullcontext():
        load_pixels(image)
        # Read the orientation after loading: TIFF and HEIF decoders apply it and clear the tag.
        orientation = _orientation(image)
        image.info[SPACE_KEY] = header.space
        if header.crop:
            image = image.crop(header.crop)
        if not drafted:
            full_size = image.size
        picture = convert(image, reduction_to(_turned(image.size, orientation), at_least))
        return Decoded(_transposed(picture, orientation), _turned(full_size, orientation))


def _transposed(picture: Image.Image, orientation: int) -> Image.Image:
    # Drop the metadata, so that saving the picture does not write a stale profile or orientation.
    picture.info = {}
    picture.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(picture, in_place=True)
    picture.getexif().clear()
    return picture


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a picture with broken metadata as it is stored.
        return 1


def _turned(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation in _SIDEWAYS else size


def reduction_to(size: Size, at_least: Size | None) -> int:
    """Return the largest whole number that the sides can be divided by, to stay `at_least`."""
    if at_least is None:
        return 1
    return max(1, min(have // max(1, need) for have, need in zip(size, at_least, strict=True)))
