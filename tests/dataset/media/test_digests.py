import os

import pytest

from impasto.dataset.examples import frames
from impasto.dataset.folders import masks
from impasto.dataset.media.digests import PictureChanged
from tests.support.films import counter, film
from tests.support.pictures import build, encoded, put, quarters
from tests.support.scans import settled

OTHER = encoded(quarters()[::-1].copy())


@pytest.mark.parametrize("content", [OTHER, OTHER[:50], None])
def test_a_picture_saved_or_removed_after_the_scan_is_not_read(tmp_path, content):
    file = put(tmp_path / "a.png")
    (example,) = build([tmp_path]).train
    put(file, content) if content else file.unlink()
    with pytest.raises(PictureChanged, match=r"a\.png was changed"):
        frames.read_frames(example)


@pytest.mark.parametrize("content", [OTHER, OTHER[:50]])
@pytest.mark.parametrize("taken_back", [False, True])
def test_nor_one_saved_while_it_is_decoded(tmp_path, monkeypatch, content, taken_back):
    file = settled(put(tmp_path / "a.png"))
    (example,) = build([tmp_path]).train
    original, read = file.read_bytes(), frames.read_framed

    def read_during_a_save(*arguments):
        put(file, content)
        try:
            return read(*arguments)
        finally:
            put(file, original if taken_back else content)

    monkeypatch.setattr(frames, "read_framed", read_during_a_save)
    with pytest.raises(PictureChanged):
        frames.read_frames(example)


def test_a_new_date_is_no_change(tmp_path):
    file = put(tmp_path / "a.png")
    (example,) = build([tmp_path]).train
    first = frames.read_frames(example)
    os.utime(file, (1, 1))
    assert (frames.read_frames(example) == first).all()


def test_clips_and_before_pictures_are_checked_too(tmp_path):
    film(tmp_path / "clips/a.mp4", counter(9))
    put(tmp_path / "after/a.png")
    put(tmp_path / "before/a.png")
    (clip,) = build([tmp_path / "clips"], frames=9).train
    (pair,) = build([{"path": tmp_path / "after", "before": "../before"}]).train
    film(tmp_path / "clips/a.mp4", counter(9)[::-1])
    put(tmp_path / "before/a.png", OTHER)
    for read, example in ((frames.read_frames, clip), (frames.read_before, pair)):
        with pytest.raises(PictureChanged):
            read(example)


@pytest.mark.parametrize("name", ["a-masklabel.png", "masks/a.png"])
@pytest.mark.parametrize("while_decoding", [False, True])
def test_nor_a_mask(tmp_path, monkeypatch, name, while_decoding):
    put(tmp_path / "a.png")
    (tmp_path / "masks").mkdir()
    file, decode = put(tmp_path / name), masks.decode
    (example,) = build([{"path": tmp_path, "masks": "masks"}]).train
    assert frames.read_framed_mask(example).size == example.framing.bucket
    if while_decoding:
        monkeypatch.setattr(masks, "decode", lambda _, **how: decode(put(file, OTHER), **how))
    else:
        put(file, OTHER)
    with pytest.raises(PictureChanged):
        frames.read_framed_mask(example)
