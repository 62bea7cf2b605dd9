"""Reads an animated GIF, WebP, PNG or AVIF as a clip."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from impasto.dataset.media.pictures import UnusablePicture, opened, upright
from impasto.dataset.media.timing import Timing, retimed

# The further frames of a TIFF, HEIC or MPO file are pages, bursts or depth maps.
_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")
# Browsers treat a frame delay of 10 ms or less as 100 ms.
_NO_DELAY, _USUAL_DELAY = 10, 100


def is_animated(path: Path) -> bool:
    """Tell whether a file has more than one frame to play. Its first frame must decode."""
    try:
        with opened(path) as (image, _):
            return image.format in _FORMATS and getattr(image, "is_animated", False)
    except UnusablePicture:  # There is a second frame, and it is damaged.
        return True


def measure_animation(path: Path) -> Timing:
    """Time an animation. Every frame is decoded, to detect a truncated file."""
    with opened(path) as (image, _):
        lengths = list(_play(image))
    return Timing(len(lengths), round(sum(lengths), 4))


def read_animation(path: Path, fps: float, count: int, start: float = 0) -> Iterator[Image.Image]:
    """Yield `count` frames from `start` on, as it plays at `fps`, upright and in sRGB."""
    with opened(path) as (image, header):

        def timed() -> Iterator[tuple[float, Image.Image]]:
            time = 0.0
            for length in _play(image):
                yield time, upright(image, header).picture
                time += length

        first = round(start * fps)
        yield from itertools.islice(retimed(timed(), fps), first, first + count)


def _play(image: Image.Image) -> Iterator[float]:
    """Load each frame in turn, and yield how many seconds it is shown."""
    # An APNG may begin with a picture that is only for viewers that cannot play it.
    first = 1 if image.info.get("default_image") else 0
    for number in range(first, getattr(image, "n_frames", 1)):
        image.seek(number)
        image.load()
        delay = image.info.get("duration") or 0
        yield (delay if delay > _NO_DELAY else _USUAL_DELAY) / 1000
