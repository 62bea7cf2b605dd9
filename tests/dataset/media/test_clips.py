import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from impasto.dataset.examples.frames import read_fitted, read_framed_mask, read_frames
from impasto.dataset.folders import measuring
from impasto.dataset.media.pictures import read_picture
from impasto.dataset.media.timing import choose_lengths
from impasto.dataset.synthetic import paint_clips
from impasto.gui.state.gallery import Request, read_gallery
from impasto.settings.data import DataSettings
from impasto_system.errors import Refused
from tests.support.films import BT601, BT709, BT2020, counter, film, numbers_in, plain_film
from tests.support.pictures import COLOURS, SIZE, assert_shows, build, coded, encoded, put, quarters
from tests.support.scans import items, scanned, settled, trained_on

STILL = [quarters()] * 6


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_a_clip_is_turned_as_a_player_turns_it(tmp_path, degrees, mirror):
    film(tmp_path / "a.MOV", STILL, rotation=degrees, mirror=mirror)
    corners = np.rot90(np.reshape(COLOURS, (2, 2, 3)), degrees // 90)
    expected = (corners[:, ::-1] if mirror else corners).reshape(4, 3).tolist()
    assert items(tmp_path)["a.MOV"].size == (SIZE[::-1] if degrees % 180 else SIZE)
    assert_shows(Image.fromarray(trained_on(tmp_path)[-1]), expected)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("matrix", [BT601, BT709, BT2020])
def test_colour_follows_the_range_and_the_matrix(tmp_path, matrix, full):
    assert_shows(read_picture(film(tmp_path / "a.mp4", STILL, matrix=matrix, full=full)), within=4)


@pytest.mark.parametrize(
    ("size", "matrix"),
    [(SIZE, BT601), ((480, 832), BT601), ((1280, 64), BT709), ((64, 1280), BT709)],
)
def test_an_unstated_matrix_goes_by_the_size(tmp_path, size, matrix):
    clip = film(tmp_path / "a.mp4", [quarters(size=size)], matrix=matrix, tagged=False)
    assert_shows(read_picture(clip), within=4)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *((name, "mpeg2video") for name in ("a.mxf", "a.vob", "a.m2v", "a.mpg", "a.m2ts", "a.wtv")),
        *(("a.asf", "wmv2"), ("a.f4v", "libx264"), ("a.rm", "rv20"), ("a.ivf", "libvpx")),
        ("a.y4m", "rawvideo"),
    ],
)
def test_other_containers(tmp_path, name, codec):
    film(tmp_path / name, counter(25), 25, codec=codec)
    assert numbers_in(trained_on(tmp_path, frames=17, fps=25)) == list(range(17))


@pytest.mark.parametrize("name", ["a.webm", "a.mkv"])
@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_a_transparent_clip_is_laid_on_white(tmp_path, name, codec):
    frames = [np.dstack([each, quarters([255, 0, 255, 0])]) for each in counter(9)]
    for frame in frames:
        frame[..., :3][frame[..., 3] == 0] = (0, 200, 0)
    options = {"auto-alt-ref": "0", "qmin": "0", "qmax": "4", "crf": "4", "b": "1M"}
    plain_film(tmp_path / name, frames, codec, "yuva420p", options)
    seen = trained_on(tmp_path, fps=25)
    assert numbers_in(seen) == list(range(9))
    assert_shows(Image.fromarray(seen[-1]), [32, 255, 0, 255])
    assert items(tmp_path)[name].appearance.transparent


@pytest.mark.parametrize(("name", "codec"), [("a.mts", "libx264"), ("a.mpg", "mpeg2video")])
@pytest.mark.parametrize("first_field", [0, 1])
def test_interlacing_is_removed(tmp_path, name, codec, first_field):
    frames = np.full((9, 64, 256, 3), 30, np.uint8)
    for field in range(18):
        frames[field // 2, (field + first_field) % 2 :: 2, 12 * field : 12 * field + 12] = 230
    plain_film(tmp_path / name, frames, codec, "yuv420p", {"qmax": "2"}, ("tt", "bb")[first_field])
    seen = trained_on(tmp_path, fps=25, resolution=128)
    assert seen.shape == frames.shape
    for number, frame in enumerate(seen):
        rows, columns = np.nonzero(frame[8:-8, :, 1] > 130)
        assert (len(rows), columns.min()) == (48 * 12, 24 * number)


@pytest.mark.parametrize(("primaries", "curve"), [(9, 16), (9, 18), (12, 13), (9, 1)])
def test_hdr_and_wide_gamut_clips_become_srgb(tmp_path, primaries, curve):
    frame = quarters(255 * coded(COLOURS, primaries, curve), dtype=float)
    film(tmp_path / "a.mp4", [frame] * 5, matrix=BT2020, primaries=primaries, curve=curve)
    assert_shows(Image.fromarray(trained_on(tmp_path)[-1]))


def test_hdr_that_only_the_container_states(tmp_path):
    frame = np.dstack([quarters((255 * coded(COLOURS, 9, 16)).round()), quarters([255] * 3 + [0])])
    tags = {"color_primaries": 9, "color_trc": 16, "colorspace": 6}
    plain_film(tmp_path / "a.mov", [frame] * 5, "prores_ks", "yuva444p10le", {}, **tags)
    assert_shows(read_picture(tmp_path / "a.mov"), [*COLOURS[:3], 255])


@pytest.mark.parametrize(("name", "packet"), [("a.mts", 188), ("a.m2ts", 192)])
def test_a_transport_stream_that_is_cut_off_is_named(tmp_path, name, packet):
    noise = np.random.default_rng(0).integers(0, 256, (24, 64, 96, 3), np.uint8)
    whole = film(tmp_path / f"whole-{name}", noise).read_bytes()
    for extra in (0, 1, 100):
        put(tmp_path / f"{extra}{name}", whole[: len(whole) // packet * 3 // 5 * packet + extra])
    *cut, kept = items(tmp_path).values()
    assert kept.usable
    assert all("cut off" in item.problem for item in cut)


def test_a_clip_under_a_pictures_name_is_named(tmp_path):
    film(tmp_path / "a.mp4", STILL).rename(tmp_path / "a.gif")
    assert "Give it a clip's ending" in items(tmp_path)["a.gif"].problem


def test_pixels_become_square(tmp_path):
    film(tmp_path / "a.mp4", STILL, pixel_shape=Fraction(4, 3), rotation=90)
    assert items(tmp_path)["a.mp4"].size == (64, 128)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.mts", "a.ts", "a.3g2", "a.nut"])
def test_every_frame_comes_once_and_in_order(tmp_path, name):
    film(tmp_path / name, counter(17))
    timing = items(tmp_path)[name].timing
    assert (timing.frames, round(timing.fps, 1)) == (17, 16)
    assert numbers_in(trained_on(tmp_path)) == list(range(17))


@pytest.mark.parametrize(
    ("count", "rate", "expected"),
    [
        (20, 32, [0, 2, 4, 6, 8, 10, 12, 14, 16]),
        (5, 8, [0, 0, 1, 1, 2, 2, 3, 3, 4]),
        (9, 15.98, range(9)),
        (45, 16, range(33)),
    ],
)
def test_retiming_keeps_the_speed(tmp_path, count, rate, expected):
    film(tmp_path / "a.mp4", counter(count), rate)
    assert numbers_in(trained_on(tmp_path)) == list(expected)


def test_a_variable_rate_is_followed(tmp_path):
    sixteenths = [0, 0.5, 1, 1.5, 2, 5, 6, 7, 8, 9]
    film(tmp_path / "a.mp4", counter(10), times=[3 + each / 16 for each in sixteenths])
    assert numbers_in(trained_on(tmp_path)) == [0, 2, 4, 4, 4, 5, 6, 7, 8]


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("a.mp4", {}),
        ("a.mp4", {"options": {"movflags": "faststart"}}),
        ("a.mkv", {}),
        ("a.webm", {"codec": "libvpx"}),
        ("a.avi", {"codec": "mpeg4"}),
    ],
)
def test_a_clip_that_is_cut_off_is_named(tmp_path, name, how):
    noise = np.random.default_rng(0).integers(0, 256, (24, 64, 96, 3), np.uint8)
    whole = film(tmp_path / f"whole-{name}", noise, **how).read_bytes()
    for tenths in (1, 5, 8):
        put(tmp_path / f"{tenths}{name}", whole[: len(whole) * tenths // 10])
    built = build([tmp_path], frames=9, fps=16)
    assert {example.file.name for example in built.train} == {f"whole-{name}"}
    assert sum("cut off" in notice and "again" in notice for notice in built.notices) == 3


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_sound_that_outlasts_the_pictures_is_no_damage(tmp_path, name):
    film(tmp_path / name, counter(9), sound=3)
    assert numbers_in(trained_on(tmp_path)) == list(range(9))


def test_what_is_no_clip_is_named(tmp_path):
    film(tmp_path / "real.mp4", STILL)
    put(tmp_path / "empty.mp4", b"")
    put(tmp_path / "list.mp4", b"ffconcat version 1.0\nfile real.mp4\n")
    found = items(tmp_path)
    assert "empty" in found["empty.mp4"].problem
    assert "not a clip" in found["list.mp4"].problem


def test_a_clip_too_short_after_retiming_is_named(tmp_path):
    film(tmp_path / "blink.mp4", counter(12), 60)
    with pytest.raises(Refused, match=r"blink.*12 frames at 60 fps become 3 at 16 fps, and 5 are"):
        build([tmp_path], frames=33, fps=16)


def test_scan_skips_a_clip_that_training_would(impasto, tmp_path):
    film(tmp_path / "blink.mp4", counter(3), 16)
    with pytest.raises(Refused, match=r"No clip in .* it has 3 frames, and 5 are needed"):
        build([tmp_path], frames=33, fps=16)
    film(tmp_path / "enough.mp4", counter(5), 60)
    report = json.loads(impasto("scan", tmp_path, "--json").stdout)
    assert [item["usable"] for item in report["items"]] == [False, True]
    assert not any("blink.mp4" in finding["paths"] for finding in report["health"])


def test_a_standard_size_keeps_its_full_bucket(tmp_path):
    film(tmp_path / "a.mp4", [quarters(size=(832, 480))] * 5)
    assert trained_on(tmp_path, resolution=640).shape == (5, 480, 848, 3)


def test_lengths_are_few_and_lose_little():
    counts = [5, 20, *[33] * 5, 38, 41, *[49] * 9, 81, 300]
    lengths = choose_lengths(counts, 81)
    assert lengths == {5: 5, 20: 5, 33: 33, 38: 33, 41: 33, 49: 49, 81: 81, 300: 81}


def test_stills_mix_with_clips_and_a_mask_covers_a_clip(tmp_path):
    paint_clips(tmp_path, 1, (64, 64), 30)
    put(tmp_path / "still.png")
    put(tmp_path / "sinking-00000-masklabel.png", encoded(quarters([0, 0, 255, 255], (64, 64))))
    built = build([tmp_path], frames=9, fps=16)
    clip, _, _, still = built.train
    assert (read_frames(clip).shape, len(read_frames(still))) == ((9, 64, 64, 3), 1)
    assert (read_fitted(clip.file, (64, 64)) == read_frames(clip)[0]).all()
    assert (read_frames(clip)[0] != read_frames(clip)[8]).any()
    assert np.array(read_framed_mask(clip))[[0, -1], 0].tolist() == [0, 255]
    assert any(
        n.startswith("1 clip is longer than 0.6 s: 90%") and "cut sinking" in n
        for n in built.notices
    )
    others = build([tmp_path], frames=5, fps=16), build([tmp_path], frames=9, fps=12)
    assert len({each.fingerprint for each in (built, *others)}) == 3


def test_a_model_of_stills_leaves_clips_unread(tmp_path):
    put(tmp_path / "a.mp4", b"never opened")
    with pytest.raises(Refused, match="only clips"):
        build([tmp_path])
    put(tmp_path / "b.png", caption="b")
    (notice,) = build([tmp_path]).notices
    assert notice.endswith("leaves out 1 clip: a.mp4.")
    gallery = read_gallery(Request("sdxl", DataSettings(folders=[tmp_path])))
    assert "Choose a video model" in gallery.entries[1].problem


def test_the_poster_skips_a_fade_in_but_training_does_not(tmp_path):
    clip = film(tmp_path / "a.mp4", [0 * quarters()] * 2 + STILL)
    assert_shows(read_picture(clip))
    assert read_fitted(clip, (32, 32)).max() == 0


def test_a_second_scan_decodes_no_clip(tmp_path, monkeypatch):
    settled(film(tmp_path / "a.mp4", STILL))
    first = scanned(tmp_path)
    monkeypatch.delattr(measuring, "measure_clip")
    assert scanned(tmp_path) == first


def test_scan_reports_clips(impasto, tmp_path):
    film(tmp_path / "in/a.mp4", [quarters()] * 12, 24)
    film(tmp_path / "in/b.mp4", [quarters()] * 13, 24)
    put(tmp_path / "in/c.png")
    result = impasto("scan", tmp_path / "in", "--json", "--previews", tmp_path / "out")
    report = json.loads(result.stdout)
    clip, _, still = report["items"]
    assert (clip["frames"], clip["fps"], clip["duration"], still["frames"]) == (12, 24, 0.5, None)
    assert_shows(read_picture(Path(clip["preview"])))
    assert report["notices"] == []
    assert not any("duplicates" in finding["kind"] for finding in report["health"])
