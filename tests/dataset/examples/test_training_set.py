import json
import shutil

import numpy as np
import pytest

from impasto.dataset.media.pictures import read_picture
from impasto.dataset.synthetic import paint_sunsets
from impasto.settings.overrides import build_settings
from impasto_system.errors import Refused
from tests.support.pictures import build, encoded, put, quarters


def digests(examples):
    return {example.digest for example in examples}


def test_folders_bring_their_own_repeats_and_triggers(tmp_path):
    put(tmp_path / "one/3_cat/a.png")
    put(tmp_path / "two/b.png", caption="[trigger] on a mat")
    put(tmp_path / "three/c.png")
    folders = [
        {"path": tmp_path / "one", "repeats": 2},
        {"path": tmp_path / "two", "trigger": "zwx"},
        {"path": tmp_path / "three", "trigger": ""},
    ]
    built = build(folders, trigger="ohwx")
    assert [(each.file.name, each.repeats, each.captions) for each in built.train] == [
        ("a.png", 6, ("ohwx, cat",)),
        ("b.png", 1, ("zwx on a mat",)),
        ("c.png", 1, ("",)),
    ]
    assert built.triggers == ("ohwx", "zwx")


@pytest.mark.parametrize(
    ("count", "asked", "held_out"),
    [
        (1, None, 0),
        (9, None, 0),
        (10, None, 1),
        (24, None, 2),
        (95, None, 8),
        (24, 0, 0),
        (4, 3, 3),
    ],
)
def test_how_many_are_held_out(tmp_path, count, asked, held_out):
    paint_sunsets(tmp_path, count)
    built = build(tmp_path, pictures=asked)
    assert built.held_out == (held_out > 0)
    assert len(built.train) == count - held_out
    assert len(built.validation) == (held_out or min(count, 8))
    assert len(digests(built.validation) - digests(built.train)) == held_out


def test_the_split_follows_content_alone(tmp_path):
    pictures = paint_sunsets(tmp_path, 20)
    first = digests(build(tmp_path).validation)
    for picture in pictures:
        shutil.copy(picture, tmp_path / f"copy of {picture.name}")
    built = build(tmp_path, seed=5)
    assert digests(built.validation) == first
    assert not first & digests(built.train)
    assert len(built.train) == 36


def test_new_pictures_never_move_a_trained_one_into_validation(tmp_path):
    paint_sunsets(tmp_path, 20)
    before = build(tmp_path, pictures=4)
    paint_sunsets(tmp_path, 40)
    assert not digests(build(tmp_path, pictures=4).validation) & digests(before.train)


def test_the_fingerprint_follows_what_is_trained_on_and_not_where_it_lies(tmp_path):
    put(tmp_path / "old/a.png", caption="a, b")
    first = build(tmp_path / "old").fingerprint
    root = (tmp_path / "old").rename(tmp_path / "new")
    put(root / "broken.png", b"")
    assert build(root).fingerprint == first

    changes = [{"resolution": 32}, {"trigger": "x"}, {"shuffle_tags": True}]
    prints = [first, *(build(root, **change).fingerprint for change in changes)]
    prints.append(build({"path": root, "repeats": 2}).fingerprint)
    put(root / "a.txt", b"other")
    prints.append(build(root).fingerprint)
    put(root / "a.png", encoded(quarters()))
    prints.append(build(root).fingerprint)
    assert len(set(prints)) == len(prints)


def test_nothing_to_train_on_is_refused_with_the_cause(tmp_path):
    with pytest.raises(Refused, match="No folder"):
        build([])
    with pytest.raises(Refused, match="no pictures in"):
        build(tmp_path)
    put(tmp_path / "a.png", b"")
    with pytest.raises(Refused, match=r"a\.png: The file is empty"):
        build(tmp_path)
    put(tmp_path / "b.png")
    with pytest.raises(Refused, match=r"validation\.pictures is 1"):
        build(tmp_path, pictures=1)


def test_notices_name_what_the_user_would_not_expect(tmp_path):
    put(tmp_path / "bare.png")
    assert "No picture in" in build(tmp_path).notices[0]
    put(tmp_path / "bad.png", b"")
    put(tmp_path / "lines.png", caption="[trigger]\nb")
    put(tmp_path / "old.png").with_suffix(".txt").write_bytes("in a café".encode("cp1252"))
    notices = " ".join(build(tmp_path, caption_lines="first").notices)
    for part in ("bad.png: The file is empty", "1 picture: bare.png", "old.png (cp1252)"):
        assert part in notices
    assert "lines.png; only the first" in notices
    assert "data.trigger is not set" in notices


def test_what_the_scan_shows_is_what_is_trained_on(tmp_path, impasto):
    names = ["a.JPG", "a.png", "b.WebP", "sub/c.Jpeg"]
    for name in (*names, ".hidden/d.png"):
        put(tmp_path / name)
    put(tmp_path / "cut.PNG", encoded(quarters())[:-40])
    assert "4 pictures with no caption" in impasto("scan", tmp_path).stdout
    put(tmp_path / "b.txt", b" one \r\n two")
    report, built = json.loads(impasto("scan", tmp_path, "--json").stdout), build(tmp_path)
    shown = {tmp_path / i["path"]: (i["caption"],) for i in report["items"] if i["usable"]}
    assert {each.file: each.captions for each in built.train} == shown
    assert shown == {tmp_path / name: ("one two" * (name[0] == "b"),) for name in names}
    assert "b.WebP; the lines are joined" in " ".join(report["notices"])
    (bare,) = (each["paths"] for each in report["health"] if each["kind"] == "no_caption")
    assert bare == ["a.JPG", "a.png", "sub/c.Jpeg"]


def test_notices_stay_short(tmp_path):
    put(tmp_path / "captioned.png", caption="a")
    for number in range(100):
        put(tmp_path / f"bad{number}.png", b"")
        put(tmp_path / f"bare{number}.png")
    notices = build(tmp_path).notices
    assert len(notices) < 25
    assert max(map(len, notices)) < 400
    assert any("80 more files" in notice for notice in notices)


def test_sunsets_are_varied_repeatable_and_of_one_style(tmp_path):
    def paint(name, seed):
        return paint_sunsets(tmp_path / name, 6, sizes=((32, 32), (200, 136)), seed=seed)

    paths = paint("a", 0)
    assert [p.read_bytes() for p in paths] == [p.read_bytes() for p in paint("b", 0)]
    assert len({path.read_bytes() for path in paths + paint("c", 1)}) == 12
    assert [read_picture(path).size for path in paths] == [(32, 32), (200, 136)] * 3
    for path in paths:
        pixels = np.asarray(read_picture(path))
        assert pixels[-1].mean() < 50
        assert pixels.mean(axis=2).max() > 220
        assert "sunset" in path.with_suffix(".txt").read_text(encoding="utf-8")


def test_a_folders_caption_extension_comes_first(tmp_path):
    put(tmp_path / "a.png", caption="usual")
    put(tmp_path / "a.tags", b"named")
    put(tmp_path / "b.png", caption="only")

    def captions(**options):
        return [each.captions[0] for each in build([{"path": tmp_path} | options]).train]

    assert captions() == ["usual", "only"]
    assert captions(caption_extension="TAGS") == ["named", "only"]
    with pytest.raises(Refused, match=r"such as \.caption"):
        build_settings({"data": {"folders": [{"path": tmp_path, "caption_extension": "*.tags"}]}})
