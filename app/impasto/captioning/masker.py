"""Finds the subject of a picture, with a background-removal model."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from impasto.captioning.models import WrongModel, mask_input_for
from impasto.captioning.runtime import Array, Runtime

# Below this contrast, normalising the mask to 0..1 would only amplify noise.
_LEAST_CONTRAST = 0.05


class Framed(NamedTuple):
    pixels: Array
    # Where the picture lies in `pixels`.
    rows: slice
    columns: slice


class Masker:
    # The published graphs take one picture at a time.
    batch_size = 1

    def __init__(self, runtime: Runtime, file: Path) -> None:
        self._graph = runtime.load(file)
        self._wanted = mask_input_for(file)
        match self._graph.picture_shape():
            case (None | 1, None | 3, height, width):
                self._height, self._width = height or self._wanted.side, width or self._wanted.side
            case _:
                raise WrongModel(file, "mask", f"{self._graph.takes()}, not 1 x 3 x height x width")
        self.side = max(self._height, self._width)

    def prepare(self, picture: Image.Image) -> Framed:
        width, height = self._width, self._height
        if self._wanted.pad:
            scale = min(width / picture.width, height / picture.height)
            width, height = (max(1, round(side * scale)) for side in picture.size)
        values = np.asarray(picture.resize((width, height), Image.Resampling.LANCZOS), np.float32)
        values /= max(values.max(), 1) if self._wanted.divide_by_brightest else 255
        top, left = (self._height - height) // 2, (self._width - width) // 2
        rows, columns = slice(top, top + height), slice(left, left + width)
        pixels = np.zeros((self._height, self._width, 3), np.float32)
        pixels[rows, columns] = (values - self._wanted.mean) / self._wanted.deviation
        return Framed(pixels.transpose(2, 0, 1), rows, columns)

    def run(self, pictures: Sequence[Framed]) -> list[Image.Image | None]:
        """Return masks at the model's size, white on the subject, or None where it sees none."""
        return [self._mask(framed) for framed in pictures]

    def _mask(self, framed: Framed) -> Image.Image | None:
        answer = self._graph.run_on(framed.pixels[None])
        if answer.shape[-2:] != (self._height, self._width):
            why = f"it gives {' x '.join(map(str, answer.shape))} numbers, not a picture"
            raise WrongModel(self._graph.path, "mask", why)
        subject = answer.reshape(-1, self._height, self._width)[0].astype(np.float32)
        # Some models output probabilities and some logits, and the file does not say which.
        if subject.min() < -0.01 or subject.max() > 1.01:
            subject = (1 + np.tanh(subject / 2)) / 2
        subject = subject[framed.rows, framed.columns]
        low, high = subject.min(), subject.max()
        if high - low >= _LEAST_CONTRAST:
            subject = (subject - low) / (high - low)
        elif not low > 0.5:
            return None
        return Image.fromarray(np.round(subject * 255).astype(np.uint8))
