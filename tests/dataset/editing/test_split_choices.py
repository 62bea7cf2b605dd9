"""The user's choice of held-out pictures, in a run, in the gallery and in the terminal."""

import json

import pytest
from PIL import Image

from impasto.dataset.editing import journal
from impasto.dataset.editing.picture_lists import leave_out, set_split_choice
from impasto.dataset.examples.split import EarlierSplit
from impasto.dataset.examples.training_set import build_training_set
from impasto.dataset.synthetic import paint_sunsets
from impasto.gui.state.gallery import Request, read_gallery
from impasto.settings.form import SettingsForm
from impasto.settings.schema import Settings
from impasto_system.errors import Refused
from tests.support.pictures import build, contents
from tests.support.scans import scanned

STORED = "impasto-held-out.json"


@pytest.fixture
def folder(tmp_path):
    """20 different pictures, 0.png to 19.png, and a mirrored copy of the first."""
    folder = tmp_path / "data"
    (folder / "sub").mkdir(parents=True)
    for number, file in enumerate(paint_sunsets(tmp_path / "painted", 20, ((64, 64),))):
        with Image.open(file) as picture:
            picture.save(folder / f"{number}.png")
            if number == 0:
                picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(folder / "sub/copy.png")
    return folder


def held(built):
    return {example.file.name for example in built.withheld}


def resume(folder, first, pictures=None):
    sides = (frozenset(each.digest for each in side) for side in (first.withheld, first.train))
    data = {"folders": [folder], "resolution": 64}
    settings = Settings(data=data, validation={"pictures": pictures})
    return build_training_set(settings, 16, earlier=EarlierSplit(*sides))


def gallery_of(folder, pictures=None, others=()):
    form = SettingsForm(values={"data.resolution": "64"})
    form.add_folder(folder)
    for other in others:
        form.add_folder(other, regularisation=True)
    form.set("validation.pictures", "" if pictures is None else str(pictures))
    return read_gallery(Request.of(form))


def marked(gallery):
    return {gallery.entries[index].file.name for index in gallery.matching("held_out")}


@pytest.mark.parametrize("asked", [None, 1, 5, 100])
def test_the_chosen_and_their_copies_are_the_held_out_set(folder, asked):
    set_split_choice(folder, ["0.png", "7.png"], "hold_out")
    built = build(folder, asked)
    assert held(built) == marked(gallery_of(folder, asked)) == {"0.png", "copy.png", "7.png"}
    assert (len(built.validation), len(built.train)) == (2, 18)
    again = resume(folder, built, asked)
    assert (again.fingerprint, again.notices) == (built.fingerprint, built.notices)


def test_zero_holds_out_nothing_and_says_so(folder):
    before = build(folder, 0)
    set_split_choice(folder, ["7.png"], "hold_out")
    built = build(folder, 0)
    assert (held(built), built.fingerprint) == (set(), before.fingerprint)
    assert built.notices[-1].endswith("chosen to be held out are trained on: 7.png.")
    assert marked(gallery_of(folder, 0)) == set()


def test_others_take_the_place_of_those_always_trained_on(folder):
    first, four = held(build(folder)), held(build(folder, 4))
    set_split_choice(folder, first - {"copy.png"}, "always_train")
    assert held(build(folder)) == marked(gallery_of(folder)) == four - first


def test_a_choice_is_stored_in_the_pictures_folder_and_can_be_taken_back(folder):
    files, automatic = contents(folder), build(folder)
    set_split_choice(folder, ["sub/copy.png", "3.png", "4.png"], "hold_out")
    set_split_choice(folder, ["4.png"], "always_train")
    stored = {"format": 1, "hold_out": ["3.png"], "always_train": ["4.png"]}
    assert json.loads((folder / STORED).read_text()) == stored
    assert scanned(folder).unused == {}
    assert [item.split_choice for item in scanned(folder / "sub").items] == ["hold_out"]
    assert journal.undo(folder).label == "Always train on pictures"
    assert held(build(folder)) == {"0.png", "copy.png", "3.png", "4.png"}
    set_split_choice(folder, ["sub/copy.png", "3.png", "4.png"], None)
    assert (contents(folder), build(folder).fingerprint) == (files, automatic.fingerprint)


def test_a_choice_of_a_picture_that_is_left_out_does_not_count(folder):
    leave_out(folder, ["3.png"])
    automatic = held(build(folder))
    set_split_choice(folder, ["3.png"], "hold_out")
    assert held(build(folder)) == automatic


def test_a_choice_that_cannot_be_met_is_refused(folder):
    set_split_choice(folder, [f"{number}.png" for number in range(20)], "hold_out")
    with pytest.raises(Refused, match=r"nothing to train on.*Hold out fewer"):
        build(folder)
    assert "nothing to train on" in gallery_of(folder).split_problem.cause
    set_split_choice(folder, ["sub/copy.png", "1.png"], "always_train")
    with pytest.raises(Refused, match=r"0.png is chosen .* its copy sub/copy.png is always"):
        build(folder)


def test_the_gallery_stores_no_choice_that_a_run_would_refuse(folder):
    gallery, files = gallery_of(folder), contents(folder)
    with pytest.raises(Refused, match="nothing to train on"):
        gallery.store_split_choice(gallery.entries, "hold_out")
    assert contents(folder) == files


@pytest.mark.parametrize("content", ["[", '{"format": 1, "hold_out": "a", "always_train": []}'])
def test_a_damaged_list_is_named(folder, content):
    (folder / STORED).write_text(content)
    with pytest.raises(Refused, match=f"{STORED}, the list of .* cannot be read"):
        build(folder)


def test_a_format_in_quotation_marks_is_read(folder):
    (folder / STORED).write_text('{"format": "1", "hold_out": ["7.png"], "always_train": []}')
    assert held(build(folder)) == {"7.png"}


def test_a_run_that_has_begun_keeps_its_split_and_says_so(folder):
    set_split_choice(folder, ["3.png", "4.png"], "hold_out")
    first = build(folder)
    set_split_choice(folder, ["5.png"], "hold_out")
    set_split_choice(folder, ["4.png"], "always_train")
    again = resume(folder, first)
    assert (held(again), again.fingerprint) == ({"3.png", "4.png"}, first.fingerprint)
    assert "began with, so it trains on 5.png and holds out 4.png." in again.notices[-1]
    set_split_choice(folder, [f"{number}.png" for number in range(20)], "hold_out")
    assert resume(folder, first).fingerprint == first.fingerprint


@pytest.mark.parametrize("asked", [None, 0, 19])
def test_the_gallery_marks_what_a_run_holds_out(folder, tmp_path, asked):
    paint_sunsets(tmp_path / "others", 30, ((96, 64),))
    folders = [folder, {"path": tmp_path / "others", "regularisation": True}]
    assert marked(gallery_of(folder, asked, [tmp_path / "others"])) == held(build(folders, asked))


def test_each_picture_says_where_it_stands(folder):
    set_split_choice(folder, ["0.png"], "hold_out")
    set_split_choice(folder, ["1.png"], "always_train")
    gallery = gallery_of(folder)
    said = {entry.path: gallery.describe_split(entry) for entry in gallery.entries}
    assert [said[path] for path in ("0.png", "sub/copy.png", "1.png", "2.png")] == [
        "Held out of training, by your choice.",
        "Held out of training, as a copy of one that you chose.",
        "Always trained on, by your choice.",
        "Used for training.",
    ]


def test_choosing_in_the_terminal(folder, impasto):
    def chosen(*options):
        items = json.loads(impasto("scan", folder, "--json", *options).stdout)["items"]
        return {item["path"]: item["split_choice"] for item in items if item["split_choice"]}

    both = {"sub/copy.png": "hold_out", "3.png": "always_train"}
    assert chosen("--hold-out", "sub", "--always-train", "3.png") == both
    impasto("scan", folder, "--hold-out", "4.png", "--automatic", "typo.png", status=2)
    text = " ".join(impasto("scan", folder, "--hold-out", ".").stdout.split())
    assert "Held out, until --automatic: 0.png" in text
    assert "A run on this folder alone is refused." in text
    impasto("captions", folder, "undo")
    assert chosen() == both
    assert chosen("--automatic", ".", "--hold-out", "5.png") == {"5.png": "hold_out"}
