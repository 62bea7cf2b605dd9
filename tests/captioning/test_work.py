"""Which files a job writes, with what, and how it goes on after a break."""

import errno
from pathlib import Path

import pytest
from PIL import Image

from impasto.captioning.request import CaptionRequest, MaskRequest
from impasto.captioning.work import claim_folder, work
from impasto.dataset.editing import bulk, journal
from impasto.dataset.editing.part_lists import PARTS_FILE, part_list_content
from impasto.dataset.media.parts import Crop, Cut
from impasto_system.errors import Refused
from impasto_system.files import WriteFailed
from impasto_system.progress import Cancelled
from tests.support.films import counter, film
from tests.support.pictures import assert_shows, quarters
from tests.support.random_captioners import save_pictures
from tests.support.scans import scanned


class Says:
    """A model, and the link that it reports through."""

    side, batch_size = 32, 1

    def __init__(self, text, before_each=lambda number: None):
        self.text, self.before_each = text, before_each
        self.seen, self.written, self.skipped, self.kept = 0, [], {}, 0

    def prepare(self, picture):
        return picture

    def run(self, pictures):
        self.seen += 1
        self.before_each(self.seen)
        return [self.text for _ in pictures]

    def tell(self, name, value, problem=None):
        if name == "written":
            self.written.append(value)
        elif name == "skipped":
            self.skipped[value] = problem
        else:
            self.kept += value

    def progress(self, *_):
        pass

    notice = progress


def caption(folder, text="new", before_each=lambda number: None, **options):
    model = Says(text, before_each)
    work(CaptionRequest(folder=folder, **options), lambda: model, model)
    return model


def captions(folder):
    return {file.stem: file.read_text("utf-8").rstrip("\n") for file in folder.glob("*.txt")}


def stop_at(last):
    def check(number):
        if number == last:
            raise Cancelled

    return check


def test_only_missing_and_empty_captions_are_filled_in(pictures):
    (pictures / "a.txt").write_bytes("caf\xe9 cr\xe8me".encode("cp1252"))
    (pictures / "b.txt").write_text(" \n")
    job = caption(pictures, "猫")
    assert (job.written, job.kept) == (["b.png", "c.png"], 1)
    assert (pictures / "a.txt").read_bytes() == b"caf\xe9 cr\xe8me"
    assert (pictures / "c.txt").read_bytes() == "猫\n".encode()


@pytest.mark.parametrize(
    ("old", "new", "options", "expected"),
    [
        ("mine", "A cat.", {"mode": "replace"}, "A cat."),
        ("mine", "A cat.", {"mode": "append"}, "mine, A cat."),
        ("Mine.\nToo.", "A cat.", {"mode": "append"}, "Mine.\nToo. A cat."),
        ("mine", "A cat.", {"mode": "prepend"}, "A cat. mine"),
        ("", "A cat.", {"mode": "append", "trigger": "ohwx"}, "ohwx, A cat."),
        ("ohwx, mine", "A cat.", {"mode": "prepend", "trigger": "ohwx"}, "ohwx, A cat. mine"),
        ("ohwx", "A cat.", {"mode": "prepend", "trigger": "ohwx"}, "ohwx, A cat."),
        ("[trigger] x", "cat", {"mode": "append", "trigger": "ohwx"}, "[trigger] x, cat"),
        (
            "Red_Hair, x",
            "cat, red hair",
            {"mode": "append", "captioner": "tags"},
            "Red_Hair, x, cat",
        ),
    ],
)
def test_modes_give_the_same_when_run_twice(pictures, old, new, options, expected):
    (pictures / "a.txt").write_text(old)
    assert caption(pictures, new, files=("a.png",), **options).written == ["a.png"]
    assert caption(pictures, new, files=("a.png",), **options).written == []
    assert captions(pictures) == {"a": expected}


def test_a_replaced_caption_comes_back_byte_for_byte(pictures):
    (pictures / "a.caption").write_bytes(b"\xef\xbb\xbfmine\r\n")
    caption(pictures, mode="replace")
    assert (pictures / "a.caption").read_text() == "new\n"
    journal.undo(pictures)
    assert (pictures / "a.caption").read_bytes() == b"\xef\xbb\xbfmine\r\n"
    assert captions(pictures) == {}


def test_a_caption_in_metadata_counts_and_is_added_to(pictures):
    (pictures / "metadata.jsonl").write_text('{"file_name": "a.png", "text": "mine"}')
    assert caption(pictures).written == ["b.png", "c.png"]
    caption(pictures, mode="append")
    assert scanned(pictures).items[0].caption.text == "mine, new"


def test_the_subject_in_a_folders_name_is_kept(tmp_path):
    folder = save_pictures(tmp_path / "10_ohwx cat", a="red")
    caption(tmp_path)
    assert captions(folder) == {"a": "ohwx cat, new"}


@pytest.mark.parametrize("mode", ["replace", "prepend", "append"])
def test_a_stopped_job_goes_on_without_doing_any_picture_twice(pictures, mode):
    for name in "abc":
        (pictures / f"{name}.txt").write_text("mine")
    with pytest.raises(Cancelled):
        caption(pictures, "first", stop_at(3), mode=mode)
    (pictures / "b.txt").write_text("corrected")
    before = captions(pictures)
    job = caption(pictures, "second", mode=mode)
    assert (job.seen, job.written, job.kept) == (1, ["c.png"], 2)
    assert captions(pictures) == before | {"c": before["a"].replace("first", "second")}
    # Once it has ended, the same request is a new job.
    assert len(caption(pictures, "third", mode=mode).written) == 3


def test_a_damaged_record_of_an_earlier_change_does_not_stop_a_job(pictures, home):
    caption(pictures, "first")
    (log,) = home.glob("history/*/*.jsonl")
    log.write_bytes(bytes(100))
    caption(pictures, "second", mode="replace")
    assert set(captions(pictures).values()) == {"second"}


def test_another_request_does_not_go_on_with_a_stopped_job(pictures):
    with pytest.raises(Cancelled):
        caption(pictures, before_each=stop_at(3), mode="append")
    assert len(caption(pictures, "other", mode="replace").written) == 3


def test_a_stopped_job_that_was_undone_starts_over(pictures):
    with pytest.raises(Cancelled):
        caption(pictures, before_each=stop_at(3), mode="append")
    journal.undo(pictures)
    assert len(caption(pictures, mode="append").written) == 3


def test_a_full_disk_ends_the_job_and_the_failed_write_is_tried_again(pictures, monkeypatch):
    def fail(self, path, content):
        error = OSError(errno.ENOSPC, "No space left on device")
        raise WriteFailed(path, error) from error

    with monkeypatch.context() as patch:
        patch.setattr(journal.Change, "write", fail)
        with pytest.raises(WriteFailed, match="Free some space"):
            caption(pictures, mode="append")
    assert len(caption(pictures, mode="append").written) == 3


@pytest.mark.parametrize("mode", ["missing", "replace"])
def test_what_a_person_writes_during_the_job_stays(pictures, mode):
    job = caption(pictures, "new", lambda _: (pictures / "c.txt").write_text("mine"), mode=mode)
    assert captions(pictures) == {"a": "new", "b": "new", "c": "mine"}
    assert "edited meanwhile" in job.skipped["c.png"]


@pytest.mark.parametrize("name", ["c.txt", "c.png.txt", "c.caption", "c-masklabel.png"])
@pytest.mark.parametrize("stage", ["Checking pictures", "Writing"])
def test_what_a_person_saves_after_the_scan_is_not_missing(pictures, name, stage):
    is_mask = name.endswith(".png")
    model = Says(Image.new("L", (8, 8), 255) if is_mask else "new")
    model.progress = lambda now, *_: now.startswith(stage) and (pictures / name).write_text("mine")
    work((MaskRequest if is_mask else CaptionRequest)(folder=pictures), lambda: model, model)
    assert model.written == ["a.png", "b.png"]
    assert "edited meanwhile" in model.skipped["c.png"]


def test_a_new_caption_does_not_hide_that_of_a_namesake(pictures):
    Image.new("RGB", (64, 64)).save(pictures / "a.jpg")
    (pictures / "a.png.caption").write_text("mine")
    caption(pictures)
    assert [item.caption.text for item in scanned(pictures).items[:2]] == ["new", "mine"]


def test_a_mask_in_the_mask_folder_is_not_missing(pictures):
    save_pictures(pictures / "cut", a="white")
    model = Says(Image.new("L", (8, 8), 255))
    work(MaskRequest(folder=pictures, masks="cut"), lambda: model, model)
    assert (model.written, model.kept) == (["b.png", "c.png"], 1)


def test_an_empty_answer_replaces_nothing(pictures):
    (pictures / "a.txt").write_text("mine")
    job = caption(pictures, "", mode="replace")
    assert (captions(pictures), job.written, len(job.skipped)) == ({"a": "mine"}, [], 3)


def test_each_bad_file_is_named_and_the_job_goes_on(pictures):
    (pictures / "cut.png").write_bytes((pictures / "a.png").read_bytes()[:60])
    (pictures / "b.txt").write_bytes(b"{\\rtf1 mine}")
    Image.new("RGB", (64, 64)).save(pictures / "a.webp")
    (pictures / "a.txt").write_text("of both")
    save_pictures(pictures, locked="red")
    (pictures / "locked.txt").write_text("mine")
    (pictures / "locked.txt").chmod(0o444)
    names = [*sorted(file.name for file in pictures.glob("*.[pw]*")), "../gone.png"]
    job = caption(pictures, mode="replace", files=names)
    assert job.written == ["a.png", "c.png"]
    causes = {
        "cut.png": "cut off",
        "b.png": "rich text",
        "a.webp": "shares a.txt with a.png",
        "locked.png": "read-only",
        "../gone.png": "not one of the pictures",
    }
    assert job.skipped.keys() == causes.keys()
    assert all(cause in job.skipped[name] for name, cause in causes.items())


def test_a_picture_that_vanishes_is_named(pictures):
    model = Says("new")

    def load():
        Path(pictures / "b.png").unlink()
        return model

    work(CaptionRequest(folder=pictures), load, model)
    assert (model.written, list(model.skipped)) == (["a.png", "c.png"], ["b.png"])


def test_no_model_is_loaded_for_a_read_only_folder(pictures):
    pictures.chmod(0o555)
    with pytest.raises(Refused, match=r"The folder .*data is read-only"):
        work(CaptionRequest(folder=pictures), pytest.fail, Says(""))


def test_two_jobs_do_not_share_a_folder(pictures):
    busy = claim_folder(pictures.resolve(), "caption", CaptionRequest(folder=pictures))
    with busy, pytest.raises(Refused, match="Another job is writing captions"):
        caption(pictures, mode="append")


def test_clips_are_captioned_from_a_frame(tmp_path):
    clip = film(tmp_path / "a.mp4", [quarters()] * 5)
    film(tmp_path / "a.mov", [quarters()] * 5)
    model, seen = Says("new"), []
    model.prepare = lambda picture: seen.append(picture) or picture
    work(CaptionRequest(folder=clip.parent), lambda: model, model)
    assert captions(tmp_path) == {"a.mp4": "new", "a.mov": "new"}
    assert_shows(seen[0])


def test_captions_go_to_the_named_extension_and_spare_other_files(pictures):
    caption(pictures, "old")
    before = captions(pictures)
    caption(pictures, "new", mode="append", caption_extension=".tags")
    assert captions(pictures) == before
    assert [file.read_text() for file in pictures.glob("*.tags")] == ["old, new\n"] * len(before)


def test_the_jobs_of_one_group_are_undone_together(tmp_path):
    roots = [save_pictures(tmp_path / name, a="red") for name in ("one", "two")]
    for root in roots:
        caption(root, undo_group="both")
    assert bulk.take_back(bulk.last_change(roots)).changed == 2
    assert list(map(captions, roots)) == [{}, {}]


def test_a_stopped_job_goes_on_in_another_group(tmp_path):
    folder = save_pictures(tmp_path / "data", a="red", b="blue")
    with pytest.raises(Cancelled):
        caption(folder, before_each=stop_at(2), mode="replace", undo_group="first")
    assert caption(folder, mode="replace", undo_group="second").written == ["b.png"]


def test_a_crops_mask_is_its_whole_files(pictures):
    crops = [Crop((0, 0, 40, 64), (64, 64), 0, number) for number in (1, 2)]
    (pictures / PARTS_FILE).write_bytes(part_list_content({"a.png": crops}))
    model = Says(Image.new("L", (32, 32), 255))
    work(MaskRequest(folder=pictures, files=("a.png#1", "a.png#2")), lambda: model, model)
    assert (model.written, model.skipped, model.seen) == (["a.png"], {}, 1)
    assert Image.open(pictures / "a-masklabel.png").size == (64, 64)


def test_masks_are_made_of_what_is_trained_and_not_for_several_cuts(tmp_path):
    class Traces(Says):
        def run(self, pictures):
            shown.extend(pictures)
            return [picture.convert("L") for picture in pictures]

    (sideways := Image.new("RGB", (64, 128))).paste("white", (0, 0, 64, 32))
    sideways.save(tmp_path / "a.png")
    for name in ("b.mp4", "c.mp4"):
        film(tmp_path / name, counter(32))
    late, shown = Cut(1.5, 2, 2, 1), []
    parts = {"a.png": [Crop((0, 0, 64, 128), (64, 128), 90, 1)], "b.mp4": [late]}
    parts["c.mp4"] = [late, Cut(0, 1, 2, 2)]
    (tmp_path / PARTS_FILE).write_bytes(part_list_content(parts))
    model = Traces(None)
    work(MaskRequest(folder=tmp_path), lambda: model, model)
    upright, poster = shown
    assert upright.getbbox()[0] == upright.width * 3 // 4
    left, top, right, bottom = Image.open(tmp_path / "a-masklabel.png").getbbox()
    assert (left, top, right, bottom) == pytest.approx((0, 0, 64, 32), abs=2)
    assert poster.getpixel((3, 3))[0] >= 4 * 23
    assert (model.written, list(model.skipped)) == (["a.png", "b.mp4"], ["c.mp4"])


@pytest.mark.parametrize("holds_edits", [False, True])
def test_crops_keep_the_instruction_that_they_share(pictures, holds_edits):
    crops = [Crop((0, 0, 40, 64), (64, 64), 0, number) for number in (1, 2)]
    (pictures / PARTS_FILE).write_bytes(part_list_content({"a.png": crops}))
    (pictures / "a.txt").write_text("Make it night.")
    model = caption(pictures, files=("a.png#1", "a.png#2"), holds_edits=holds_edits)
    assert model.written == ([] if holds_edits else ["a.png#1", "a.png#2"])
