"""Undoing a change to several folders."""

from functools import partial

import pytest

from impasto.dataset.editing import bulk
from impasto.dataset.editing.tags import add_tag
from impasto.settings.data import DataFolder
from impasto_system.errors import Refused
from tests.support.random_captioners import save_pictures


def test_undo_takes_only_the_change_that_was_shown(tmp_path):
    roots = [save_pictures(tmp_path / name, a="red") for name in ("one", "two")]
    both = {DataFolder(path=root): ["a.png"] for root in roots}
    assert bulk.edit_all(partial(add_tag, "x"), both).changed == 2
    shown = bulk.last_change(roots)
    bulk.edit_all(partial(add_tag, "y"), both)
    with pytest.raises(Refused, match="changed again"):
        bulk.take_back(shown)
    for _ in roots:
        bulk.take_back(bulk.last_change(roots))
    assert [(root / "a.txt").read_text() for root in roots] == ["x\n", "x\n"]
