import io
import json
import stat
import zipfile

import pytest
from PIL import Image

from impasto.dataset.folders.archives import unpacked
from impasto.dataset.folders.scan import scan_folder
from impasto.gui.state.drops import Drop, sort_drop
from impasto.settings.data import DataFolder
from impasto_system import copying
from impasto_system.errors import Refused
from impasto_system.progress import SILENT, Cancelled, Silent

Image.new("RGB", (64, 64), "red").save(_content := io.BytesIO(), "PNG")
PICTURE = _content.getvalue()
PAIR = {"a.png": PICTURE, "a.txt": "a cat"}


def zipped(path, members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def seen(folder):
    items = scan_folder(DataFolder(path=folder), SILENT).items
    return {item.path: (item.caption.text, item.repeats) for item in items}


def test_the_commands_take_a_zip_and_keep_its_edits(impasto, tmp_path):
    archive = zipped(tmp_path / "812_training_data.ZIP", PAIR)
    impasto("captions", archive, "add", "grey")
    report = json.loads(impasto("scan", archive, "--json").stdout)
    assert report["folder"] == str(folder := tmp_path / "812-training-data")
    assert [(i["caption"], i["repeats"]) for i in report["items"]] == [("a cat, grey", 1)]
    project = impasto("project", "new", tmp_path / "project", "--data", archive, "--json").stdout
    assert folder.name in project
    assert sort_drop([archive]) == Drop(zips=[archive])


def test_nothing_that_exists_is_written_to(tmp_path):
    (tmp_path / "cats").mkdir()
    archive = zipped(tmp_path / "cats.zip", PAIR)
    assert unpacked(archive) == tmp_path / "cats-2"
    (tmp_path / "cats").rmdir()
    assert unpacked(archive) == tmp_path / "cats-2"
    assert unpacked(zipped(archive, PAIR | {"a.txt": "a dog"})) == tmp_path / "cats"
    assert seen(tmp_path / "cats-2") == {"a.png": ("a cat", 1)}


def test_a_name_that_is_taken_still_gives_the_caption(tmp_path):
    (tmp_path / "10_ohwx").mkdir()
    folder = unpacked(zipped(tmp_path / "10_ohwx.zip", {"a.png": PICTURE}))
    assert list(seen(folder).values()) == [("ohwx", 10)]


@pytest.mark.parametrize(
    ("top", "expected"),
    [("set/img", {"a.png": ("a cat", 1)}), ("set/10_cat", {"10_cat/a.png": ("a cat", 10)})],
)
def test_a_macs_zip_of_a_folder(tmp_path, top, expected):
    members = {f"{top}/{name}": content for name, content in PAIR.items()}
    members |= {"set/": "", ".DS_Store": "", f"__MACOSX/{top}/._a.png": "attributes"}
    assert seen(unpacked(zipped(tmp_path / "set.zip", members))) == expected


@pytest.mark.parametrize(
    ("stem", "encoding"),
    [
        ("Größe", "cp850"),
        ("кошка", "cp866"),
        ("表示写真", "cp932"),
        ("训练图片", "gbk"),
        ("café", "utf-8"),
    ],
)
def test_names_in_an_unmarked_encoding(tmp_path, stem, encoding):
    raw = stem.encode(encoding)
    blank = "x" * len(raw)
    archive = zipped(tmp_path / "set.zip", {f"{blank}.png": PICTURE, f"{blank}.txt": "a cat"})
    archive.write_bytes(archive.read_bytes().replace(blank.encode(), raw))
    assert seen(unpacked(archive)) == {f"{stem}.png": ("a cat", 1)}


def test_odd_names_stay_inside_and_keep_their_captions(tmp_path):
    stems = ["../up", "/root", "C:\\win\\b", "what?", "what*", "Cat", "cat", "n" * 300, "x.y. "]
    members = {f"{s}{end}": c for s in stems for end, c in ((".png", PICTURE), (".txt", s))}
    link = zipfile.ZipInfo("link.png")
    link.external_attr = stat.S_IFLNK << 16
    (inner := tmp_path / "inner").mkdir()
    found = seen(unpacked(zipped(inner / "set.zip", members | {link: "../elsewhere"})))
    assert sorted(caption for caption, _ in found.values()) == sorted(map(str.strip, stems))
    assert {"up.png", "C_/win/b.png", "what_-2.png", "cat-2.png"} < set(found)
    assert {*tmp_path.iterdir(), *inner.iterdir()} == {inner, inner / "set", inner / "set.zip"}


def _with_entry_byte(offset, value):
    def change(content):
        at = content.index(b"PK\1\2") + offset
        return content[:at] + bytes([value]) + content[at + 1 :]

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda content: content[:-30], "cut off"),
        (lambda content: b"<html>Please log in</html>", "not a zip"),
        (lambda content: content.replace(b"a cat", b"a dog"), "damaged"),
        (lambda content: content.replace(b"a.png", b"a.zip"), "no pictures"),
        (_with_entry_byte(8, 1), "password"),
        (_with_entry_byte(10, 9), "compressed in a way"),
    ],
)
def test_a_zip_that_cannot_be_used_leaves_nothing(tmp_path, change, cause):
    archive = zipped(tmp_path / "set.zip", PAIR, zipfile.ZIP_STORED)
    archive.write_bytes(change(archive.read_bytes()))
    with pytest.raises(Refused, match=cause):
        unpacked(archive)
    assert list(tmp_path.iterdir()) == [archive]


def test_a_full_drive_or_cancelling_leaves_nothing(tmp_path, monkeypatch):
    class Impatient(Silent):
        def progress(self, stage, done=0, total=None):
            if done:
                raise Cancelled

    archive = zipped(tmp_path / "set.zip", PAIR | {"b.bmp": bytes(3 * 2**20)})
    with pytest.raises(Cancelled):
        unpacked(archive, Impatient())
    monkeypatch.setattr(copying, "free_bytes", lambda _: 2**20)
    with pytest.raises(Refused, match=r"needs 3 MiB .* 1 are free"):
        unpacked(archive)
    assert list(tmp_path.iterdir()) == [archive]
