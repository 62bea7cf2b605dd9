"""A part of a file, which is a crop of a picture or a cut of a clip, and how to read its pixels."""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from PIL import Image

from impasto.dataset.media.animations import read_animation
from impasto.dataset.media.clips import read_poster
from impasto.dataset.media.colour import to_srgb
from impasto.dataset.media.formats import is_clip
from impasto.dataset.media.headers import Box
from impasto.dataset.media.pictures import Size, read_picture, reading_clip, reduction_to
from impasto.dataset.media.timing import Timing, clock

Rotation = Literal[0, 90, 180, 270]  # Degrees, clockwise.

_NUMBER = re.compile(r"#\d+$")


@dataclass(frozen=True, slots=True)
class Crop:
    """A box of the upright picture, which is cut out and then rotated."""

    box: Box  # Left, top, right and bottom.
    source_size: Size  # Of the picture when it was cropped.
    rotate: Rotation = 0
    number: int = 0  # Names it among its file's parts. 0 until it is saved.
    source_digest: str = field(default="", compare=False)  # Its file's, when it was saved.

    @property
    def size(self) -> Size:
        left, top, right, bottom = self.box
        return (bottom - top, right - left) if self.rotate % 180 else (right - left, bottom - top)

    @property
    def geometry(self) -> tuple[object, ...]:
        """All that decides its pixels."""
        return self.box, self.source_size, self.rotate

    def __str__(self) -> str:
        turned = f", turned by {self.rotate}\N{DEGREE SIGN}" if self.rotate else ""
        return f"{self.size[0]} x {self.size[1]} at {self.box[0]},{self.box[1]}{turned}"

    def box_at(self, size: Size) -> Box:
        """Return the box in a copy of the picture that was scaled to `size`. It is never empty."""
        across, down = size[0] / self.source_size[0], size[1] / self.source_size[1]
        left, top, right, bottom = self.box
        left, top = min(round(left * across), size[0] - 1), min(round(top * down), size[1] - 1)
        return left, top, max(left + 1, round(right * across)), max(top + 1, round(bottom * down))


@dataclass(frozen=True, slots=True)
class Cut:
    """A span of a clip, in seconds after its first frame. Each end snaps to the nearest frame."""

    start: float
    end: float
    source_seconds: float  # The clip's length when it was cut.
    number: int = 0  # Names it among its file's parts. 0 until it is saved.
    source_digest: str = field(default="", compare=False)  # Its file's, when it was saved.

    @property
    def geometry(self) -> tuple[object, ...]:
        """All that decides its pixels."""
        return float(self.start), float(self.end)

    def __str__(self) -> str:
        return f"{clock(self.start)} to {clock(self.end)}"

    def timing_in(self, clip: Timing) -> Timing:
        rate = clip.frames / clip.seconds
        frames = max(1, min(clip.frames, round(self.end * rate)) - round(self.start * rate))
        return Timing(frames, round(frames / rate, 4))


Part = Crop | Cut


def part_name(path: str, part: Part | None) -> str:
    """Name a part after its file, as in cat.jpg#2."""
    return f"{path}#{part.number}" if part else path


def file_of(name: str) -> str:
    """Return the path of the file that a part's name refers to. A file's name stays as it is."""
    return _NUMBER.sub("", name)


def content_digest(file_digest: str, part: Part | None) -> str:
    """Identify a part's pixels. Those of a whole file go by the file's digest."""
    if part is None:
        return file_digest
    return hashlib.sha256(f"{file_digest} {part.geometry}".encode()).hexdigest()


def short_digest(file_digest: str | None) -> str:
    """Return a part's `source_digest`, by which its file is recognised under another name."""
    return (file_digest or "")[:16]


def span_of(part: Part | None) -> tuple[float, float]:
    """Return the seconds at which a part begins and ends in its file."""
    return (part.start, part.end) if isinstance(part, Cut) else (0, math.inf)


def turned_size(size: Size, degrees: int) -> Size:
    return (size[1], size[0]) if degrees % 180 else size


def turned_box(box: Box, size: Size, degrees: int) -> Box:
    """Return where a box is once its picture, of `size`, has been turned clockwise."""
    for _ in range(degrees % 360 // 90):
        left, top, right, bottom = box
        box, size = (size[1] - bottom, left, size[1] - top, right), turned_size(size, 90)
    return box


def turn_of(part: Part | None) -> Rotation:
    return part.rotate if isinstance(part, Crop) else 0


def only_turn(parts: Sequence[Part]) -> bool:
    """Tell whether a file's parts do no more than set the whole picture upright."""
    crop = parts[0] if len(parts) == 1 else None
    return isinstance(crop, Crop) and bool(crop.rotate) and crop.box == (0, 0, *crop.source_size)


def cropped(whole: Image.Image, part: Part | None) -> Image.Image:
    """Crop and rotate a picture, or its mask or its pair, which may be at another scale."""
    if not isinstance(part, Crop):
        return whole
    return whole.crop(part.box_at(whole.size)).rotate(-part.rotate, expand=True)


def read_part(path: Path, part: Part | None, at_least: Size | None = None) -> Image.Image:
    """Read a picture, a crop, or the poster of a clip or a cut. Raises UnusablePicture.

    With `at_least` it may be reduced, and a crop's edges may then be off by a reduced pixel.
    """
    if isinstance(part, Cut):
        return _poster(path, part.start, part.end, at_least)
    if part and at_least:
        scale = max(at_least[0] / part.size[0], at_least[1] / part.size[1])
        width, height = part.source_size
        at_least = math.ceil(width * scale), math.ceil(height * scale)
    return cropped(read_picture(path, at_least), part)


def read_stills(
    path: Path, part: Part | None, timing: Timing, count: int, at_least: Size | None = None
) -> list[Image.Image]:
    """Read up to `count` frames, evenly spread over a clip, a cut or an animation."""
    count = min(count, timing.frames)
    apart = (timing.seconds - 1 / timing.fps) / max(1, count - 1)
    if count == 1:
        return [read_part(path, part, at_least)]
    if not is_clip(path.name):
        return [cropped(frame, part) for frame in read_animation(path, 1 / apart, count)]
    start, end = span_of(part)
    return [_poster(path, start + number * apart, end, at_least) for number in range(count)]


def _poster(path: Path, start: float, end: float, at_least: Size | None) -> Image.Image:
    with reading_clip(path):
        poster = read_poster(path, start, end)
    return to_srgb(poster, reduction_to(poster.size, at_least))
