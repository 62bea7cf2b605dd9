import math
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from impasto.dataset.examples.buckets import MAX_BUCKETS, frame_together
from impasto.dataset.examples.frames import read_framed
from impasto.settings.data import DataSettings
from tests.support.pictures import assert_shows, encoded, put, quarters

sides = st.integers(32, 600) | st.integers(32, 30_000)
sizes = st.tuples(sides, sides)
resolutions = st.integers(32, 4096)
steps = st.sampled_from([1, 8, 16, 32, 64, 128])


def framed(sizes, resolution, step, upscale):
    return frame_together(sizes, DataSettings(resolution=resolution, upscale=upscale), step)


def frame(size, resolution, step, upscale):
    return framed([size], resolution, step, upscale)[size]


@given(sizes, resolutions, steps, st.booleans())
def test_any_picture_gets_a_bucket_that_it_covers(size, resolution, step, upscale):
    framing = frame(size, resolution, step, upscale)
    assert framing.source == size
    assert all(side > 0 and side % step == 0 for side in framing.bucket)
    assert math.prod(framing.bucket) <= max(resolution, step) ** 2
    spare = np.subtract(framing.scaled, framing.bucket)
    assert spare.min() == 0
    assert framing.crop == tuple(spare // 2)


@given(sizes, resolutions, steps)
def test_a_picture_is_enlarged_only_when_asked_or_thinner_than_a_step(size, resolution, step):
    bucket = frame(size, resolution, step, upscale=False).bucket
    assert min(size) < step or (bucket[0] <= size[0] and bucket[1] <= size[1])


@given(st.integers(256, 8000), st.floats(1, 4), st.sampled_from([512, 768, 1024]), st.booleans())
def test_little_is_cropped(short, shape, resolution, upscale):
    framing = frame((short, round(short * shape)), resolution, 64, upscale)
    assert math.prod(framing.bucket) / math.prod(framing.scaled) > 0.72


@pytest.mark.parametrize(
    ("size", "bucket"),
    [
        ((4000, 4000), (1024, 1024)),
        ((4032, 3024), (1152, 896)),
        ((4000, 6000), (832, 1216)),
        ((1920, 1080), (1344, 768)),
        ((1024, 1024), (1024, 1024)),
        ((832, 1216), (832, 1216)),
        ((512, 512), (512, 512)),
        ((512, 768), (512, 768)),
        ((768, 1024), (768, 1024)),
    ],
)
def test_usual_sizes(size, bucket):
    assert frame(size, 1024, 64, upscale=False).bucket == bucket


@pytest.mark.parametrize("step", [8, 16, 64])
def test_there_are_few_buckets(step):
    rng = random.Random(0)
    mixed = [(rng.randint(200, 2000), rng.randint(200, 2000)) for _ in range(1000)]
    assert len({frame(size, 1024, step, upscale=True).bucket for size in mixed}) <= 13
    together = framed(mixed, 1024, step, upscale=False)
    assert len({framing.bucket for framing in together.values()}) <= MAX_BUCKETS
    assert together.keys() == set(mixed)
    assert all(f.bucket[0] <= w and f.bucket[1] <= h for (w, h), f in together.items())
    assert together == framed(reversed(mixed), 1024, step, upscale=False)


@given(st.lists(sizes, max_size=MAX_BUCKETS))
def test_below_the_limit_pictures_do_not_affect_each_other(some):
    alone = {size: frame(size, 1024, 64, False) for size in some}
    assert framed(some, 1024, 64, False) == alone


@settings(max_examples=settings().max_examples // 5)
@given(st.randoms(use_true_random=True), resolutions, steps)
def test_merging_buckets_enlarges_nothing_and_ignores_the_order(rng, resolution, step):
    many = [(rng.randint(32, resolution), rng.randint(32, resolution)) for _ in range(80)]
    together = framed(many, resolution, step, upscale=False)
    alone = {size: frame(size, resolution, step, upscale=False).bucket for size in many}
    assert {framing.bucket for framing in together.values()} <= set(alone.values())
    for size, framing in together.items():
        assert min(size) < step or all(np.less_equal(framing.bucket, size))
        assert np.subtract(framing.scaled, framing.bucket).min() == 0
    rng.shuffle(many)
    assert framed(many, resolution, step, upscale=False) == together


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@pytest.mark.parametrize("size", [(1002, 666), (34, 46), (64, 64), (4000, 34), (130, 1990)])
@pytest.mark.parametrize("upscale", [False, True])
def test_a_framed_picture_is_the_middle_at_the_size_of_its_bucket(tmp_path, kind, size, upscale):
    path = put(tmp_path / "a.png", encoded(quarters(size=size), kind, quality=95))
    framing = frame(size, 128, 32, upscale)
    picture = read_framed(path, framing)
    assert picture.size == framing.bucket
    assert_shows(picture)


def test_a_picture_that_fits_is_cropped_and_not_resampled(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (64, 70, 3), dtype=np.uint8)
    picture = read_framed(put(tmp_path / "a.png", encoded(pixels)), frame((70, 64), 64, 64, False))
    assert np.array_equal(picture, pixels[:, 3:67])


@pytest.mark.parametrize(("upscale", "small"), [(False, 256), (True, 512)])
def test_without_buckets_every_picture_is_cropped_to_a_square(upscale, small):
    data = DataSettings(resolution=512, buckets=False, upscale=upscale)
    wide, tall = frame_together([(2000, 1000), (300, 900)], data, 64).values()
    assert (wide.bucket, wide.crop, tall.bucket) == ((512, 512), (256, 0), (small, small))
