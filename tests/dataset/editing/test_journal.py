import base64
import hashlib
import json
import os
import shutil
import subprocess
import sys

import pytest

from impasto.dataset.editing import journal
from impasto.dataset.editing.journal import Change, changes, undo
from impasto_system.errors import Refused
from impasto_system.files import WriteFailed
from tests.support.pictures import contents, put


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
from impasto.dataset.editing import journal
with journal.Change({str(root)!r}, "killed") as change:
    change.write("a.txt", b"new")
    journal.put_file = lambda *_: os._exit(9)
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


def test_a_job_knows_the_files_that_still_have_its_change(root):
    with Change(root, "edit", job="one") as change:
        for name in ("a.txt", "b.txt", "c.txt"):
            change.write(root / name, b"new")
    with Change(root, "edit", job="two") as change:
        change.write(root / "d.txt", b"new")
    put(root / "a.txt", b"corrected")
    put(root / "b.txt", b"b")
    assert journal.files_changed_by(root, "one") == {root / "a.txt", root / "c.txt"}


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


def test_a_later_format_is_refused(root, home):
    edit(root, "edit", "a.txt")
    (log,) = home.rglob("*.jsonl")
    log.write_bytes(log.read_bytes().replace(b'"format": 1', b'"format": 2'))
    with pytest.raises(Refused, match="has format 2"):
        undo(root)


def edit(folder, label, *names):
    with Change(folder, label) as change:
        for name in names:
            change.write(folder / name, f"{label} {name}".encode())


def labels(folder):
    return [(past.label, past.files) for past in changes(folder)]


def relative(folder):
    return {file.relative_to(folder): content for file, content in contents(folder).items()}


@pytest.fixture
def album(tmp_path):
    for number, name in enumerate(("a", "sub/b", "sub/c"), start=1):
        put(tmp_path / f"album/{name}.png", bytes(number))
        put(tmp_path / f"album/{name}.txt", b"old")
    return tmp_path / "album"


def test_a_write_that_failed_is_not_in_the_history(root, monkeypatch):
    def full(path, _):
        raise WriteFailed(path, OSError(28, "No space left on device"))

    with Change(root, "half") as change:
        change.write(root / "a.txt", b"new")
        monkeypatch.setattr(journal, "put_file", full)
        with pytest.raises(WriteFailed):
            change.write(root / "b.txt", b"new")
    with pytest.raises(WriteFailed):
        edit(root, "nothing", "b.txt")
    assert labels(root) == [("half", 1)]


def test_a_folder_knows_the_changes_made_below_and_above_it(album):
    start = contents(album)
    edit(album / "sub", "first", "b.txt")
    edit(album, "second", "a.txt", "sub/b.txt")
    edit(album / "sub", "third", "b.txt", "c.txt")
    assert labels(album) == [("third", 2), ("second", 2), ("first", 1)]
    assert labels(album / "sub") == [("third", 2), ("second", 1), ("first", 1)]
    assert undo(album).label == "third"
    assert undo(album / "sub").restored == (album / "sub/b.txt",)
    assert labels(album) == [("second", 1), ("first", 1)]
    assert [undo(album).edited_since for _ in range(2)] == [(), ()]
    assert contents(album) == start


@pytest.mark.parametrize("way", ["renamed", "to another drive", "and replaced"])
def test_the_history_follows_a_folder_that_moved(album, tmp_path, way):
    start = relative(album)
    edit(album, "first", "a.txt", "sub/b.txt")
    edit(album / "sub", "second", "b.txt")
    moved = tmp_path / "elsewhere"
    if way == "to another drive":
        shutil.copytree(album, moved)
        shutil.rmtree(album)
    else:
        album.rename(moved)
    if way == "and replaced":
        put(album / "sub/other.png")
    edit(moved, "third", "a.txt", "sub/b.txt")
    assert (labels(moved), labels(album)) == ([("third", 2), ("second", 1), ("first", 2)], [])
    assert [undo(moved).edited_since for _ in range(3)] == [()] * 3
    assert relative(moved) == start


def test_undo_follows_a_renamed_subfolder(album):
    edit(album, "first", "a.txt", "sub/b.txt")
    (album / "sub").rename(album / "20_sub")
    assert undo(album).restored == (album / "a.txt", album / "20_sub/b.txt")


def test_a_copy_or_a_look_alike_does_not_take_the_history(album, tmp_path):
    edit(album, "first", "a.txt")
    other = shutil.copytree(album, tmp_path / "other")
    assert labels(other) == []
    shutil.rmtree(album)
    put(other / "a.png", b"another picture")
    assert labels(other) == []


@pytest.mark.parametrize("is_moved", [False, True])
def test_a_history_that_0_1_0_wrote_is_undone(album, home, is_moved):
    header = {"format": 1, "root": str(album), "label": "then", "time": 1.5}
    new = hashlib.sha256(b"old").hexdigest()
    record = {"path": "sub/b.txt", "old": base64.b64encode(b"older").decode(), "new": new}
    name = hashlib.sha256(os.fsencode(album)).hexdigest()[:32]
    log = f"{json.dumps(header)}\n{json.dumps(record)}"
    put(home / "history" / name / "00000001.jsonl", log.encode())
    album = album.rename(album.with_name("moved")) if is_moved else album
    assert undo(album).label == "then"
    assert (album / "sub/b.txt").read_bytes() == b"older"
