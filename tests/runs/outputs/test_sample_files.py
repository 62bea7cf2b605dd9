import av
import numpy as np
import pytest
from PIL import Image

from impasto.dataset.media import video
from impasto.dataset.media.pictures import read_picture
from impasto.runs.outputs.samples import SampleFiles, read_preview, write_sample
from impasto_system.files import WriteFailed
from tests.support.films import counter, numbers_in
from tests.support.pictures import assert_shows, quarters


def test_one_frame_is_one_picture(tmp_path):
    assert write_sample(tmp_path, "a", quarters()[None], None) == SampleFiles("a.png", None)
    (file,) = tmp_path.iterdir()
    with Image.open(file) as picture:
        assert (np.array(picture) == quarters()).all()


@pytest.mark.parametrize("codec", ["h264", "mpeg4"])
def test_a_clip_plays_with_its_rate_and_its_colours(tmp_path, monkeypatch, codec):
    if codec == "mpeg4":
        monkeypatch.setattr(video.av, "codecs_available", {"mpeg4"})
    frames = np.stack([quarters(), *counter(30)[::10]])[:, :63, :95]
    assert write_sample(tmp_path, "a.b", frames, 8) == SampleFiles("a.b.png", "a.b.mp4")
    with av.open(tmp_path / "a.b.mp4") as container:
        (stream,) = container.streams
        assert (stream.codec.name, stream.pix_fmt, stream.average_rate) == (codec, "yuv420p", 8)
        decoded = [frame.to_ndarray(format="rgb24") for frame in container.decode(stream)]
    assert numbers_in(decoded[1:]) == [0, 10, 20]
    assert_shows(read_picture(tmp_path / "a.b.mp4"), within=5)
    preview = read_preview(tmp_path / "a.b.mp4")
    assert numbers_in(np.array(preview.at(time)) for time in (0.13, 0.49, 0.76)) == [0, 20, 10]


def test_a_failed_write_says_so_and_a_lost_preview_is_none(tmp_path):
    (tmp_path / "a.mp4").mkdir()
    with pytest.raises(WriteFailed, match=r"a\.mp4"):
        write_sample(tmp_path, "a", np.stack(counter(5)), 16)
    assert [file.name for file in tmp_path.iterdir()] == ["a.mp4"]
    assert read_preview(tmp_path / "a.mp4") is None
