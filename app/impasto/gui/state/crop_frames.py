"""The geometry of dragging a crop's frame over a picture that may be shown rotated."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from impasto.dataset.media.headers import Box
from impasto.dataset.media.pictures import Size

Point = tuple[float, float]


class Grip(NamedTuple):
    """What is held of a frame: along each axis -1 for its low edge, 1 for its high one, or 0."""

    across: int
    down: int


INSIDE, LOWER_RIGHT = Grip(0, 0), Grip(1, 1)


def grip_at(box: Box, point: Point, reach: float) -> Grip | None:
    """Return what a press at `point` takes hold of, or None if it misses the frame."""
    sides = []
    for at, low, high in zip(point, box[:2], box[2:], strict=True):
        if not low - reach <= at <= high + reach:
            return None
        inner = min(reach, (high - low) / 3)
        sides.append(-1 if at < low + inner else 1 if at > high - inner else 0)
    return Grip(*sides)


def moved(box: Box, by: Point, size: Size) -> Box:
    left, top, right, bottom = box
    across = max(-left, min(round(by[0]), size[0] - right))
    down = max(-top, min(round(by[1]), size[1] - bottom))
    return left + across, top + down, right + across, bottom + down


def resized(box: Box, grip: Grip, point: Point, size: Size, shapes: Sequence[Size]) -> Box:
    """Drag an edge or a corner to `point`. The frame takes the nearest of `shapes`, if any."""
    anchors, lengths, rooms = [], [], []
    for side, at, low, high, limit in zip(grip, point, box[:2], box[2:], size, strict=True):
        anchor = high if side < 0 else low
        length = (max(0, min(at, limit)) if side else high) - anchor
        anchors.append(anchor)
        lengths.append(length)
        rooms.append(anchor if length < 0 else limit - anchor)
    width, height = (max(1.0, abs(length)) for length in lengths)
    if shapes:
        ratio = min((w / h for w, h in shapes), key=lambda r: abs(math.log(r * height / width)))
        # The edge that is held follows the pointer. A corner keeps the area that it spans.
        if grip.down:
            width = math.sqrt(width * height * ratio) if grip.across else height * ratio
        width = min(width, rooms[0], rooms[1] * ratio)
        height = width / ratio
    (left, right), (top, bottom) = (
        (anchor - round(new), anchor) if length < 0 else (anchor, anchor + round(new))
        for anchor, length, new in zip(anchors, lengths, (width, height), strict=True)
    )
    return left, top, min(right, size[0]), min(bottom, size[1])
