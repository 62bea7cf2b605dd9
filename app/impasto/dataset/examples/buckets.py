"""Fits pictures of any shape into a few sizes. Each size in use costs a GPU graph capture."""

import functools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from impasto.dataset.media.pictures import Size, read_picture

MAX_BUCKETS = 24

# What cameras and screens make. At 1024 px in steps of 64 they give SDXL's own sizes.
_SHAPES = (1, 4 / 3, 3 / 2, 16 / 9, 2, 3, 4)
# Shorter sides for pictures too small for the resolution: the ones that such pictures often have.
_SMALL_SIDES = (32, 64, 128, 256, 384, 512, 640, 768, 896, 1024, 1536, 2048, 3072)
# Cutting off a tenth of a picture is held to be as bad as shrinking it by a third.
_CROP_WEIGHT = 4
# Clips come in standard sizes, and 832 x 480 should not lose a fifth for missing 848 x 480.
_VIDEO_SLACK = 1.05


@dataclass(frozen=True, slots=True)
class Framing:
    """A picture is scaled until it just covers its bucket, and the middle is cut out."""

    source: Size  # After orientation.
    bucket: Size
    crop: tuple[int, int]  # Left and top, in the scaled picture.

    @property
    def scaled(self) -> Size:
        return _covering(self.source, self.bucket)


def frame(size: Size, resolution: int, step: int, upscale: bool, *, video: bool = False) -> Framing:
    """Sides are multiples of `step`, and the area is at most `resolution` squared, or one step."""
    full = _full_buckets(resolution, step)
    bucket = min(full, key=lambda bucket: _cropped(size, bucket))
    if not upscale and _scale(size, bucket) > (_VIDEO_SLACK if video else 1):
        every = full + _small_buckets(resolution, step)
        # Only a picture that is thinner than the smallest bucket has to be enlarged.
        bucket = _best(size, [bucket for bucket in every if _fits(size, bucket)] or every)
    return centred(size, bucket)


def frame_together(
    sizes: Iterable[Size], resolution: int, step: int, upscale: bool, *, video: bool = False
) -> dict[Size, Framing]:
    """As `frame`, but past MAX_BUCKETS the least used small buckets are merged into others."""
    counts = Counter(sizes)
    chosen = {size: frame(size, resolution, step, upscale, video=video).bucket for size in counts}
    use: Counter[Size] = Counter()
    for size, bucket in chosen.items():
        use[bucket] += counts[size]
    small = set(use) - set(_full_buckets(resolution, step))
    while small and len(use) > MAX_BUCKETS:
        rare = min(small, key=lambda bucket: (use[bucket], bucket))
        small.remove(rare)
        others = sorted(set(use) - {rare})
        moves = {
            size: [other for other in others if _can_stand_in(size, other, rare)]
            for size, bucket in chosen.items()
            if bucket == rare
        }
        if all(moves.values()):
            del use[rare]
            for size, candidates in moves.items():
                chosen[size] = _best(size, candidates)
                use[chosen[size]] += counts[size]
    return {size: centred(size, bucket) for size, bucket in chosen.items()}


def read_framed(path: Path, framing: Framing) -> Image.Image:
    """The picture as it is trained on, of exactly the bucket's size."""
    width, height = framing.scaled
    # Decoders reduce by plain averaging, so the last halving is left to the better filter.
    picture = read_picture(path, at_least=(2 * width, 2 * height))
    return cut_out(picture, framing, Image.Resampling.LANCZOS)


def cut_out(picture: Image.Image, framing: Framing, resampling: Image.Resampling) -> Image.Image:
    """The bucket's part of the whole picture, which may be of any size."""
    width, height = framing.scaled
    left, top = framing.crop
    box = (
        left * picture.width / width,
        top * picture.height / height,
        (left + framing.bucket[0]) * picture.width / width,
        (top + framing.bucket[1]) * picture.height / height,
    )
    return picture.resize(framing.bucket, resampling, box)


@functools.cache
def _full_buckets(resolution: int, step: int) -> tuple[Size, ...]:
    side = resolution / step
    buckets = []
    for shape in _SHAPES:
        short = max(1, min(round(side / math.sqrt(shape)), int(side)))
        long = max(short, min(round(short * shape), int(side * side / short)))
        buckets.append((long * step, short * step))
    return _both_ways(buckets)


@functools.cache
def _small_buckets(resolution: int, step: int) -> tuple[Size, ...]:
    shorts = sorted({max(1, side // step) for side in _SMALL_SIDES})
    buckets = ((int(short * shape) * step, short * step) for short in shorts for shape in _SHAPES)
    # One that is nearly full size would only double a bucket that there already is.
    return _both_ways(bucket for bucket in buckets if math.prod(bucket) <= 0.85 * resolution**2)


def _both_ways(buckets: Iterable[Size]) -> tuple[Size, ...]:
    return tuple(dict.fromkeys(way for w, h in buckets for way in ((w, h), (h, w))))


def _fits(size: Size, bucket: Size) -> bool:
    return bucket[0] <= size[0] and bucket[1] <= size[1]


def _cropped(size: Size, bucket: Size) -> float:
    return abs(math.log(size[0] * bucket[1] / (size[1] * bucket[0])))


def _scale(size: Size, bucket: Size) -> float:
    return max(bucket[0] / size[0], bucket[1] / size[1])


def _best(size: Size, buckets: Iterable[Size]) -> Size:
    def harm(bucket: Size) -> float:
        return _CROP_WEIGHT * _cropped(size, bucket) + abs(math.log(_scale(size, bucket)))

    return min(buckets, key=harm)


def _can_stand_in(size: Size, bucket: Size, own: Size) -> bool:
    """Not enlarged, not below half the size of its own bucket, and cropped little more."""
    scale, own_scale = _scale(size, bucket), _scale(size, own)
    extra_crop = _cropped(size, bucket) - _cropped(size, own)
    return own_scale / 2 <= scale <= max(1, own_scale) and extra_crop <= math.log(4 / 3)


def _covering(size: Size, bucket: Size) -> Size:
    scale = _scale(size, bucket)
    return round(size[0] * scale), round(size[1] * scale)


def centred(size: Size, bucket: Size) -> Framing:
    width, height = _covering(size, bucket)
    return Framing(size, bucket, ((width - bucket[0]) // 2, (height - bucket[1]) // 2))
