"""Saving one caption that was typed."""

import sys

import pytest
from PIL import Image

from impasto.dataset.editing.painting import Painting
from impasto.dataset.editing.save_caption import CaptionChanged, save_caption
from impasto_system.errors import Refused
from impasto_system.files import WriteFailed


def test_a_caption_that_changed_elsewhere_is_not_overwritten(tmp_path):
    file = tmp_path / "a.txt"
    save_caption(file, " one \n\n two", was="")
    assert file.read_bytes() == b"one\ntwo\n"
    with pytest.raises(CaptionChanged) as change:
        save_caption(file, "mine", was="")
    assert change.value.theirs == "one\ntwo"
    file.chmod(0o444)
    with pytest.raises(WriteFailed, match="read-only"):
        save_caption(file, "mine", was="one\ntwo")
    assert file.read_bytes() == b"one\ntwo\n"


def test_a_caption_in_a_guessed_encoding_keeps_its_original(tmp_path):
    (tmp_path / "a.txt").write_bytes(original := "un café à Genève".encode("cp1252"))
    save_caption(tmp_path / "a.txt", "un thé", was="un café à Genève")
    assert (tmp_path / "a.txt").read_text("utf-8") == "un thé\n"
    assert [file.read_bytes() for file in tmp_path.glob("*.original")] == [original]


@pytest.mark.skipif(sys.platform == "win32", reason="Links need a privilege there.")
def test_a_linked_caption_stays_linked_and_keeps_its_mode(tmp_path):
    (tmp_path / "real.txt").write_text("old")
    (tmp_path / "real.txt").chmod(0o640)
    (tmp_path / "a.txt").symlink_to("real.txt")
    save_caption(tmp_path / "a.txt", "new", was="old")
    assert (tmp_path / "real.txt").read_text() == "new\n"
    assert (tmp_path / "real.txt").stat().st_mode & 0o777 == 0o640


def test_nothing_is_saved_into_a_folder_that_was_moved(tmp_path):
    gone = tmp_path / "gone"
    with pytest.raises(Refused, match="is not there"):
        save_caption(gone / "a.txt", "new", was="old")
    with pytest.raises(Refused, match="is not there"):
        Painting(Image.new("L", (8, 8), 255)).save(gone, gone / "a.png")
    assert not gone.exists()


def test_a_caption_that_the_system_refuses_is_a_failed_write(tmp_path):
    with pytest.raises(WriteFailed):
        save_caption(tmp_path / f"{'a' * 300}.txt", "new", was="")
