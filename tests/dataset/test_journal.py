import os
import subprocess
import sys

import pytest

from impasto.dataset import journal
from impasto.dataset.journal import Change, changes, undo
from impasto_common.errors import Refused
from impasto_common.files import WriteFailed
from tests.dataset.samples import contents, put


@pytest.fixture
def root(tmp_path):
    put(tmp_path / "set/a.txt", b"caf\xe9\r\n")
    put(tmp_path / "set/b.txt", b"b")
    return tmp_path / "set"


def test_changes_are_undone_newest_first_to_the_byte(root, tmp_path):
    outside = put(tmp_path / "outside.txt", b"old")
    start = contents(tmp_path)
    with Change(root, "first") as change:
        change.write(root / "a.txt", b"one")
        change.write(root / "a.txt", b"two")
        change.write(root / "b.txt", None)
        change.write(root / "new.txt", b"")
        change.write(outside, b"new")
    middle = contents(tmp_path)
    assert contents(root) == {root / "a.txt": b"two", root / "new.txt": b""}
    with Change(root, "second") as change:
        change.write(root / "a.txt", b"three")
    with Change(root, "nothing") as change:
        change.write(root / "a.txt", b"three")
    assert [(past.label, past.files) for past in changes(root)] == [("second", 1), ("first", 4)]

    assert (undo(root).restored, contents(tmp_path)) == ((root / "a.txt",), middle)
    assert (undo(root).label, contents(tmp_path)) == ("first", start)
    with pytest.raises(Refused, match="nothing to undo"):
        undo(root)


def test_a_file_edited_since_is_named_and_both_versions_survive(root):
    with Change(root, "edit") as change:
        for name in ("a.txt", "b.txt", "c.txt"):
            change.write(root / name, b"bulk")
    put(root / "b.txt", b"by hand")
    put(root / "c.txt", b"also by hand")
    undone = undo(root)
    assert undone.edited_since == (root / "b.txt", root / "c.txt")
    assert sorted(contents(root).values()) == [b"also by hand", b"by hand", b"caf\xe9\r\n"]
    assert contents(undone.earlier_versions) == {undone.earlier_versions / "b.txt": b"b"}


def test_what_undo_takes_back_is_kept(root):
    kept = {}
    for painting in (b"one", b"two"):
        with Change(root, "paint") as change:
            change.write(root / "a-masklabel.png", painting)
        kept[painting] = undo(root).taken_back / "a-masklabel.png"
    assert [file.read_bytes() for file in kept.values()] == [b"one", b"two"]


def test_an_edit_between_two_writes_is_what_comes_back(root):
    with Change(root, "edit") as change:
        change.write(root / "b.txt", b"one")
        put(root / "b.txt", b"by hand")
        change.write(root / "b.txt", b"two")
    undo(root)
    assert (root / "b.txt").read_bytes() == b"by hand"


def test_a_change_that_was_killed_is_undone(root, home):
    start = contents(root)
    script = f"""
import os
from impasto.dataset import journal
with journal.Change({str(root)!r}, "killed") as change:
    change.write("a.txt", b"new")
    journal._put = lambda *_: os._exit(9)
    change.write("b.txt", b"new")
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    (log,) = home.rglob("*.jsonl")
    log.write_bytes(log.read_bytes() + b'\n{"path": "c.t')
    undone = undo(root)
    assert undone == journal.Undone("killed", (root / "a.txt",), (), None, undone.taken_back)
    assert contents(root) == start


def test_an_undo_that_was_cut_short_goes_on(root):
    start = contents(root)
    with Change(root, "edit") as change:
        change.write(root / "a.txt", b"new")
        change.write(root / "b.txt", b"new")
    (root / "b.txt").chmod(0o444)
    with pytest.raises(Refused, match=r"file .*b\.txt is read-only"):
        undo(root)
    (root / "b.txt").chmod(0o644)
    assert (undo(root).edited_since, contents(root)) == ((), start)


def test_a_folder_that_is_away_keeps_its_history(root, tmp_path):
    with Change(root, "edit") as change:
        change.write(root / "a.txt", b"new")
    away = root.rename(tmp_path / "away")
    with pytest.raises(Refused, match="is not there"):
        undo(root)
    away.rename(root)
    assert undo(root).restored == (root / "a.txt",)


def test_a_running_change_is_not_undone(root):
    with Change(root, "slow") as change:
        change.write(root / "a.txt", b"new")
        with pytest.raises(Refused, match="still being made"):
            undo(root)


def test_nothing_is_written_that_could_not_be_recorded(root, home):
    start = contents(root)
    put(home / "history", b"a file in the way")
    with pytest.raises(WriteFailed), Change(root, "edit") as change:
        change.write(root / "a.txt", b"new")
    assert contents(root) == start


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX modes and links")
def test_read_only_folders_are_refused_and_links_and_modes_stay(root):
    (root / "link.txt").symlink_to("b.txt")
    (root / "b.txt").chmod(0o600)
    with Change(root, "edit") as change:
        change.write(root / "link.txt", b"new")
    assert (root / "link.txt").is_symlink()
    assert (root / "b.txt").stat().st_mode & 0o777 == 0o600
    root.chmod(0o555)
    with pytest.raises(Refused, match=r"folder .* is read-only"), Change(root, "more") as change:
        change.write(root / "a.txt", b"new")
    root.chmod(0o755)
    assert [past.label for past in changes(root)] == ["edit"]


def test_a_later_format_is_refused(root, monkeypatch):
    with monkeypatch.context() as later, Change(root, "edit") as change:
        later.setattr(journal, "FORMAT", 2)
        change.write(root / "a.txt", b"new")
    with pytest.raises(Refused, match="has format 2"):
        undo(root)
