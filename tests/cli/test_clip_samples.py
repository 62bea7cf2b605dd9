"""`impasto sample` for a model that makes clips."""

import json
from pathlib import Path

import av
import pytest

from impasto.dataset.synthetic import paint_sunsets
from impasto.runs.outputs.samples import read_preview
from tests.support.rig import Rig

pytestmark = pytest.mark.slow


def test_a_video_models_sample_is_an_mp4_with_a_poster_and_a_preview(impasto, tiny_model, tmp_path):
    paint_sunsets(tmp_path / "pictures", 3, ((64, 64),))
    quick = ["device.backend=cpu", "train.steps=1", "data.resolution=64", "sample.frames=5"]
    run = Rig(tmp_path / "run", tiny_model("wan"), tmp_path / "pictures", quick).train().run

    said = json.loads(impasto("sample", run.path, "--prompt", "a fox runs", "--json").stdout)

    (video,) = map(Path, said["samples"])
    assert (video.parent, video.suffix) == (run.samples, ".mp4")
    with av.open(video) as file:
        assert file.streams.video[0].average_rate == 16
        assert [(frame.width, frame.height) for frame in file.decode(video=0)] == [(64, 64)] * 5
    assert video.with_suffix(".png").exists()
    assert read_preview(video).ends[-1] == pytest.approx(5 / 16, abs=0.01)
