"""A sample's files: a picture, or a clip with a poster and a preview that needs no video codec."""

import bisect
import io
import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageSequence

from impasto_common.files import write_atomically

_PREVIEW_SIDE = 640
_USUAL_FPS = 16


@dataclass(frozen=True)
class SampleFiles:
    """Names in the samples' folder."""

    picture: str
    video: str | None = None


@dataclass(frozen=True)
class Preview:
    frames: list[Image.Image]
    ends: list[float]  # The second at which each frame gives way to the next.

    def at(self, seconds: float) -> Image.Image:
        """It plays in a loop."""
        return self.frames[bisect.bisect(self.ends, seconds % self.ends[-1])]


def write_sample(
    folder: Path, stem: str, frames: NDArray[np.uint8], fps: float | None = None
) -> SampleFiles:
    """`frames` is `T, H, W, 3`. The picture is written last, so it marks a whole sample."""
    video = f"{stem}.mp4" if len(frames) > 1 else None
    if video:
        from impasto.dataset.video import encode_mp4

        write_atomically(folder / video, encode_mp4(frames, fps or _USUAL_FPS))
        write_atomically(preview_of(folder / video), _preview(frames, fps or _USUAL_FPS))
    content = io.BytesIO()
    Image.fromarray(frames[0]).save(content, "PNG", compress_level=3)
    write_atomically(folder / f"{stem}.png", content.getvalue())
    return SampleFiles(f"{stem}.png", video)


def preview_of(video: Path) -> Path:
    return video.with_suffix(".webp")


def read_preview(video: Path) -> Preview | None:
    """None if it is gone or damaged."""
    try:
        with Image.open(preview_of(video), formats=["WEBP"]) as file:
            frames = [frame.convert("RGB") for frame in ImageSequence.Iterator(file)]
    except (OSError, EOFError):
        return None
    # Frames that are alike are stored as one that stays longer.
    lengths = (max(1, frame.info.get("duration", 0)) / 1000 for frame in frames)
    return Preview(frames, list(itertools.accumulate(lengths)))


def _preview(frames: NDArray[np.uint8], fps: float) -> bytes:
    first, *rest = pictures = [Image.fromarray(frame) for frame in frames]
    for picture in pictures:
        picture.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    content = io.BytesIO()
    first.save(content, "WEBP", save_all=True, append_images=rest, duration=1000 / fps, quality=85)
    return content.getvalue()
