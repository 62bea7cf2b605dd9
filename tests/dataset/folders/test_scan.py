import hashlib
import json
import os
import sys
import time
import unicodedata
from pathlib import Path

import pytest
from PIL import Image

from impasto.dataset.examples.training_set import build_training_set
from impasto.dataset.folders import index, measuring, walk
from impasto.models.specs import family_spec
from impasto.settings.schema import Settings
from impasto_system.errors import Refused
from impasto_system.progress import Silent
from tests.support.films import counter, film
from tests.support.pictures import SIZE, assert_shows, contents, encoded, put, quarters
from tests.support.scans import items, scanned, settled

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's names and links")


def captions(root):
    return {path: item.caption.text for path, item in items(root).items()}


@pytest.fixture
def decoded(monkeypatch):
    names = []
    measure = measuring.examine

    def spy(path):
        names.append(path.name)
        return measure(path)

    monkeypatch.setattr(measuring, "examine", spy)
    return names


def test_names_are_taken_literally(tmp_path):
    names = ["A.JPG", "b.Jpeg", "c.jfif", "d.jpg_large", "download", "x.v1.png", "x.v2.png"]
    names += ["[set] {1}/a & b #1 100%.png", "фото/猫.webp", "a/b/c/d/e/f.png", "dir.png/g.png"]
    for name in names:
        put(tmp_path / name, caption=f"about {name}")
    assert captions(tmp_path) == {name: f"about {name}" for name in names}
    assert list(items(tmp_path)) == sorted(names)


def test_one_stem_twice_is_two_items_with_one_caption(tmp_path):
    files = [put(tmp_path / "a.jpg"), put(tmp_path / "a.png", caption="both")]
    assert [(i.size, i.digest, i.caption.text) for i in items(tmp_path).values()] == [
        (SIZE, hashlib.sha256(file.read_bytes()).hexdigest(), "both") for file in files
    ]


@linux_only
def test_captions_match_as_they_did_on_windows_and_macos(tmp_path):
    for name in ("IMG_1.jpg", "é.png", "B.png"):
        put(tmp_path / name)
    put(tmp_path / "b.png", caption="lower")
    put(tmp_path / "img_1.TXT", b"case")
    put(tmp_path / unicodedata.normalize("NFD", "é.txt"), b"form")
    assert captions(tmp_path) == {
        "IMG_1.jpg": "case",
        "é.png": "form",
        "b.png": "lower",
        "B.png": "",
    }


def test_litter_is_not_counted(tmp_path):
    root = tmp_path / ".hidden above" / "set"
    for name in [
        *("a.png", ".b.png", "._a.png", ".git/c.png", "sub/.cache/deep/d.png", "__MACOSX/a.png"),
        *("$RECYCLE.BIN/e.png", "@eaDir/a.png/thumb.jpg", "Thumbs.db", "a.npz", "a.png.bak"),
        *("a-masklabel.png", "a-condlabel.PNG", "_latent_cache/f.png", "_t_e_cache/g.png"),
        *("run/config.toml", "run/events.jsonl", "run/grid.png", "run/samples/h.png"),
        *("kohya/config.toml", "kohya/samples/i.png", "a.xmp", "_controls/a.depth.jpg"),
    ]:
        put(root / name)
    put(root / "LICENSE", b"Free to use")
    assert list(items(root)) == ["a.png", "kohya/samples/i.png"]


def test_a_run_among_the_pictures_hides_only_its_own_output(tmp_path):
    own = ["cat/a.png", "cat/more/b.png", "misc/c.png"]
    output = ["config.toml", "events.jsonl", "samples/step-000000-seed0-70f97f.png"]
    for name in [*own, *(f"cat/{name}" for name in output)]:
        put(tmp_path / name)
    assert list(items(tmp_path)) == own
    assert list(items(tmp_path / "cat")) == ["a.png", "more/b.png"]


@linux_only
def test_a_link_to_an_absent_drive_is_named(tmp_path):
    put(tmp_path / "a.png")
    (tmp_path / "set v1.2").symlink_to("/absent drive/photos")
    assert scanned(tmp_path).unreadable_folders == (
        "set v1.2 (a link to /absent drive/photos, which is not there)",
    )


@linux_only
def test_links_are_followed_and_loops_end(tmp_path):
    root = tmp_path / "set"
    put(root / "real/a.png")
    put(tmp_path / "elsewhere/b.png")
    put(tmp_path / "private/c.png")
    links = {"alias": "real", "real/back": "..", "up": "..", "self": "self", "more": "../elsewhere"}
    for name, target in {**links, "d.png": "real/a.png", "gone.png": "nowhere"}.items():
        (root / name).symlink_to(target)
    usable = {path: item.usable for path, item in items(root).items()}
    assert usable == {"real/a.png": True, "more/b.png": True, "d.png": True, "gone.png": False}


def test_a_folder_that_cannot_be_opened_is_named(tmp_path, monkeypatch):
    put(tmp_path / "a.png")
    put(tmp_path / "locked/b.png")
    scandir = os.scandir

    def guarded(path):
        if Path(path).name == "locked":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    scan = scanned(tmp_path)
    assert (len(scan.items), scan.unreadable_folders) == (1, ("locked (Permission denied)",))


def test_unusable_files_have_their_cause(tmp_path):
    put(tmp_path / "thin.png", encoded(Image.new("RGB", (900, 31))))
    put(tmp_path / "enough.png", encoded(Image.new("RGB", (900, 32))))
    put(tmp_path / "cut.jpg", encoded(quarters(), "JPEG")[:-100])
    put(tmp_path / "novel.png", caption="word " * 100_000)
    found = items(tmp_path)
    assert found["enough.png"].usable
    assert "too small: 900 x 31" in found["thin.png"].problem
    assert "cut off" in found["cut.jpg"].problem
    assert "novel.txt is over the limit" in found["novel.png"].problem


@pytest.mark.parametrize(
    ("folder", "repeats", "caption"),
    [
        ("10_ohwx woman", 10, "ohwx woman"),
        ("img/100_1girl/outdoors", 100, "1girl"),
        ("5_a/3_b_c", 3, "b_c"),
        *[(name, 1, "") for name in ("2024_holiday", "20240612_trip", "01_intro", "0_off")],
        *[(name, 1, "") for name in ("12_25_party", "100_FUJI", "101_0612", "10_", "v2_final")],
        *[(name, 1, "") for name in ("25_December", "4_july_2021", "3_Oct 2020", "31_dec party")],
        *[(name, 1, "") for name in ("500_px", "60_fps", "512_crops", "16_x_9", "5_years old")],
        ("10_april woman", 10, "april woman"),
        ("10_marble", 10, "marble"),
        ("20_px man", 20, "px man"),
        ("4_cat/25_December", 4, "cat"),
    ],
)
def test_a_folder_name_can_give_repeats_and_a_caption(tmp_path, folder, repeats, caption):
    put(tmp_path / folder / "a.png")
    put(tmp_path / folder / "b.png", caption="its own")
    put(tmp_path / folder / "c.png", caption="")
    for root in (tmp_path, tmp_path / folder.split("/")[0]):
        found = [(item.repeats, item.caption.text) for item in scanned(root).items]
        assert found == [(repeats, caption), (repeats, "its own"), (repeats, "")]


def test_a_second_scan_decodes_only_what_changed(tmp_path, decoded):
    for name in ("same.png", "edited.png", "removed.png", "broken.png"):
        settled(put(tmp_path / name, caption="old"))
    first = scanned(tmp_path)
    decoded.clear()
    assert scanned(tmp_path) == first
    assert decoded == []

    settled(put(tmp_path / "edited.png", encoded(quarters(size=(40, 40)))), age=50)
    put(tmp_path / "broken.png", b"")
    put(tmp_path / "new.png")
    put(tmp_path / "same.txt", b"new")
    (tmp_path / "removed.png").unlink()
    found = items(tmp_path)
    assert sorted(decoded) == ["broken.png", "edited.png", "new.png"]
    assert {path: item.size for path, item in found.items()} == {
        "broken.png": None,
        "edited.png": (40, 40),
        "new.png": SIZE,
        "same.png": SIZE,
    }
    assert found["same.png"].caption.text == "new"


@linux_only
def test_an_edit_that_keeps_size_and_date_is_seen(tmp_path):
    path = settled(put(tmp_path / "a.bmp", encoded(quarters(), "BMP")))
    status, before = path.stat(), items(tmp_path)["a.bmp"]
    time.sleep(0.02)
    put(path, encoded(quarters()[::-1].copy(), "BMP"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert items(tmp_path)["a.bmp"].digest != before.digest


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b"\xff\0", lambda b: b + b"7\n"])
def test_a_damaged_index_is_rebuilt(tmp_path, home, damage):
    settled(put(tmp_path / "a.png"))
    first = scanned(tmp_path)
    (file,) = home.rglob("scans/*.json")
    whole = file.read_bytes()
    file.write_bytes(damage(whole))
    assert scanned(tmp_path) == first
    assert file.read_bytes() == whole


def test_a_new_reader_decodes_again(tmp_path, decoded, monkeypatch):
    settled(put(tmp_path / "a.png"))
    scanned(tmp_path)
    monkeypatch.setattr(index, "READER_VERSION", -1)
    scanned(tmp_path)
    assert decoded == ["a.png", "a.png"]


def test_a_cache_that_cannot_be_written_does_not_stop_a_scan(tmp_path, home):
    put(home / "cache", b"a file in the way")
    put(tmp_path / "a.png")
    assert items(tmp_path)["a.png"].usable


def test_a_cancelled_scan_keeps_its_work(tmp_path, decoded):
    class Cancelling(Silent):
        def progress(self, stage, done=0, total=None):
            if stage == "Checking pictures" and done == 5:
                raise KeyboardInterrupt

    for number in range(40):
        settled(put(tmp_path / f"{number}.png"))
    with pytest.raises(KeyboardInterrupt):
        scanned(tmp_path, Cancelling())
    assert len(decoded) < 40
    decoded.clear()
    assert len(items(tmp_path)) == 40
    assert len(decoded) == 35


@pytest.mark.parametrize("limit", ["MAX_PICTURES", "MAX_FILES"])
def test_too_many_files_are_refused_before_any_is_decoded(tmp_path, monkeypatch, decoded, limit):
    monkeypatch.setattr(walk, limit, 2)
    for name in "abc":
        put(tmp_path / f"{name}.png")
    with pytest.raises(Refused, match="more than"):
        scanned(tmp_path)
    assert decoded == []


def test_the_command_gives_json_and_previews_and_changes_nothing(tmp_path, impasto):
    put(tmp_path / "one/a.png", caption="猫")
    put(tmp_path / "two/a.png", encoded(quarters(size=(2000, 100))))
    put(tmp_path / "bad.jpg", b"")
    before = contents(tmp_path)
    arguments = ("scan", tmp_path, "--json", "--previews", tmp_path / "previews")
    result = json.loads(impasto(*arguments).stdout)

    bad, small, wide = result["items"]
    assert (bad["path"], bad["usable"], bad["preview"]) == ("bad.jpg", False, None)
    assert "empty" in bad["problem"]
    expected = {"path": "one/a.png", "usable": True, "problem": None, "caption": "猫"}
    assert small.items() >= {**expected, "width": 96, "height": 64}.items()
    for item, size in ((small, SIZE), (wide, (1024, 51))):
        with Image.open(item["preview"]) as preview:
            assert (preview.format, preview.size) == ("PNG", size)
            assert_shows(preview)
    assert json.loads(impasto(*arguments).stdout) == result
    assert contents(tmp_path).items() > before.items()


def test_the_command_frames_and_reads_clips_as_the_model_named_would(tmp_path, impasto):
    put(tmp_path / "a.png", encoded(quarters(size=(1200, 900))))
    film(tmp_path / "b.mp4", counter(9))

    def scan(model):
        return json.loads(impasto("scan", tmp_path, "--model", model, "--json").stdout)

    settings = Settings(data={"folders": tmp_path, "resolution": 640, "frames": 33, "fps": 16})
    trained = build_training_set(settings, family_spec("wan").bucket_step).train
    buckets = [tuple(item["bucket"]) for item in scan("wan2.1-t2v-1.3b")["items"]]
    assert buckets == [example.framing.bucket for example in trained]
    assert "leaves out 1 clip: b.mp4" in scan("sdxl")["notices"][0]


def test_previews_never_land_among_pictures(tmp_path, impasto):
    put(tmp_path / "a.png")
    before = contents(tmp_path)
    assert "holds pictures" in impasto("scan", tmp_path, "--previews", tmp_path, status=2).stderr
    assert contents(tmp_path) == before


@linux_only
def test_the_summary_names_buckets_and_causes_whatever_the_locale(tmp_path, impasto):
    put(tmp_path / "a.png", encoded(quarters(size=(512, 768))))
    put(tmp_path / "a.txt", "рыжий кот".encode("cp1251"))
    put(tmp_path / os.fsdecode(b"caf\xe9.png"))
    put(tmp_path / "[red]猫.jpg", b"")
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    text = impasto("scan", tmp_path, "--previews", tmp_path / "out", env=ascii_only).stdout
    for part in ("2 pictures to train on, 1 skipped", "512 x 768", "[red]", "empty", "cp1251"):
        assert part in text


def test_a_path_that_is_no_folder_is_refused(tmp_path):
    with pytest.raises(Refused, match="does not exist"):
        scanned(tmp_path / "missing")
    with pytest.raises(Refused, match="unpack an archive"):
        scanned(put(tmp_path / "pictures.zip", b"PK"))
