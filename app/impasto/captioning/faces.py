"""Crops pictures to the faces in them. The detector runs in a worker that has onnxruntime."""

import importlib.util
import subprocess
from collections.abc import Sequence

from impasto.captioning.fetch import find_model
from impasto.dataset.editing.auto_parts import Mode, NothingToTake, Outcome, set_parts
from impasto.dataset.folders.scan import MediaFile
from impasto.dataset.media.headers import Box
from impasto.dataset.media.parts import Crop, turn_of, turned_box, turned_size
from impasto.dataset.media.pictures import Size, read_picture
from impasto_installers.engines import any_engine_python
from impasto_system.actions import action
from impasto_system.children import own_python
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter
from impasto_system.worker import Worker

DETECTOR_SIDE = 640
# A smaller face is someone in the background, with too few pixels to learn from.
_LEAST_FACE = 48
# A crop's side in face heights, and how far down it the middle of the face is.
_PORTRAIT, _EYE_LINE = 2.4, 0.45


def crop_to_faces(
    sources: Sequence[MediaFile], model: str | None, mode: Mode, reporter: Reporter
) -> Outcome:
    """Give each picture a square crop of head and shoulders for every face, from left to right."""
    file = find_model("faces", model, reporter).main
    worker = _start_worker()

    def find(source: MediaFile) -> list[Crop]:
        assert source.source_size
        picture = read_picture(source.file, (DETECTOR_SIDE,) * 2)
        picture.thumbnail((DETECTOR_SIDE,) * 2)
        turn = turn_of(source.part)
        picture, size = picture.rotate(-turn, expand=True), turned_size(source.source_size, turn)
        faces = sorted(worker.call("detect", file, picture.size, picture.tobytes()))
        if not faces:
            raise NothingToTake("The model sees no face in it.", "Crop it by hand.")
        if large := [face for face in faces if (face[3] - face[1]) * size[1] >= _LEAST_FACE]:
            boxes = (turned_box(_portrait(face, size), size, -turn) for face in large)
            return [Crop(box, source.source_size, turn) for box in boxes]
        raise NothingToTake(f"Its faces are under {_LEAST_FACE} px high.", "Use a larger picture.")

    try:
        return set_parts(sources, find, "Crop to faces", mode, reporter, follows_turn=True)
    finally:
        worker.close()


def _start_worker() -> Worker:
    python = own_python() if importlib.util.find_spec("onnxruntime") else any_engine_python()
    if python is None:
        cause = "Faces are found by the engine, which is not set up yet."
        raise ImpastoError(cause, "", action("set it up", "setup"))
    module = "impasto.captioning.face_detector"
    return Worker.under(python, module, log=subprocess.DEVNULL, detached=True)


def _portrait(face: Sequence[float], size: Size) -> Box:
    """Frame a face, whose edges are fractions of the picture's sides."""
    left, top, right, bottom = (edge * side for edge, side in zip(face, size * 2, strict=True))
    side = min(round(_PORTRAIT * (bottom - top)), *size)
    x = max(0, min(round((left + right - side) / 2), size[0] - side))
    y = max(0, min(round((top + bottom) / 2 - _EYE_LINE * side), size[1] - side))
    return x, y, x + side, y + side
