import os
from pathlib import Path

import pytest

from impasto_system.files import WriteFailed, partial_beside, remove_partial_files, write_atomically


@pytest.mark.parametrize(("refusals", "content"), [(3, "new"), (999, "old")])
def test_windows_waits_a_moment_for_a_file_that_is_open(tmp_path, monkeypatch, refusals, content):
    path, replace, left = tmp_path / "file", Path.replace, iter(range(refusals))
    path.write_text("old")

    def blocked(source, target):
        if next(left, None) is not None:
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", blocked)
        patch.setattr("sys.platform", "win32")
        patch.setattr("time.sleep", lambda _: None)
        try:
            write_atomically(path, "new")
        except WriteFailed as error:
            assert (content, "has it open" in error.remedy) == ("old", True)  # noqa: PT017
    assert [file.read_text() for file in tmp_path.iterdir()] == [content]


def test_a_file_is_written_aside_and_flushed_before_it_takes_its_name(tmp_path, monkeypatch):
    path, flushed = tmp_path / "file", []
    path.write_text("old")
    monkeypatch.setattr(
        os, "fsync", lambda n: flushed.append((os.fstat(n).st_size, path.read_text()))
    )
    write_atomically(path, "newer")
    assert (flushed[0], path.read_text()) == ((5, "old"), "newer")


def test_a_leftover_that_cannot_be_deleted_does_not_stop_the_clean_up(tmp_path):
    stuck, other = partial_beside(tmp_path / "a"), partial_beside(tmp_path / "b")
    stuck.mkdir()
    other.touch()
    remove_partial_files(tmp_path)
    assert list(tmp_path.iterdir()) == [stuck]


@pytest.mark.parametrize(("length", "remedy"), [(100, "drive is connected"), (260, "too long")])
def test_windows_calls_a_long_path_missing_and_we_do_not(monkeypatch, length, remedy):
    path, error = Path("a" * length), FileNotFoundError(2, "No such file or directory")
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", "win32")
        failure = WriteFailed(path, error)
    assert remedy in failure.remedy
