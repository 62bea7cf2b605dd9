import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from impasto.dataset.editing import journal
from impasto.dataset.editing.bulk import edit_captions
from impasto.dataset.editing.journal import changes, undo
from impasto.dataset.editing.picture_lists import LEFT_OUT_LIST, leave_out
from impasto.dataset.editing.save_caption import CaptionChanged, save_caption
from impasto.dataset.editing.tags import add_tag, remove_tag, rename_tag, replace_text, tag_counts
from impasto.settings.data import DataFolder
from impasto_system.errors import Refused
from tests.support.pictures import contents, put
from tests.support.scans import listing


def captions(root):
    return {item.path: item.caption.text for item in listing(root).items}


def edit_every(root, edit, **options):
    return edit_captions(DataFolder(path=root), edit, captions(root), **options)


@pytest.mark.parametrize(
    ("edit", "before", "after"),
    [
        (add_tag("cat"), "", "cat"),
        (add_tag("cat, dog"), "Cat,black cat,", "Cat,black cat, dog"),
        (add_tag("cat", first=True), "a\nb", "cat, a\nb"),
        (remove_tag("cat"), "Cat, black cat,dog, cat", "black cat,dog"),
        (remove_tag("cat"), "cat\na, cat, b", "a, b"),
        (remove_tag("1, 犬"), "1,000 birds, 1, 猫，犬、鳥", "1,000 birds, 猫、鳥"),
        (remove_tag("cafe\u0301"), "café", ""),
        (rename_tag("cat", "Cat"), "a,cat, cats", "a,Cat, cats"),
        (rename_tag("cat", "dog"), "cat, b, dog", "b, dog"),
        (rename_tag("cat", "a, b"), "cat, x, cat\ncat, a", "a, b, x\nb, a"),
        (replace_text("(a)", r"\1"), "(a) (A) a", r"\1 (A) a"),
        (replace_text("man", "x", whole_words=True, ignore_case=True), "Man woman", "x woman"),
        (replace_text(r"^(\w+) hair", r"\1", regex=True), "red hair\nno hair", "red\nno"),
    ],
    ids=lambda value: getattr(value, "label", ""),
)
def test_edits(edit, before, after):
    assert edit.apply(before) == after


@pytest.mark.parametrize(
    "make",
    [
        lambda: add_tag(" , "),
        lambda: rename_tag("a", ""),
        lambda: rename_tag("a, b", "c"),
        lambda: replace_text("", "x"),
        lambda: replace_text("(", "x", regex=True),
        lambda: replace_text("a", r"\2", regex=True),
    ],
)
def test_edits_that_make_no_sense_are_refused(make):
    with pytest.raises(Refused):
        make()


def test_tags_are_counted_once_a_caption():
    assert tag_counts(["b, cat, cat", "Cat\na", "cat", ""]) == [("cat", 3), ("a", 1), ("b", 1)]


def test_every_kind_of_caption_is_edited_and_comes_back_to_the_byte(tmp_path):
    for name in ("a.jpg", "a.png", "b.png", "c.jpg", "c.png", "d.png", "e.png", "3_cat/f.png"):
        put(tmp_path / name)
    put(tmp_path / "a.txt", "café, cat\r\n".encode("cp1252"))
    put(tmp_path / "b.caption", "cat".encode("utf-16"))
    put(tmp_path / "d.txt", b"{\\rtf1 cat}")
    put(tmp_path / "metadata.jsonl", b'{"file_name": "c.jpg", "text": "a cat"}')
    start = contents(tmp_path)
    edit = replace_text("cat", "cat cat")
    planned = edit_every(tmp_path, edit, dry_run=True)
    assert contents(tmp_path) == start
    assert edit_every(tmp_path, edit) == planned
    assert captions(tmp_path) == {
        "a.jpg": "café, cat cat",
        "a.png": "café, cat cat",
        "b.png": "cat cat",
        "c.jpg": "a cat cat",
        "c.png": "",
        "d.png": "",
        "e.png": "",
        "3_cat/f.png": "cat cat",
    }
    assert list(planned.skipped) == ["d.png"]
    undo(tmp_path)
    assert contents(tmp_path) == start


def test_a_selection_is_kept_to_and_shared_captions_are_reported(tmp_path):
    for name in ("a.jpg", "a.png", "b.png"):
        put(tmp_path / name, caption="x")
    edited = edit_captions(DataFolder(path=tmp_path), add_tag("y"), ["a.png", "gone.png"])
    assert (set(edited.changed), set(edited.skipped)) == ({"a.jpg", "a.png"}, {"gone.png"})
    assert captions(tmp_path) == {"a.jpg": "x, y", "a.png": "x, y", "b.png": "x"}


def test_one_read_only_caption_stops_the_edit_before_it_starts(tmp_path):
    for name in ("a.png", "b.png"):
        put(tmp_path / name, caption="x")
    (tmp_path / "b.txt").chmod(0o444)
    with pytest.raises(Refused, match=r"b\.txt is read-only"):
        edit_every(tmp_path, add_tag("y"))
    assert (captions(tmp_path), changes(tmp_path)) == ({"a.png": "x", "b.png": "x"}, [])


def test_the_commands(tmp_path, impasto):
    def run(*arguments):
        return json.loads(impasto("captions", tmp_path, *arguments, "--json").stdout)

    put(tmp_path / "[a].png", caption="cat, hat")
    put(tmp_path / "sub/b.png", caption="dog, hat")
    run("add", "pet", "--first", "--with-tag", "cat")
    run("rename", "hat", "cap", "--only", "[a].png")
    run("remove", "hat", "--only", "sub")
    assert "+ bog" in impasto("captions", tmp_path, "replace", "d", "b", "--dry-run").stdout
    assert captions(tmp_path) == {"[a].png": "pet, cat, cap", "sub/b.png": "dog"}
    assert run("undo")["restored"] == [str(tmp_path / "sub/b.txt")]
    assert [c["label"] for c in run("history")["changes"]] == ['Rename "hat" to "cap"', 'Add "pet"']
    assert [entry["tag"] for entry in run("tags")["tags"]] == ["cap", "cat", "dog", "hat", "pet"]
    assert [item["tokens"] for item in run("tokens", "--family", "sdxl")["items"]] == [5, 3]


@pytest.mark.parametrize("had_one", [True, False])
def test_a_caption_saved_during_an_edit_stays(tmp_path, had_one):
    class Typist:
        def progress(self, stage, done=0, total=None):
            if (stage, done) == ("Saving captions", 0):
                put(tmp_path / "b.txt", b"mine")

    for name in ("a.png", "b.png", *["b.txt"] * had_one):
        put(tmp_path / name, b"old")
    edited = edit_every(tmp_path, add_tag("x"), reporter=Typist())
    assert captions(tmp_path) == {"a.png": "x", "b.png": "mine"}
    assert list(edited.changed) == ["a.png"]
    assert "edited meanwhile" in edited.skipped["b.png"]


@pytest.mark.parametrize("other", [".", "sub"])
def test_two_edits_at_once_both_take_effect(tmp_path, impasto, other):
    root = tmp_path / "set"
    for number in range(150):
        put(root / f"sub/{number}.png", caption="x")

    def add(folder, tag):
        return json.loads(impasto("captions", root / folder, "add", tag, "--json").stdout)

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(add, (".", other), "ab"))
    assert [len(result["changed"]) for result in results] == [150, 150]
    assert set(captions(root).values()) in ({"x, a, b"}, {"x, b, a"})


def in_the_midst_of_a_write(monkeypatch, action):
    """Starts `action` in a thread between a change's check of a file and its write."""
    put_file, done, outcome = journal.put_file, threading.Event(), []

    def run():
        try:
            action()
        except Refused as error:
            outcome.append(error)
        done.set()

    thread = threading.Thread(target=run)

    def late(*arguments):
        monkeypatch.setattr(journal, "put_file", put_file)
        thread.start()
        done.wait(0.3)
        put_file(*arguments)

    monkeypatch.setattr(journal, "put_file", late)
    return thread, outcome


def test_the_editor_is_told_of_an_edit_that_it_would_have_lost_to(tmp_path, monkeypatch):
    put(tmp_path / "a.png", caption="x")
    thread, outcome = in_the_midst_of_a_write(
        monkeypatch, lambda: save_caption(tmp_path / "a.txt", "typed", was="x")
    )
    edit_every(tmp_path, add_tag("y"))
    thread.join()
    assert [(type(error), error.theirs) for error in outcome] == [(CaptionChanged, "x, y")]


def test_pictures_left_out_at_once_all_stay_out(tmp_path, monkeypatch):
    put(tmp_path / "sub/a.png")
    thread, _ = in_the_midst_of_a_write(monkeypatch, lambda: leave_out(tmp_path, ["sub/b.png"]))
    leave_out(tmp_path / "sub", ["a.png"])
    thread.join()
    assert LEFT_OUT_LIST.read(tmp_path / "sub").keys() == {"a.png", "b.png"}


def test_an_expression_that_would_never_end_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("impasto.dataset.editing.tags._REGEX_SECONDS", 0.05)
    put(tmp_path / "a.png", caption="aa")
    put(tmp_path / "b.png", caption="a" * 80 + "!")
    with pytest.raises(Refused, match="takes too long"):
        edit_every(tmp_path, replace_text("^(a|aa)+$", "x", regex=True))
    assert changes(tmp_path) == []
