import numpy as np
import pytest
from PIL import Image

from impasto.dataset.examples.frames import read_frames
from tests.support.films import counter, numbers_in
from tests.support.pictures import assert_shows, build, encoded, put, quarters
from tests.support.scans import items, settled, trained_on

KINDS = ["GIF", "WEBP", "PNG", "AVIF"]


def animate(folder, kind, frames, duration=50, **options):
    first, *rest = map(Image.fromarray, frames)
    options |= {"save_all": True, "append_images": rest, "duration": duration}
    content = encoded(first, kind, lossless=True, quality=100, **options)
    return settled(put(folder / f"a.{kind.lower()}", content, caption="it counts"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_clip_for_a_video_model_and_a_named_still_for_others(tmp_path, kind):
    file = animate(tmp_path, kind, counter(9))
    as_still = build([tmp_path])
    assert numbers_in(read_frames(as_still.train[0])) == [0]
    (notice,) = as_still.notices
    assert f"only the first frame is used: {file.name}." in notice
    assert numbers_in(trained_on(tmp_path, fps=20)) == list(range(9))
    assert build([tmp_path]) == as_still


@pytest.mark.parametrize("kind", KINDS)
def test_each_frame_lasts_its_own_time(tmp_path, kind):
    animate(tmp_path, kind, counter(4), [50, 200, 100, 100])
    assert numbers_in(trained_on(tmp_path, fps=20)) == [0, 1, 1, 1, 1, 2, 2, 3, 3]


def test_no_delay_plays_as_in_a_browser(tmp_path):
    animate(tmp_path, "GIF", counter(9), 0)
    assert items(tmp_path)["a.gif"].timing == (9, 0.9)


def test_an_apngs_fallback_picture_is_not_played(tmp_path):
    animate(tmp_path, "PNG", counter(6), default_image=True)
    assert numbers_in(trained_on(tmp_path, fps=20)) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])
def test_every_frame_is_laid_on_white(tmp_path, kind):
    frames = [np.dstack([each, quarters([255, 255, 0, 255])]) for each in counter(5)]
    animate(tmp_path, kind, frames)
    assert_shows(Image.fromarray(trained_on(tmp_path, fps=20)[-1]), [16, 255, 255, 128], within=2)


def test_one_too_short_for_a_clip_is_a_still(tmp_path):
    animate(tmp_path, "GIF", counter(2))
    built = build([tmp_path], frames=9, fps=16)
    assert len(read_frames(built.train[0])) == 1
    assert "first frame" in built.notices[0]


@pytest.mark.parametrize("kind", ["GIF", "PNG"])
def test_one_that_is_cut_off_still_has_its_first_frame(tmp_path, kind):
    noise = np.random.default_rng(0).integers(0, 256, (9, 64, 96, 3), np.uint8)
    file = animate(tmp_path, kind, noise)
    put(file, file.read_bytes()[: file.stat().st_size // 2])
    assert "cut off" in items(tmp_path)[file.name].problem
    assert len(build([tmp_path]).train) == 1


def test_pages_are_no_animation(tmp_path):
    first, *rest = map(Image.fromarray, counter(9))
    put(tmp_path / "a.tif", encoded(first, "TIFF", save_all=True, append_images=rest))
    assert len(trained_on(tmp_path)) == 1
