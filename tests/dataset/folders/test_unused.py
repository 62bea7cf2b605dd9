"""A file that looks like media or captions is used or named."""

import json

from impasto.dataset.folders.notices import folder_notices
from impasto.gui.state.gallery import Request, read_gallery
from impasto.settings.data import DataSettings
from tests.support.films import counter, film
from tests.support.pictures import build, put
from tests.support.scans import health, scanned

NAMED = {
    ".hidden.png": "unused_hidden",
    "a-condlabel.png": "unused_side_picture",
    "a.caption": "unused_caption",
    "a.png.bak": "unused_media",
    "a.tags": "unused_caption",
    "a.txt.txt": "orphan_caption",
    "a.yaml": "unused_caption",
    "captions.xlsx": "unused_table",
    "captions.yml": "unused_table",
    "gone-masklabel.png": "unused_side_picture",
    "gone.txt": "orphan_caption",
    "more.ZIP": "unused_archive",
    "run/samples/mine.png": "unused_hidden",
    "scan.pdf": "unused_media",
    "settings.json": "unused_table",
}


def test_each_is_named_with_its_reason_and_litter_is_not(tmp_path):
    put(tmp_path / "a.png", caption="a")
    litter = ["README.txt", "a.npz", "._a.png", "a-masklabel.png", "run/config.toml"]
    for name in [*NAMED, *litter, "run/events.jsonl", "run/samples/step-000010-seed0-70f97f.png"]:
        put(tmp_path / name)
    put(tmp_path / "desktop.ini", b"[.ShellClassInfo]")
    film(tmp_path / "clip.mp4", counter(5)).rename(tmp_path / "videoplayback")
    assert scanned(tmp_path).unused == NAMED | {"videoplayback": "unused_media"}
    notices = " ".join(build([tmp_path]).notices)
    assert all(name in notices for name in NAMED)


def test_the_scan_and_the_window_name_them_too(tmp_path, impasto):
    put(tmp_path / "a.png", caption="a")
    put(tmp_path / "more.zip", b"PK")
    report = json.loads(impasto("scan", tmp_path, "--json").stdout)
    assert "more.zip" in report["notices"][0]
    assert report["health"][-1]["paths"] == ["more.zip"]
    assert impasto("scan", tmp_path).stdout.count("more.zip") == 1
    gallery = read_gallery(Request("sdxl", DataSettings(folders=[tmp_path])))
    assert gallery.concerns["unused_archive"].problem.endswith("not opened: more.zip.")


def test_health_calls_a_clip_a_clip(tmp_path):
    for name, count in (("a", 5), ("b", 5), ("c", 9), ("d", 9)):
        film(tmp_path / f"{name}.mp4", counter(count))
    concerns = read_gallery(Request("", DataSettings(folders=[tmp_path]))).concerns
    assert concerns["no_caption"].problem == "4 clips with no caption."
    assert concerns["no_caption"].advice.endswith("cat.txt for cat.mp4.")
    assert [each.kind for each in concerns["no_caption"].actions] == ["caption"]
    assert concerns["exact_duplicates"].problem == "4 clips with the same content, in 2 groups."


def test_repeats_never_dominate_without_a_word(tmp_path):
    for name in ("a.png", "b.png", "25_December/c.png", "27_lisbon/d.png"):
        put(tmp_path / name)
    repeated, dates = folder_notices(scanned(tmp_path), DataSettings())
    assert "27_lisbon (27 times, 90% of what is shown)" in repeated
    assert "not as repeats: 25_December." in dates
    assert health(tmp_path)["dominant_repeats"] == [["d.png"]]
