"""Clips in a front end that lacks PyAV."""

import contextlib
import sys

import psutil
import pytest

from impasto.dataset.media import clips
from impasto.dataset.media.timing import UnreadableClip
from impasto_installers.environments import Environment, new_folder
from impasto_system.progress import SILENT
from tests.support.films import counter, film


def look_at(clip):
    timing = clips.measure_clip(clip)
    with contextlib.closing(clips.ClipPlayer(clip, timing, 48)) as player:
        shown = [player.picture_at(seconds).tobytes() for seconds in (0.25, 0.3, 0)]
    posters = [clips.read_poster(clip, start).tobytes() for start in (0, 0.25)]
    return timing, posters, shown, clips.find_scenes(clip, timing, SILENT)


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in environment is a script")
def test_without_pyav_the_engine_reads_clips(tmp_path, monkeypatch):
    clip = film(tmp_path / "é a.mp4", counter(9), rotation=90)
    (cut := tmp_path / "cut.mp4").write_bytes(clip.read_bytes()[:500])
    with pytest.raises(UnreadableClip) as refusal:
        clips.measure_clip(cut)
    here = look_at(clip)
    monkeypatch.setattr(clips, "_has_pyav", lambda: False)
    monkeypatch.setattr(clips, "_RETRY_SECONDS", 0)
    with pytest.raises(UnreadableClip, match=r"not set up yet.*`impasto setup`"):
        look_at(clip)

    environment = Environment("cpu", new_folder("cpu"), (), None)
    environment.python.parent.mkdir(parents=True, exist_ok=True)
    environment.python.write_text("#!/bin/sh\nexit 1\n")
    environment.switch_in()
    with pytest.raises(UnreadableClip, match="engine, which does not start"):
        look_at(clip)
    environment.python.chmod(0o755)
    with pytest.raises(UnreadableClip, match="decoder stopped"):
        look_at(clip)

    environment.python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    before = set(psutil.Process().children())
    try:
        assert look_at(clip) == here
        with pytest.raises(UnreadableClip) as there:
            clips.measure_clip(cut)
        assert str(there.value) == str(refusal.value)
    finally:
        (worker,) = set(psutil.Process().children()) - before
        worker.kill()
