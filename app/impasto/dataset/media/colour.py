"""Converts any channel layout, bit depth and colour profile to 8-bit sRGB on white."""

import functools
import io
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageChops, ImageCms

from impasto.dataset.media.cicp import ColourSpace, converted

Channel = Literal["grey", "red", "alpha"]

# The key in `Image.info` of a ColourSpace, which takes the place of the ICC profile.
SPACE_KEY = "colour_space"
_DEEP_GREY = ("I", "I;16", "I;16B", "I;16L", "I;16N", "F")
_WHITE = (255, 255, 255)


def load_pixels(image: Image.Image) -> None:
    """Decode the pixels, and keep a PNG's transparent colour in step with them."""
    key = image.info.get("transparency")
    tiles = getattr(image, "tile", None)
    stored_as = tiles[0].args if image.format == "PNG" and tiles else None
    image.load()
    if key is None:
        return
    # Pillow converts these bit depths to 8 bits, but not the transparent colour.
    if stored_as == "RGB;16B":
        image.info["transparency"] = tuple(channel >> 8 for channel in key)
    elif stored_as in ("L;2", "L;4") and key <= (brightest := 3 if stored_as == "L;2" else 15):
        image.info["transparency"] = key * 255 // brightest


def to_srgb(image: Image.Image, reduction: int = 1) -> Image.Image:
    """Make a new RGB picture, with its sides divided by `reduction`."""
    profile = image.info.get(SPACE_KEY) or image.info.get("icc_profile")
    picture = _in_eight_bits(image)
    # Pillow weights colours by their alpha here, so hidden ones do not bleed into edges.
    picture = picture.reduce(reduction)
    if picture.mode not in ("LA", "RGBA"):
        return _in_srgb(picture, profile)
    canvas = Image.new("RGB", picture.size, _WHITE)
    colours = _in_srgb(picture.convert(picture.mode.removesuffix("A")), profile)
    canvas.paste(colours, mask=picture.getchannel("A"))
    return canvas


def to_channel(image: Image.Image, channel: Channel) -> Image.Image:
    """Extract a mask in mode L, composited on black. Masks are weights, so no profile applies."""
    picture = _in_eight_bits(image)
    alpha = picture.getchannel("A") if picture.mode in ("LA", "RGBA") else None
    if channel == "alpha":
        return alpha or Image.new("L", picture.size, 255)
    levels = picture.convert("RGB").getchannel("R") if channel == "red" else picture.convert("L")
    return ImageChops.multiply(levels, alpha) if alpha else levels


def is_transparent(image: Image.Image) -> bool:
    """Tell whether any pixel is transparent. Many alpha channels are opaque all over."""
    return image.has_transparency_data and any(to_channel(image, "alpha").histogram()[:255])


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Convert to one of the modes L, LA, RGB, RGBA and CMYK."""
    if image.mode in _DEEP_GREY:
        return _scaled_grey(image)
    if image.mode == "CMYK":
        return image
    grey = image.mode in ("1", "L", "LA", "La")
    mode = ("L" if grey else "RGB") + ("A" if image.has_transparency_data else "")
    return image if image.mode == mode else image.convert(mode)


def _scaled_grey(image: Image.Image) -> Image.Image:
    stored = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    if bits == 32 and image.mode == "I" and tags.get(ExifTags.Base.SampleFormat, (1,))[0] == 1:
        stored = stored.view(np.uint32)  # Pillow reads unsigned samples as signed ones.
    levels = scaled_to_bytes(stored, 2**bits - 1 if image.mode != "F" and bits <= 16 else None)
    zero_is_white = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    grey = Image.fromarray(255 - levels if zero_is_white else levels)
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(stored != image.info["transparency"]))
    return grey


def scaled_to_bytes(samples: NDArray[Any], white: float | None) -> NDArray[np.uint8]:
    """Scale samples from 0..`white` to 8 bits. If any lie outside, the range widens to fit."""
    levels = np.nan_to_num(samples.astype(np.float32), copy=False, posinf=0, neginf=0)
    darkest, brightest = min(0.0, float(levels.min())), float(levels.max())
    levels -= darkest
    levels *= 255 / (max(brightest, white or _likely_white(brightest)) - darkest)
    return levels.round(out=levels).astype(np.uint8)


def _likely_white(brightest: float) -> float:
    """Guess the white level of float or 32-bit samples, whose files do not state a range."""
    for white in (1, 2**8 - 1, 2**16 - 1, 2**32):
        if brightest <= white:
            return white
        if brightest <= 16 * white:  # Highlights above white, not a very dark wider range.
            break
    return brightest


def _in_srgb(picture: Image.Image, profile: object) -> Image.Image:
    if isinstance(profile, ColourSpace):
        return Image.fromarray(converted(np.asarray(picture.convert("RGB")), profile))
    transform = _transform(profile, picture.mode) if isinstance(profile, bytes) else None
    if transform:
        return transform.apply(picture)
    return picture if picture.mode == "RGB" else picture.convert("RGB")


@functools.lru_cache(maxsize=8)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Build an ICC transform to sRGB. Like viewers, ignore a broken or mismatched profile."""
    try:
        return ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            ImageCms.Intent.RELATIVE_COLORIMETRIC,
            # Without its one-pixel cache, a transform can be shared between threads.
            ImageCms.Flags.BLACKPOINTCOMPENSATION | ImageCms.Flags.NOCACHE,
        )
    except (ImageCms.PyCMSError, OSError):
        return None
