import json

import pytest

from impasto.dataset.captions import metadata
from tests.support.pictures import put
from tests.support.scans import listing, scanned

ROWS = [{"file_name": "a.png", "text": "a café, {big}"}, {"file_name": "sub/b.png", "text": "猫"}]
PLAIN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(root, *rows):
    for name in ("a.png", "sub/b.png"):
        put(root / name)
    if rows:
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        put(root / "metadata.jsonl", "\n".join(lines).encode())
    scan = scanned(root)
    return [item.caption.text for item in scan.items], " ".join(scan.notices)


@pytest.mark.parametrize(
    "content",
    [
        *(PLAIN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
        *(PLAIN.replace("\n", end).encode() for end in ("\r\n", "\r", "\n\n")),
        "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
        PLAIN.replace("猫", r"\u001b[32m猫\u001b[0m\u0000").encode(),
        json.dumps(ROWS).encode(),
        json.dumps(ROWS, indent=2).encode(),
    ],
)
def test_however_it_was_saved(tmp_path, content):
    put(tmp_path / "metadata.jsonl", content)
    assert read(tmp_path) == (["a café, {big}", "猫"], "")


@pytest.mark.parametrize(
    "row",
    [
        {"file_name": "./sub/b.png", "prompt": "a b", "artist": "x"},
        {"file_name": "Sub\\B.PNG", "Caption": "a\u2028b"},
        {"file_name": "sub/b.png", "additional_feature": "a b", "id": "7", "mask_file_name": "m"},
        {"file_name": "sub/b.png", "caption": None, "text": ["a", "b"]},
        {"image_path": "ROOT/sub/b.png", "caption": "a b", "image_size": [96, 64]},
        {"image_path": "D:\\old place\\sub\\b.png", "caption": "a b"},
        {"image_path": "/gone/sub/b.png", "caption": "a b"},
        {"image_path": "data/set/sub/b.png", "caption": "a b"},
    ],
)
def test_both_dialects(tmp_path, row):
    root = tmp_path / "set"
    row = {k: v.replace("ROOT", str(root)) if k == "image_path" else v for k, v in row.items()}
    assert read(root, row) == (["", "a b"], "")


def test_a_row_is_never_given_to_a_namesake(tmp_path):
    other = put(tmp_path / "other/a.png")
    rows = [{"file_name": "deleted/a.png", "text": "x"}, {"image_path": str(other), "caption": "y"}]
    captions, notices = read(tmp_path / "set", *rows)
    assert (captions, notices.count("is not among the pictures")) == (["", ""], 2)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"file_name": "a.png", "text": "cut', "line 2 is not a JSON object"),
        ('{"file_name": "a.png", "text": "x",}', "line 2 is not a JSON object"),
        ({"text": "x"}, "line 2 has no file_name or image_path"),
        ({"file_name": "a.png", "en": "x", "de": "y"}, "rename one of en, de"),
        ({"file_name": "a.png", "text": {"en": "x"}}, "line 2 has a text that is not text"),
        ({"file_name": "a\0.png", "text": "x"}, "line 2 names"),
    ],
)
def test_a_bad_row_is_named_and_the_rest_are_read(tmp_path, row, message):
    captions, notices = read(tmp_path, "", row, ROWS[1])
    assert captions == ["", "猫"]
    assert message in notices


CSV = 'file_name,text\na.png,"a café, {big}"\nsub/b.png,猫\n'
BY_NAME = {row["file_name"]: row["text"] for row in ROWS}
COCO = {
    "images": [{"id": 7, "file_name": "a.png"}, {"id": 8, "file_name": "sub/b.png"}],
    "annotations": [{"image_id": 8, "caption": "猫"}, {"image_id": 7, "caption": "a café, {big}"}],
}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(("metadata.csv", CSV.encode(encoding)) for encoding in ("utf-8-sig", "utf-16")),
        *(("metadata.csv", CSV.replace("\n", end)) for end in ("\r\n", "\r", ",,\n\n")),
        ("Metadata.CSV", "sep=;\nFile Name;Prompt\na.png;a café, {big}\nsub\\b.png;猫"),
        ("metadata.csv", f"My captions,\n\n{CSV}"),
        ("metadata.csv", CSV.replace('"', "")),
        ("metadata.csv", CSV.replace(", {", ",\n{")),
        ("captions.csv", CSV.partition("\n")[2]),
        ("captions.tsv", "n\tvideo\tprompt\n1\ta.png\ta café, {big}\n2\tsub/b.png\t猫"),
        ("captions.json", json.dumps(BY_NAME, indent=2)),
        ("captions.json", json.dumps(ROWS)),
        ("captions.json", json.dumps({"version": 1, "data": ROWS})),
        ("captions.json", json.dumps(COCO)),
        ("metadata.json", PLAIN),
        *(("metadata.csv", CSV.replace("file_name", key)) for key in ("name", "Image Filename")),
        ("metadata.jsonl", PLAIN.replace('"file_name"', '"source": "c.png", "target"')),
        ("metadata.csv", "image,tags\na.png,\"['a café', '{big}']\"\nsub/b.png,['猫']"),
        *(("metadata.jsonl", PLAIN.replace("file_name", key)) for key in ("video", "video_path")),
        (
            "meta_clean.json",
            json.dumps(
                {"a": {"caption": "a café", "tags": "{big}"}, "D:/sub/b.png": {"tags": "猫"}}
            ),
        ),
    ],
)
def test_other_tables(tmp_path, name, content):
    put(tmp_path / name, content if isinstance(content, bytes) else content.encode())
    assert read(tmp_path) == (["a café, {big}", "猫"], "")
    assert not listing(tmp_path).unused


def test_a_table_of_another_name_is_announced_and_gives_way(tmp_path):
    put(tmp_path / "old.csv", CSV.encode())
    captions, notices = read(tmp_path, {"file_name": "a.png", "text": "new"})
    assert captions == ["new", "猫"]
    assert "old.csv has other captions than metadata.jsonl for 1 of" in notices
    assert "old.csv gives the captions of 1 of" in notices


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("hashes.json", '{"a.png": "d41d8c"}'),
        ("ratings.csv", "file_name,rating\na.png,good"),
        ("metadata.csv", "file_name,score,split\na.png,7.5,train"),
        ("metadata.csv", "file_name,prompt,response\na.png,Describe it.,a cat"),
        ("metadata.csv", "left,right,caption\na.png,sub/b.png,which"),
        ("a.json", '{"camera": "a phone"}'),
        ("a.json", '{"prompt": {"3": {"class_type": "KSampler"}}}'),
        ("a.json", '{"caption": "cut'),
    ],
)
def test_what_is_no_caption_is_named_and_not_trained(tmp_path, name, content):
    put(tmp_path / name, content.encode())
    captions, notices = read(tmp_path)
    assert captions == ["", ""]
    assert name in notices or listing(tmp_path).unused == {name: "unused_table"}


def test_a_stray_quotation_mark_is_named(tmp_path):
    put(tmp_path / "metadata.csv", b'image,text\nsub/b.png,b\na.png,"a\nc.png,c')
    captions, notices = read(tmp_path)
    assert captions == ["", "b"]
    assert "line 3 has a stray quotation mark" in notices


def test_a_table_beside_the_pictures_folder_may_give_bare_names(tmp_path):
    for name in ("clips/a.png", "clips/b.png", "more/b.png"):
        put(tmp_path / name)
    put(tmp_path / "metadata.csv", b"video,prompt\na.png,one\nb.png,which")
    assert [item.caption.text for item in listing(tmp_path).items] == ["one", "", ""]


def test_a_pictures_own_json(tmp_path):
    put(tmp_path / "a.json", b'```json\n{"url": "x", "caption": "from json"}\n```')
    put(tmp_path / "sub/b.png.json", '{"tags": ["猫", "cat"]}'.encode("utf-16"))
    assert read(tmp_path) == (["from json", "猫, cat"], "")
    put(tmp_path / "a.txt", b"edited")
    assert read(tmp_path)[0][0] == "edited"
    assert listing(tmp_path).unused == {"a.json": "unused_sidecar"}


def test_a_file_over_the_limit_is_to_be_split(tmp_path, monkeypatch):
    monkeypatch.setattr(metadata, "MAX_METADATA_BYTES", 10)
    assert "Split it" in read(tmp_path, *ROWS)[1]


def test_an_unreadable_file_is_named(tmp_path):
    put(tmp_path / "metadata.jsonl", bytes(range(256)))
    assert "metadata.jsonl are not used" in read(tmp_path)[1]


def test_which_source_counts(tmp_path):
    root = tmp_path / "2_folder"
    for name in ("a.png", "b.png", "c.png", "d.png", "e.jpg", "e.png", "sub/f.png"):
        put(root / name)
    for name in ("a.txt", "a.caption", "b.caption", "e.txt", "e.jpg.txt"):
        put(root / name, name.encode("utf-16"))
    rows = ({"file_name": f"{name}.png", "text": "outer"} for name in ("a", "b", "c", "sub/f"))
    put(root / "metadata.jsonl", "\n".join(map(json.dumps, rows)).encode())
    put(root / "sub/metadata.jsonl", b'{"file_name": "f.png", "text": "inner \\ud83d"}')
    assert [(item.caption.text, item.caption_source) for item in scanned(root).items] == [
        *(("a.txt", "file"), ("b.caption", "file"), ("outer", "metadata"), ("folder", "folder")),
        *(("e.jpg.txt", "file"), ("e.txt", "file"), ("inner ?", "metadata")),
    ]


@pytest.mark.parametrize("caption", ["1,000 birds,grey", '"Big" dog, small', "[trigger], a [b]"])
@pytest.mark.parametrize("start", ["image,text\na.png,", 'image,n,text\n"a.png","1,5",'])
def test_a_caption_without_quotation_marks_is_read_as_typed(tmp_path, start, caption):
    put(tmp_path / "metadata.csv", f"{start}{caption}\n".encode())
    assert read(tmp_path) == ([caption, ""], "")


def test_a_downloaders_description_is_announced(tmp_path):
    put(tmp_path / "a.png.json", b'{"title": "a.png", "description": "Thanks for looking!"}')
    captions, notices = read(tmp_path)
    assert captions == ["Thanks for looking!", ""]
    assert "such as a.png.json, is the caption of 1 of" in notices


def test_a_wide_row_with_a_stray_quotation_mark_is_named_at_once(tmp_path):
    put(tmp_path / "metadata.csv", ("image," + "c," * 60 + "text\n" + " ," * 50 + '"x"y').encode())
    assert "line 2 has a stray quotation mark" in read(tmp_path)[1]
