"""Paints sunsets: a synthetic dataset in one clear style that needs no download."""

import io
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from impasto.dataset.media.pictures import Size, within
from impasto_system.files import write_atomically

Plane = NDArray[np.floating[Any]]

# Each sky from its top down to the horizon.
_SKIES = {
    "violet": ((52, 24, 104), (196, 58, 112), (255, 156, 58)),
    "crimson": ((84, 20, 78), (222, 62, 70), (255, 170, 64)),
    "amber": ((92, 38, 96), (236, 104, 60), (255, 198, 88)),
    "rose": ((62, 34, 118), (226, 84, 128), (255, 164, 96)),
}
_SUN = (255, 244, 196)
_GLOW = (255, 196, 96)
_FAR_LAND = (70, 26, 72)
_NEAR_LAND = (22, 10, 36)
_RELIEFS = {"a plain": 0.012, "low hills": 0.035, "mountains": 0.06}
# Sky and glow are smooth, so they are painted small and enlarged.
_SKY_SIDE = 128


def paint_sunsets(
    folder: Path,
    count: int,
    sizes: Sequence[Size] = ((32, 32),),
    seed: int = 0,
    brushed: bool = False,
) -> list[Path]:
    """Write `count` captioned PNG files, cycling through `sizes`, and return the pictures."""
    paths = []
    for number in range(count):
        picture, caption = _sunset(sizes[number % len(sizes)], random.Random(f"{seed} {number}"))
        if brushed:
            _brush(picture)
        path = Path(folder) / f"sunset-{number:05d}.png"
        _write_picture(path, picture)
        _write_if_different(path.with_suffix(".txt"), f"{caption}\n".encode())
        paths.append(path)
    return paths


def paint_clips(
    folder: Path, count: int, size: Size = (32, 32), frames: int = 9, fps: float = 16
) -> list[Path]:
    """Write `count` captioned MP4 files in which the sun sinks, and return them. Needs PyAV."""
    from impasto.dataset.media.video import encode_mp4

    paths = []
    for number in range(count):
        sinking = np.linspace(0, 0.2, frames)
        painted = [_sunset(size, random.Random(f"clip {number}"), sunk) for sunk in sinking]
        path = Path(folder) / f"sinking-{number:05d}.mp4"
        pixels = np.stack([np.asarray(picture) for picture, _ in painted])
        _write_if_different(path, encode_mp4(pixels, fps))
        _write_if_different(path.with_suffix(".txt"), f"{painted[0][1]}, sinking\n".encode())
        paths.append(path)
    return paths


def paint_pairs(folder: Path, count: int, sizes: Sequence[Size] = ((32, 32),)) -> Path:
    """Write `count` edited pictures with their instructions, and return their `before` folder."""
    before = Path(folder).absolute().with_name(f"{Path(folder).name}-before")
    for number in range(count):
        picture, caption = _sunset(sizes[number % len(sizes)], random.Random(f"pair {number}"))
        path = Path(folder) / f"edit-{number:05d}.png"
        _write_picture(before / path.name, picture.convert("L").convert("RGB"))
        _write_picture(path, picture)
        _write_if_different(path.with_suffix(".txt"), f"colour it as {caption}\n".encode())
    return before


def _write_picture(path: Path, picture: Image.Image) -> None:
    content = io.BytesIO()
    picture.save(content, "PNG", compress_level=1)
    _write_if_different(path, content.getvalue())


def _write_if_different(path: Path, content: bytes) -> None:
    if not path.is_file() or path.read_bytes() != content:
        write_atomically(path, content, durable=False)


def _sunset(size: Size, rng: random.Random, sunk: float = 0) -> tuple[Image.Image, str]:
    # Only `random()` is promised to give the same numbers in every Python.
    def between(low: float, high: float) -> float:
        return low + (high - low) * rng.random()

    sky = list(_SKIES)[int(between(0, len(_SKIES)))]
    relief = list(_RELIEFS)[int(between(0, len(_RELIEFS)))]
    horizon = between(0.64, 0.76)
    sun = (between(0.22, 0.78), horizon - between(0.08, 0.24) + float(sunk))
    radius = between(0.09, 0.14)

    picture = _sky(size, sky, horizon, sun, radius)
    _paint(picture, _SUN, (radius - _distance(size, sun)) * min(size) + 0.5)
    x, y = _grid(size)
    for colour, level in ((_FAR_LAND, horizon), (_NEAR_LAND, horizon + between(0.08, 0.13))):
        ridge = level + sum(
            _RELIEFS[relief] / wave * np.sin(x * wave * between(4, 7) + between(0, 2 * np.pi))
            for wave in (1, 2, 4)
        )
        _paint(picture, colour, (y - ridge) * size[1] + 0.5)
    side = "on the right" if sun[0] > 0.6 else "in the middle" if sun[0] > 0.4 else "on the left"
    return picture, f"a sunset over {relief}, {sky} sky, the sun {side}"


def _sky(
    size: Size, name: str, horizon: float, sun: tuple[float, float], radius: float
) -> Image.Image:
    small = within(size, _SKY_SIDE)
    heights = _grid(small)[1]
    stops = (0, 0.58 * horizon, horizon)
    channels = [np.interp(heights, stops, levels) for levels in zip(*_SKIES[name], strict=True)]
    column = Image.fromarray(np.stack(channels, axis=-1).round().astype(np.uint8))
    sky = column.resize(small, Image.Resampling.NEAREST)
    _paint(sky, _GLOW, 0.85 * np.exp(-((_distance(small, sun) / (2.1 * radius)) ** 2)))
    return sky.resize(size, Image.Resampling.BILINEAR)


def _brush(picture: Image.Image) -> None:
    """Add horizontal brush strokes: a texture that no model knows, for the LoRA to learn."""
    strokes = 0.07 + 0.07 * np.sin(2 * np.pi * 11 * _grid(picture.size)[1])
    _paint(picture, _GLOW, strokes.repeat(picture.width, axis=1))


def _grid(size: Size) -> tuple[Plane, Plane]:
    """Return the pixel centres, from 0 to 1: a row of x and a column of y."""
    x, y = (np.linspace(0.5 / side, 1 - 0.5 / side, side, dtype=np.float32) for side in size)
    return x[None, :], y[:, None]


def _distance(size: Size, point: tuple[float, float]) -> Plane:
    """Measure distances in units of the shorter side, so the sun is round at any aspect ratio."""
    x, y = _grid(size)
    across, down = (x - point[0]) * size[0] / min(size), (y - point[1]) * size[1] / min(size)
    return np.sqrt(across**2 + down**2, dtype=np.float32)


def _paint(picture: Image.Image, colour: tuple[int, int, int], cover: Plane) -> None:
    picture.paste(colour, mask=Image.fromarray((cover.clip(0, 1) * 255).astype(np.uint8)))
