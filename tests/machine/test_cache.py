import json
import re
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from impasto.dataset.editing.journal import Change, changes, forget_changes, histories_folder, undo
from impasto.machine.cache import PARTS, cache_bytes, clear_cache, folder_bytes
from impasto.models.single_file.reading import blueprint_folder
from impasto.models.specs import family_spec
from impasto.runs import history
from impasto.runs.folder import RunFolder
from impasto_installers.environments import environments_folder
from impasto_system.errors import ImpastoError, Refused
from impasto_system.home import cache_folder
from tests.support.pictures import contents, put
from tests.support.scans import scanned, settled


@pytest.fixture(autouse=True)
def pictures(tmp_path):
    """They have been scanned, so the cache is not empty."""
    settled(put(tmp_path / "set/a.png", caption="mine"))
    scanned(tmp_path / "set")
    return tmp_path / "set"


def test_only_what_impasto_wrote_is_counted_and_deleted(pictures, home):
    blueprint_folder(family_spec("ddpm"))
    ours = folder_bytes(cache_folder())
    # The home may be any folder, and may have had a cache of its owner's.
    names = ["notes.txt", "scans/grandma.png", "encoded/film/01/a.mp4", "uv/a", "compiled/a"]
    theirs = {put(top / name, b"mine"): b"mine" for top in (home, home / "cache") for name in names}
    before = contents(pictures)
    assert cache_bytes() == ours > 0
    clear_cache()
    assert (contents(cache_folder()), contents(pictures)) == ({}, before)
    assert theirs.items() <= contents(home).items()


def test_every_use_of_the_cache_has_its_part():
    root = Path(__file__).parents[2]
    files = [
        file for top in ("app", "backends", "installers") for file in root.glob(f"{top}/**/*.py")
    ]
    sources = "".join(file.read_text("utf-8") for file in files)
    known = {name for part in PARTS.values() for name in part.names}
    assert {"encoded"} < set(re.findall(r'cache_folder\(\) / "([^"]+)"', sources)) <= known


@pytest.mark.skipif(sys.platform == "win32", reason="Links need a privilege there.")
def test_a_cache_on_another_drive_is_cleared_and_no_link_in_it_is_followed(pictures, tmp_path):
    cache_folder().symlink_to(cache_folder().rename(tmp_path / "drive"))
    (cache_folder() / "uv").symlink_to(pictures)
    put(cache_folder() / "compiled/a").with_name("link").symlink_to(pictures)
    before = contents(pictures)
    clear_cache()
    assert (contents(tmp_path / "drive"), contents(pictures)) == ({}, before)


def test_nothing_is_cleared_under_a_run_or_a_set_up(tmp_path):
    run = RunFolder(tmp_path / "run")
    for file in (run.config, run.events):
        put(file, b"")
    history.remember(run)
    before = contents(cache_folder())
    for lock, who in (
        (run.engine_lock(), "run"),
        (FileLock(environments_folder() / "lock"), "set"),
    ):
        with lock, pytest.raises(Refused, match=f"A {who}"):
            clear_cache()
    assert contents(cache_folder()) == before != {}
    clear_cache()
    assert folder_bytes(cache_folder()) == 0


def test_a_clearing_that_fails_says_so_and_leaves_no_half_folder(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    folder = blueprint_folder(family_spec("ddpm")).path
    with monkeypatch.context() as patch:
        patch.setattr("os.unlink", refuse)
        with pytest.raises(ImpastoError, match="could be deleted: Permission denied"):
            clear_cache(["models"])
    assert not folder.exists()
    clear_cache()
    assert folder_bytes(cache_folder()) == 0


def test_the_undo_history_goes_but_for_a_change_under_way(pictures):
    for text in (b"kept for undo", b"taken back"):
        with Change(pictures, "done") as change:
            change.write("a.txt", text)
    taken_back = undo(pictures).taken_back
    with Change(pictures, "under way") as change:
        change.write("a.txt", b"new")
        forget_changes()
    assert ([past.label for past in changes(pictures)], taken_back.exists()) == (
        ["under way"],
        False,
    )
    forget_changes()
    assert folder_bytes(histories_folder()) == 0
    assert (pictures / "a.txt").read_bytes() == b"new"


def test_json_may_come_before_the_subcommand(impasto):
    assert "parts" in json.loads(impasto("cache", "--json", "clear").stdout)


def test_the_command_clears_the_undo_history_only_by_name(impasto, pictures):
    def filled(*arguments):
        parts = json.loads(impasto("cache", *arguments, "--json").stdout)["parts"]
        return [part["name"] for part in parts if part["bytes"]]

    with Change(pictures, "edit") as change:
        change.write("a.txt", b"new")
    assert "no part models/.." in impasto("cache", "clear", "scans", "models/..", status=2).stderr
    assert filled("clear", "encoded") == ["scans", "undo"]
    assert filled("clear") == ["undo"]
    assert filled("clear", "undo") == []
