"""Captions that are typed stay until they are in their files."""

import pytest

from impasto.gui.state.captions import CaptionEdits
from impasto.gui.state.gallery import Request, read_gallery
from impasto.settings.form import SettingsForm


@pytest.fixture
def entry(pictures):
    form = SettingsForm.of({"data": {"folders": [str(pictures)]}})
    return read_gallery(Request.of(form)).entries[0]


@pytest.mark.parametrize("answer", ["mine", "theirs", None])
def test_the_user_settles_a_change_by_another_program(entry, answer):
    edits = CaptionEdits()
    edits.type(entry, " mine ")
    entry.caption_file.write_text("theirs")
    changed = edits.save(lambda *_: answer, pytest.fail)
    assert entry.caption_file.read_text().strip() == (answer or "theirs")
    assert [edit.text for edit in changed] == ([answer] if answer else [])
    assert bool(edits.unsaved) == (answer is None)


def test_a_caption_that_cannot_be_written_is_kept(entry, pictures):
    edits, errors = CaptionEdits(), []
    edits.type(entry, "mine")
    moved = pictures.rename(pictures.with_name("moved"))
    assert edits.save(pytest.fail, errors.append) == []
    assert (len(errors), edits.text_of(entry)) == (1, "mine")
    moved.rename(pictures)
    assert edits.save(pytest.fail, pytest.fail) == edits.saved == [(entry, "mine")]
