"""Captions and metadata files with any bytes."""

import pytest

from impasto.dataset.captions.metadata import read_metadata
from impasto.dataset.captions.text import read_caption
from impasto.dataset.folders.walk import Found
from tests.support.mutations import as_json, changed, corrupted, saved, survives

CAPTIONS = {
    "cp1252": "a café in München, 1girl",
    "cp1251": "рыжая лиса, в лесу",
    "cp1258": "con cáo đo\u0309",
    "cp874": "สุนัขจิ้งจอก",
    "cp932": "森の中のきつね, fox",
    "gb18030": "森林里的狐狸",
    "utf-8": "Füchse 🦊\r\nim Wald",
    "utf-16": "Füchse 🦊",
    "utf-16-le": "a fox, in a wood",
    "utf-32-be": "a fox, in a wood",
}
ROWS = [
    {"file_name": "a.png", "text": "a fox", "id": 1},
    {"image_path": "D:\\data\\b.png", "tags": ["fox", "wood"]},
]


def read_table(root, name):
    pictures = dict.fromkeys(("a.png", "b.png", "c.png"))
    return read_metadata(root, Found(pictures=pictures, tables=[name]))


def assert_clean(caption):
    assert b"\0" not in caption.text.encode()
    assert all(line and line == line.strip() for line in caption.lines)


def test_any_caption(tmp_path):
    def make(rng):
        pages = rng.choices(list(CAPTIONS), k=rng.choice((1, 1, 2)))
        content = b"".join(CAPTIONS[page].encode(page) for page in pages)
        return rng.choice((corrupted(rng, content), rng.randbytes(rng.randint(0, 40))))

    def read(content):
        (tmp_path / "a.txt").write_bytes(content)
        assert_clean(read_caption(tmp_path / "a.txt"))

    survives(make, read, share=3)


@pytest.mark.parametrize("name", ["metadata.csv", "captions.json"])
def test_any_table(tmp_path, name):
    def make(rng):
        if name.endswith(".csv"):
            return corrupted(rng, b'file_name,text\r\na.png,"a fox, red"\r\nb.png,a wood\r\n')
        coco = {"images": ROWS, "annotations": [{"image_id": 1, "caption": "a fox"}]}
        document = rng.choice((coco, {"a": {"caption": "a fox", "tags": "red"}, "b.png": "wood"}))
        return saved(rng, as_json(changed(rng, document, ["caption", "path"])))

    def read(content):
        (tmp_path / name).write_bytes(content)
        found = read_table(tmp_path, name)
        for caption in found.captions.values():
            assert_clean(caption)
        assert found.captions or found.notices or found.unused

    survives(make, read, share=3)


def test_a_damaged_row_of_metadata_costs_no_other_row(tmp_path):
    def make(rng):
        rows = [changed(rng, rng.choice(ROWS), ["caption", "path"]) for _ in range(2)]
        lines = [" ".join(as_json(row).split("\n")) for row in rows]
        return saved(rng, "\n".join(['{"file_name": "c.png", "text": "kept"}', *lines]))

    def read(content):
        (tmp_path / "metadata.jsonl").write_bytes(content)
        found = read_table(tmp_path, "metadata.jsonl")
        for caption in found.captions.values():
            assert_clean(caption)
        assert all(len(notice.encode()) < 2000 for notice in found.notices)
        if content.startswith(b'{"file_name": "c.png", "text": "kept"}\n') and content.isascii():
            assert "c.png" in found.captions or "are not used: it" in found.notices[0]

    survives(make, read, share=3)
