"""Says why a crop or a cut does not fit its file."""

import math

from impasto.dataset.media.parts import Crop, Cut, Part
from impasto.dataset.media.pictures import Size
from impasto.dataset.media.timing import MIN_FRAMES, Timing
from impasto_system.errors import Refused
from impasto_system.text import counted

MIN_SIDE = 32
# Copying a clip into another container may change its length by a few frames.
_SAME_LENGTH_SECONDS = 0.2


def misfit(part: Part, size: Size, clip: Timing | None) -> Refused | None:
    """Check a part against its file's size and, unless it is a picture or animation, its timing."""
    if isinstance(part, Cut):
        if clip is None:
            return Refused("Only a video file can be cut.", "Crop a picture or an animation.")
        return _cut_misfit(part, clip)
    if clip:
        return Refused("A clip cannot be cropped.", "Cut it, or crop it in a video editor.")
    return _crop_misfit(part, size)


def _crop_misfit(crop: Crop, size: Size) -> Refused | None:
    (left, top, right, bottom), (width, height) = crop.box, size
    box = ",".join(map(str, crop.box))
    if crop.source_size != size:
        return Refused(
            f"The picture was {crop.source_size[0]} x {crop.source_size[1]} when it was cropped, "
            f"and is now {width} x {height}.",
            "Crop it again, or put the earlier picture back. Its crops and captions are kept.",
        )
    if right <= left or bottom <= top:
        return Refused(
            f"The crop {box} is empty.",
            "Give its left, top, right and bottom edges, not its width and height.",
        )
    if left < 0 or top < 0 or right > width or bottom > height:
        return Refused(
            f"The crop {box} reaches outside the picture, which is {width} x {height} upright.",
            f"Keep it within 0,0,{width},{height}.",
        )
    if min(crop.size) < MIN_SIDE:
        return Refused(
            f"The crop {box} is too small: {right - left} x {bottom - top}.",
            f"Make it at least {MIN_SIDE} px a side.",
        )
    return None


def _cut_misfit(cut: Cut, clip: Timing) -> Refused | None:
    span = f"from {cut.start:g} to {cut.end:g} s"
    if not math.isclose(cut.source_seconds, clip.seconds, abs_tol=_SAME_LENGTH_SECONDS):
        return Refused(
            f"The clip was {cut.source_seconds:.1f} s long when it was cut, "
            f"and is now {clip.seconds:.1f} s.",
            "Cut it again, or put the earlier clip back. Its cuts and captions are kept.",
        )
    if cut.end <= cut.start:
        return Refused(f"The cut {span} is empty.", "Give its start, and then its end.")
    if not 0 <= cut.start < cut.end <= clip.seconds + _SAME_LENGTH_SECONDS:
        return Refused(
            f"The cut {span} reaches outside the clip, which is {clip.seconds:g} s long.",
            f"Keep it within 0-{clip.seconds:g}.",
        )
    if (frames := cut.timing_in(clip).frames) < MIN_FRAMES:
        return Refused(
            f"The cut {span} is too short: it has {counted(frames, 'frame')}, "
            f"and {MIN_FRAMES} are needed.",
            f"Make it at least {MIN_FRAMES / clip.fps:.2f} s long.",
        )
    return None
