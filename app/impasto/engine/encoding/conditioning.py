"""Conditioning images: a clip's first frame, or the source images of an edit."""

import dataclasses
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from impasto.dataset.examples import frames as media
from impasto.dataset.examples.buckets import reference_bucket
from impasto.dataset.examples.training_set import Example
from impasto.dataset.folders.scan import Reference
from impasto.dataset.media.parts import content_digest
from impasto.dataset.media.pictures import decode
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
    # An edit's further pictures, each with a size of its own.
    references: tuple["ConditioningImage", ...] = ()

    @property
    def pictures(self) -> tuple["ConditioningImage", ...]:
        return self, *self.references

    @property
    def whole_key(self) -> tuple[object, ...]:
        """All that decides its pixels and those of its references."""
        return *self.key, *(each.key for each in self.references)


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
    bucket, name = example.framing.bucket, str(example.before or example.file)
    references = tuple(_of_reference(each, bucket, mirrored) for each in example.references)
    return ConditioningImage(key, bucket, example.frames, name, read, references)


def _of_reference(
    reference: Reference, bucket: tuple[int, int], mirrored: bool
) -> ConditioningImage:
    size = reference_bucket(reference.size, bucket)

    def read() -> torch.Tensor:
        return as_pixels(media.read_reference(reference, size)[None], mirrored)

    return ConditioningImage((reference.digest, size, mirrored), size, 1, str(reference.file), read)


def source_of_samples(family: Family) -> ConditioningImage | None:
    sample = family.settings.sample
    if sample.picture is None:
        return None
    for file in sample.pictures:
        if not file.is_file():
            key = "sample.picture" if file == sample.picture else "sample.references"
            raise Refused(
                f"The picture that samples start from, {file}, is gone.",
                f"Put it back, or set {key} to another.",
            )
    size = sample.width, sample.height
    references = tuple(
        _of_file(file, reference_bucket(decode(file, (1, 1)).full_size, size), 1)
        for file in sample.pictures[1:]
    )
    return replace(_of_file(sample.picture, size, sample.frames or 1), references=references)


def _of_file(file: Path, size: tuple[int, int], frames: int) -> ConditioningImage:
    pixels = media.read_fitted(file, size)
    key = hashlib.sha256(pixels.tobytes()).hexdigest(), size
    return ConditioningImage(key, size, frames, str(file), lambda: as_pixels(pixels[None]))


def with_known_frames(latent: torch.Tensor, known: torch.Tensor | None) -> torch.Tensor:
    return latent if known is None else torch.cat([known, latent[:, known.shape[1] :]], dim=1)
