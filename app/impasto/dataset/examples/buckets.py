"""Aspect ratio bucketing. Buckets are kept few, since each in use costs a CUDA graph capture."""

import functools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from PIL import Image

from impasto.dataset.media.pictures import Size
from impasto.settings.data import DataSettings

MAX_BUCKETS = 24
# Every family takes sides that are multiples of this, and it lets a bucket be halved exactly.
SMALL_COPY_STEP = 32

# Common camera and screen aspect ratios. At 1024 px in steps of 64 they give SDXL's own buckets.
SHAPES = (1, 4 / 3, 3 / 2, 16 / 9, 2, 3, 4)
# Short sides of the buckets for pictures below the resolution. These are common picture sizes.
_SMALL_SIDES = (32, 64, 128, 256, 384, 512, 640, 768, 896, 1024, 1536, 2048, 3072)
# Weighs cropping against scaling: cropping a tenth counts as much as shrinking by a third.
_CROP_WEIGHT = 4
# Clips may be upscaled this much, or 832 x 480 would miss 848 x 480 and drop to a smaller bucket.
_VIDEO_SLACK = 1.05
# A bucket with more than this share of another's area would only duplicate it.
_NEARLY = 0.85


@dataclass(frozen=True, slots=True)
class Framing:
    """How a picture fits its bucket: scaled until it just covers it, then centre-cropped."""

    source: Size  # After EXIF orientation.
    bucket: Size
    crop: tuple[int, int]  # Left and top, in the scaled picture.

    @property
    def scaled(self) -> Size:
        return _covering(self.source, self.bucket)

    @property
    def share_cut_off(self) -> float:
        return 1 - math.prod(self.bucket) / math.prod(self.scaled)

    def cut_out(self, picture: Image.Image, resampling: Image.Resampling) -> Image.Image:
        """Resize and crop to the bucket. `picture` is the whole source, at any scale."""
        (width, height), (left, top) = self.scaled, self.crop
        box = (
            left * picture.width / width,
            top * picture.height / height,
            (left + self.bucket[0]) * picture.width / width,
            (top + self.bucket[1]) * picture.height / height,
        )
        return picture.resize(self.bucket, resampling, box)


def centred(size: Size, bucket: Size) -> Framing:
    width, height = _covering(size, bucket)
    return Framing(size, bucket, ((width - bucket[0]) // 2, (height - bucket[1]) // 2))


def frame_together(sizes: Iterable[Size], data: DataSettings, step: int) -> dict[Size, Framing]:
    """Choose a bucket for each size. Past MAX_BUCKETS, the least used small ones are merged.

    Sides are multiples of `step`, and the area is at most the resolution squared, or one step.
    """
    assert data.resolution, "data.resolution must be resolved first."
    full, smaller = full_buckets(data.resolution, step), _small_buckets(data.resolution, step)
    if not data.buckets:
        full, smaller = _squares(full), _squares(smaller)

    def nearest(size: Size) -> Size:
        bucket = min(full, key=lambda bucket: _cropped(size, bucket))
        if data.upscale or _scale(size, bucket) <= (_VIDEO_SLACK if data.frames else 1):
            return bucket
        # Only a picture that is thinner than the smallest bucket has to be enlarged.
        return _best(size, [each for each in full + smaller if _fits(size, each)] or full + smaller)

    counts = Counter(sizes)
    chosen = {size: nearest(size) for size in counts}
    use: Counter[Size] = Counter()
    for size, bucket in chosen.items():
        use[bucket] += counts[size]
    small = set(use) - set(full)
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


@functools.cache
def smaller_bucket(bucket: Size, resolution: int) -> Size | None:
    """Return the nearest shape at a lower resolution, or None if it would be hardly smaller."""
    smaller = min(full_buckets(resolution, SMALL_COPY_STEP), key=lambda b: _cropped(bucket, b))
    return smaller if math.prod(smaller) <= _NEARLY * math.prod(bucket) else None


@functools.cache
def reference_bucket(size: Size, bucket: Size) -> Size:
    """Return the size for a further reference: its own shape, in the edited picture's area."""
    others = full_buckets(math.isqrt(math.prod(bucket)), SMALL_COPY_STEP)
    return min((bucket, bucket[::-1], *others), key=lambda each: _cropped(size, each))


def full_buckets(resolution: int, step: int) -> tuple[Size, ...]:
    """List the buckets of pictures that are at least as large as the resolution."""
    side = resolution / step
    buckets = []
    for shape in SHAPES:
        short = max(1, min(round(side / math.sqrt(shape)), int(side)))
        long = max(short, min(round(short * shape), int(side * side / short)))
        buckets.append((long * step, short * step))
    return _both_ways(buckets)


def _small_buckets(resolution: int, step: int) -> tuple[Size, ...]:
    shorts = sorted({max(1, side // step) for side in _SMALL_SIDES})
    buckets = ((int(short * shape) * step, short * step) for short in shorts for shape in SHAPES)
    return _both_ways(bucket for bucket in buckets if math.prod(bucket) <= _NEARLY * resolution**2)


def _squares(buckets: Iterable[Size]) -> tuple[Size, ...]:
    return tuple((width, height) for width, height in buckets if width == height)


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
    """Tell whether `bucket` can replace `own` without upscaling, or much shrinking or cropping."""
    scale, own_scale = _scale(size, bucket), _scale(size, own)
    extra_crop = _cropped(size, bucket) - _cropped(size, own)
    return own_scale / 2 <= scale <= max(1, own_scale) and extra_crop <= math.log(4 / 3)


def _covering(size: Size, bucket: Size) -> Size:
    scale = _scale(size, bucket)
    return round(size[0] * scale), round(size[1] * scale)
