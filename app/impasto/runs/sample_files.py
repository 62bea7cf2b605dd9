"""A sample's files: a picture, or a clip with a poster and a preview that needs no video codec."""

import io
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


def read_preview(video: Path) -> list[tuple[Image.Image, int]]:
    """Each frame with its milliseconds. Empty if the preview is gone or damaged."""
    try:
        with Image.open(preview_of(video), formats=["WEBP"]) as preview:
            frames = (frame.convert("RGB") for frame in ImageSequence.Iterator(preview))
            return [(frame, frame.info.get("duration") or 1000 // _USUAL_FPS) for frame in frames]
    except (OSError, EOFError):
        return []


def _preview(frames: NDArray[np.uint8], fps: float) -> bytes:
    first, *rest = pictures = [Image.fromarray(frame) for frame in frames]
    for picture in pictures:
        picture.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    content = io.BytesIO()
    first.save(content, "WEBP", save_all=True, append_images=rest, duration=1000 / fps, quality=85)
    return content.getvalue()
