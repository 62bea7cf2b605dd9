"""Clips in a front end that lacks PyAV."""

import sys

import psutil
import pytest

from impasto.dataset.media import clips
from impasto.dataset.media.timing import UnreadableClip
from impasto_installers.environments import Environment, new_folder
from tests.support.films import film
from tests.support.pictures import quarters


def look_at(clip):
    return clips.measure_clip(clip), clips.read_poster(clip).tobytes()


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in environment is a script")
def test_without_pyav_the_engine_reads_clips(tmp_path, monkeypatch):
    clip = film(tmp_path / "é a.mp4", [quarters()] * 5, rotation=90)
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
