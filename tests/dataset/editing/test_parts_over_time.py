"""Crops while their files are renamed, deleted or copied, and while others edit them."""

import shutil

import numpy as np
import pytest

from impasto.dataset.editing.auto_parts import set_parts
from impasto.dataset.editing.picture_lists import set_split_choice
from impasto.dataset.editing.save_parts import Draft, parts_of
from impasto.dataset.media.parts import Crop
from impasto.gui.state.losses import read_losses
from impasto.gui.state.part_drafts import PartDrafts
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_spec
from impasto.planning.resolve import resolve
from impasto.runs import events
from impasto.runs.starting.provenance import PicturesMissing, check_pictures, pictures_of
from impasto.runs.testbench.photos import photos_for
from impasto.settings.schema import Settings
from tests.support.losses import log_step
from tests.support.parts import FACE, FLAG, SIZE, save, source
from tests.support.pictures import build, encoded, put
from tests.support.scans import photo, scanned
from tests.support.variant_runs import record_variant

CORNER = 320, 320, 512, 512
NAMES = ["1.png#1", "1.png#2", "2.png"]


@pytest.fixture
def root(tmp_path):
    """Two different photos of one size. The first has two crops with captions."""
    for name, sample in (("1.png", "astronaut.png"), ("2.png", "camera.png")):
        put(tmp_path / "set" / name, encoded(np.asarray(photo(sample))))
    crops = Draft(Crop(FACE, SIZE), "a face"), Draft(Crop(FLAG, SIZE), "a flag")
    save(tmp_path / "set/1.png", *crops)
    return tmp_path / "set"


def usable(root):
    return [item.name for item in scanned(root).usable]


def test_crops_never_pass_to_the_picture_that_takes_their_files_name(root):
    (root / "1.png").rename(root / "0.png")
    (root / "2.png").rename(root / "1.png")
    scan = scanned(root)
    assert [item.name for item in scan.skipped] == ["1.png#1", "1.png#2"]
    assert "made on the file that is now 0.png" in scan.skipped[0].problem
    assert "1.png is now 0.png" in scan.notices[0]
    PartDrafts.load(scan.skipped[0]).save()
    assert (usable(root), scanned(root).notices) == (["0.png", "1.png#1", "1.png#2"], ())


def test_a_retouched_or_copied_picture_keeps_its_crops(root):
    (root / "1 - Copy.png").write_bytes((root / "1.png").read_bytes())
    assert (usable(root), scanned(root).notices) == (["1 - Copy.png", *NAMES], ())
    (root / "1 - Copy.png").unlink()
    photo("astronaut.png").point(lambda level: level // 2).save(root / "1.png")
    assert (usable(root), scanned(root).notices) == (NAMES, ())


def test_a_deleted_picture_is_not_missed_and_has_its_crops_when_it_is_back(root, tmp_path):
    binned = (root / "1.png").rename(tmp_path / "binned")
    save(root / "2.png")
    assert scanned(root).notices == ()
    binned.rename(root / "1.png")
    assert usable(root) == NAMES


@pytest.mark.parametrize("new_name", ["other.png", "1.jpg"])
def test_a_renamed_or_converted_picture_is_named_until_it_is_cropped_or_made_whole(root, new_name):
    (root / "1.png").rename(new := root / new_name)
    if new.suffix == ".jpg":
        photo("astronaut.png").save(new)
    assert f"1.png is now {new_name}" in scanned(root).notices[0]
    save(new)
    assert scanned(root).notices == ()


def test_a_crop_and_a_file_of_the_same_view_stay_on_one_side(root):
    photo("astronaut.png").crop(FACE).save(root / "face.jpg", quality=95)
    set_split_choice(root, ["face.jpg"], "hold_out")
    assert [example.location.name for example in build([root]).train] == ["2.png"]


def test_a_name_that_ends_like_a_crops_is_a_files(root):
    (root / "2.png").rename(root / "download #2")
    set_split_choice(root, ["download #2"], "hold_out")
    assert [example.file.name for example in build([root]).withheld] == ["download #2"]


def test_an_editor_keeps_what_another_changed_while_it_was_open(root):
    file = root / "1.png"
    drafts = PartDrafts.load(source(file))
    face, _ = parts_of(file)
    moved = Crop((0, 20, 96, 212), SIZE, number=2)
    save(file, face, moved, Draft(Crop(CORNER, SIZE), "a helmet"))
    drafts.type("her face")
    drafts.add(Crop((0, 300, 200, 500), SIZE))
    drafts.save()
    assert {item.part.box: item.caption.text for item in scanned(root).items if item.part} == {
        FACE: "her face",
        moved.box: "a flag",
        CORNER: "a helmet",
        (0, 300, 200, 500): "",
    }


def test_splitting_again_in_the_editor_keeps_the_captions_of_what_is_much_the_same(root):
    drafts = PartDrafts.load(source(root / "1.png"))
    drafts.add(Crop(CORNER, SIZE))
    drafts.type("not saved yet")
    boxes = (300, 300, 512, 512), (0, 300, 200, 500), (120, 20, 322, 212)
    drafts.replace_all([Crop(box, SIZE) for box in boxes])
    expected = ["not saved yet", "", "a face"]
    assert list(map(drafts.caption, range(3))) == expected
    drafts.save()
    assert [item.caption.text for item in scanned(root).items if item.part] == expected


def test_an_edits_samples_start_from_a_picture_that_is_trained_whole(root, tmp_path):
    shutil.copytree(root, tmp_path / "before")
    (root / "2.txt").write_text("the whole")
    model = write_random_model(family_spec("flux2-klein"), "tiny", tmp_path / "tiny").path
    data = {"folders": [{"path": str(root), "before": "../before"}], "resolution": 64}
    set_split_choice(root, ["1.png"], "hold_out")
    sample = resolve({"model": {"source": str(model)}, "data": data}).settings.sample
    assert (sample.picture.name, list(sample.prompts)) == ("2.png", ["the whole"])


def test_a_long_job_passes_over_a_file_that_was_cropped_by_hand_meanwhile(root):
    def find(each):
        if each.file.name == "2.png":
            save(each.file, Draft(Crop(FACE, SIZE), "by hand"))
        return [Crop(CORNER, SIZE)]

    outcome = set_parts([source(root / "1.png"), source(root / "2.png")], find, "Crop", "add")
    assert (list(outcome.skipped), outcome.made) == ([root / "2.png"], 1)
    assert [item.caption.text for item in scanned(root).items][2:] == ["", "by hand"]


def test_adding_passes_over_a_file_whose_crops_no_longer_fit(root):
    photo("astronaut.png").resize((400, 400)).save(root / "1.png")
    sources = [source(root / "1.png"), source(root / "2.png")]
    outcome = set_parts(sources, lambda each: [Crop(FLAG, each.source_size)], "Crop", "add")
    assert "was 512 x 512" in outcome.skipped[root / "1.png"]
    assert list(outcome.saved) == [root / "2.png"]


def test_a_run_knows_its_crops(root, tmp_path):
    def now():
        return pictures_of(Settings(data={"folders": [root]}), build([root]))

    def losses():
        known = read_losses(((run.path, 0),), None)
        return [known.of(item) is not None for item in scanned(root).items]

    run, (face, flag) = record_variant(tmp_path / "run", root, 4), parts_of(root / "1.png")
    nearest = photos_for(run, ["a flag", "a face"])
    assert nearest == [(root / "1.png", flag), (root / "1.png", face)]

    keys = (
        events.picture_key(each.content_digest, ", ".join(filter(None, ["ohwx", each.caption])))
        for each in now()
    )
    log_step(run, 1, [events.RowLoss(key, 500, 0.1) for key in keys])
    assert losses() == [True, True, True]
    save(root / "1.png", face, Crop((0, 20, 96, 212), SIZE))
    assert losses() == [True, False, True]
    assert "changed" in check_pictures(run, now())

    # As when only the pictures are copied to another drive.
    (root / "impasto-parts.json").unlink()
    with pytest.raises(PicturesMissing, match="2 missing"):
        check_pictures(run, now())
