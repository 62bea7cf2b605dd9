import errno
import os
from pathlib import Path

import pytest

from impasto.runs import history
from impasto.runs.folder import RunFolder
from impasto_system.files import WriteFailed


@pytest.fixture
def runs(tmp_path):
    """Two that are known, the newest first."""
    folders = [RunFolder(tmp_path / name) for name in ("new", "old")]
    for run in reversed(folders):
        run.path.mkdir()
        run.config.touch()
        run.events.touch()
        history.remember(run)
    return folders


@pytest.mark.skipif(os.name == "nt", reason="Windows tells a file without `stat`")
def test_a_run_on_a_drive_that_does_not_answer_hides_no_other(runs, monkeypatch):
    stat = os.stat

    def stale(path, **options):
        if path in (runs[0].config, runs[0].events):
            raise OSError(errno.ESTALE, "Stale file handle")
        return stat(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", stale)
        assert history.known_runs() == runs[1:]
    assert history.known_runs() == runs


def test_a_list_that_is_locked_for_a_moment_is_not_written_over(runs, monkeypatch):
    def locked(_):
        raise PermissionError(errno.EACCES, "It is being used by another process")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", locked)
        assert history.known_runs() == []
        with pytest.raises(WriteFailed, match="used by another process"):
            history.remember(runs[1])
    assert history.known_runs() == runs
