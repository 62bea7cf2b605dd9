"""Conditioning images: a clip's first frame, or the source image of an edit."""

import dataclasses
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from impasto.dataset.examples import frames as media
from impasto.dataset.examples.training_set import Example
from impasto.dataset.media.parts import content_digest
from impasto.engine.families.base import Family
from impasto_system.errors import Refused


@dataclass(frozen=True)
class ConditioningImage:
    # All that decides the pixels.
    key: tuple[object, ...]
    # The size and length of the image or clip that is generated from it.
    size: tuple[int, int]
    frames: int
    name: str = field(compare=False)
    read: Callable[[], torch.Tensor] = field(compare=False)


def as_pixels(frames: NDArray[np.uint8], mirrored: bool = False) -> torch.Tensor:
    """Turn `T, H, W, 3` into `1, 3, T, H, W`, still in uint8."""
    pixels = torch.tensor(frames).permute(3, 0, 1, 2)[None]
    return (pixels.flip(-1) if mirrored else pixels).contiguous()


def normalised(pixels: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Scale uint8 pixels to the range -1 to 1."""
    return pixels.to(device).div(127.5).sub(1).to(dtype)


def source_of(family: Family, example: Example, mirrored: bool) -> ConditioningImage | None:
    def read() -> torch.Tensor:
        if example.before:
            return as_pixels(media.read_before(example)[None], mirrored)
        return as_pixels(media.read_frames(example)[:1], mirrored)

    if not (example.before or family.continues_first_frames):
        return None
    content = content_digest(example.before_digest or example.digest, example.part)
    start = example.window / (example.fps or 1)
    key = content, start, dataclasses.astuple(example.framing), mirrored
    return ConditioningImage(
        key, example.framing.bucket, example.frames, str(example.before or example.file), read
    )


def source_of_samples(family: Family) -> ConditioningImage | None:
    sample = family.settings.sample
    if sample.picture is None:
        return None
    if not sample.picture.is_file():
        raise Refused(
            f"The picture that samples start from, {sample.picture}, is gone.",
            "Put it back, or set sample.picture to another.",
        )
    size = sample.width, sample.height
    pixels = media.read_fitted(sample.picture, size)
    key = hashlib.sha256(pixels.tobytes()).hexdigest(), size
    return ConditioningImage(
        key, size, sample.frames or 1, str(sample.picture), lambda: as_pixels(pixels[None])
    )


def with_known_frames(latent: torch.Tensor, known: torch.Tensor | None) -> torch.Tensor:
    return latent if known is None else torch.cat([known, latent[:, known.shape[1] :]], dim=1)
