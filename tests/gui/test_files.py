"""The file browser that Linux gets."""

import os
from pathlib import Path

import pytest

from impasto.gui.state.browsing import Wanted, listing, typed_path
from impasto.gui.state.preferences import load_preferences
from impasto_system.errors import Refused

pytestmark = pytest.mark.heavy


def test_folders_come_first_and_then_what_can_be_chosen(tmp_path):
    for name in ("a.txt", "B.TOML", "c.toml", ".d.toml"):
        (tmp_path / name).touch()
    (tmp_path / "z").mkdir()
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    rows = listing(tmp_path, Wanted(suffixes=(".toml",)), with_hidden=False)
    assert [row.name for row in rows] == ["z", "B.TOML", "c.toml", "a.txt"]
    assert [row.is_offered for row in rows] == [True, True, True, False]
    rows = listing(tmp_path, Wanted(), with_hidden=True)
    assert [row.name for row in rows if row.is_offered] == ["z"]
    assert ".d.toml" in [row.name for row in rows]


def test_what_is_typed_is_checked_and_completed(tmp_path):
    assert typed_path("~/a", tmp_path) == Path.home() / "a"
    assert typed_path("../a/", tmp_path) == tmp_path.parent / "a"
    new = Wanted(new_name="a.toml")
    assert new.checked(tmp_path / "v1.5") == new.checked(tmp_path / "v1.5.toml")
    for wanted, name in ((Wanted(), "x" * 999), (Wanted((".toml",)), "a.toml"), (new, "a/b")):
        with pytest.raises(Refused, match="There is no"):
            wanted.checked(tmp_path / name)


@pytest.mark.slow
def test_a_folder_is_found_by_clicks_and_a_file_is_replaced_on_request(
    open_window, remember, tmp_path
):
    home = tmp_path / "user"
    (home / "art" / "cats").mkdir(parents=True)
    (home / os.fsdecode(b"caf\xe9")).mkdir()
    (kept := home / "art" / "settings.toml").write_text("mine")
    remember()
    window = open_window(HOME=str(home))
    window.click("Train")
    window.click("Choose a folder")
    window.give_path(home / "gone")
    window.see("There is no folder .*gone.*")
    window.click(r"caf\?")
    window.press("Return")
    window.see("This folder is empty.")
    window.click("Up")
    window.double_click("art")
    window.click("cats")
    window.click("Choose")
    window.until(lambda: load_preferences()[0].draft.folders)
    assert load_preferences()[0].draft.folders[0].path == str(home / "art" / "cats")

    window.choose("Presets", "Write a TOML file…")
    window.double_click("art")
    window.click("Save")
    window.see(r"Replace settings.toml\?")
    window.click("Cancel")
    window.see("Show hidden files")
    assert kept.read_text() == "mine"
    window.click("Save")
    window.click("Replace")
    window.see("Your settings are saved.")
    assert "cats" in kept.read_text()
