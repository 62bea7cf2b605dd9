"""Finds faces with YuNet (Wu, Peng and Yu, 2023). Run as a module, it is the worker that does so.

For each cell of three grids, the graph gives two scores, the offset of a box's middle from the
cell's corner, and the logarithm of its size. All lengths are in cells.
"""

import functools
from pathlib import Path

import numpy as np
from PIL import Image

from impasto.captioning.faces import DETECTOR_SIDE
from impasto.captioning.fetch import discard_download
from impasto.captioning.models import DamagedModel, WrongModel
from impasto.captioning.routing import CPU, Route
from impasto.captioning.runtime import Array, Runtime
from impasto_system.errors import ImpastoError
from impasto_system.worker import serve

_STRIDES = (8, 16, 32)
_LEAST_SCORE = 0.8
# Two boxes are of one face if this share of the smaller lies in the other.
_SAME_FACE = 0.5
# YuNet is trained on faces of up to 300 px, so a close-up is found only in a smaller copy.
_SCALES = (1, 0.4)


class FaceDetector:
    def __init__(self, runtime: Runtime, file: Path) -> None:
        self._graph = runtime.load(file)
        match self._graph.picture_shape():
            case (None | 1, 3, height, width):
                self._size = width or DETECTOR_SIDE, height or DETECTOR_SIDE
            case _:
                raise WrongModel(
                    file, "faces", f"{self._graph.takes()}, not 1 x 3 x height x width"
                )
        self._outputs = [port.name for port in self._graph.outputs]
        needed = (f"{kind}_{stride}" for kind in ("cls", "obj", "bbox") for stride in _STRIDES)
        if missing := [name for name in needed if name not in self._outputs]:
            raise WrongModel(file, "faces", f"it gives no {missing[0]}")

    def detect(self, picture: Image.Image) -> list[list[float]]:
        """Return each face's left, top, right and bottom, as fractions of the picture's sides."""
        found = np.concatenate([self._candidates(picture, scale) for scale in _SCALES])
        faces: list[Array] = []
        for box in found[np.argsort(-found[:, 4], kind="stable"), :4]:
            if not any(_is_same_face(box, face) for face in faces):
                faces.append(box)
        return [face.tolist() for face in faces]

    def _candidates(self, picture: Image.Image, scale: float) -> Array:
        """Return rows of a box and its score."""
        width, height = self._size
        scale *= min(width / picture.width, height / picture.height)
        size = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
        canvas = Image.new("RGB", self._size)
        canvas.paste(picture.resize(size, Image.Resampling.BILINEAR))
        # It takes blue, green and red from 0 to 255.
        pixels = np.asarray(canvas)[None, :, :, ::-1].transpose(0, 3, 1, 2)
        answers = self._graph.run({self._graph.inputs[0].name: pixels})
        outputs, rows = dict(zip(self._outputs, answers, strict=True)), []
        for stride in _STRIDES:
            is_face, is_object = (
                outputs[f"{k}_{stride}"].ravel().clip(0, 1) for k in ("cls", "obj")
            )
            scores = np.sqrt(is_face * is_object)
            cells = np.flatnonzero(scores >= _LEAST_SCORE)
            boxes = outputs[f"bbox_{stride}"].reshape(-1, 4)[cells]
            down, across = np.divmod(cells, width // stride)
            middles, halves = np.c_[across, down] + boxes[:, :2], np.exp(boxes[:, 2:]) / 2
            edges = np.c_[middles - halves, middles + halves] * stride / np.tile(size, 2)
            rows.append(np.c_[edges, scores[cells]])
        return np.concatenate(rows)


def _is_same_face(one: Array, other: Array) -> bool:
    both = (np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2])).clip(0).prod()
    return bool(both > _SAME_FACE * min((box[2:] - box[:2]).prod() for box in (one, other)))


@functools.cache
def _load(file: Path) -> FaceDetector:
    try:
        # The model is so small that a GPU would take longer to start than the CPU to finish.
        return FaceDetector(Runtime(Route(CPU, "it is a small model")), file)
    except DamagedModel as error:
        if discard_download(file):
            raise ImpastoError(error.cause, "It was thrown away. Try again.") from error
        raise


def _detect(file: str, size: list[int], pixels: bytes, _: object) -> list[list[float]]:
    return _load(Path(file)).detect(Image.frombytes("RGB", (size[0], size[1]), pixels))


if __name__ == "__main__":
    serve(detect=_detect)
