"""What the window's pages rest on. None of it needs a screen."""

import json
import math
import sys
from operator import attrgetter
from types import SimpleNamespace

import pytest

from impasto.dataset.editing.save_caption import CaptionChanged, save_caption
from impasto.dataset.synthetic import paint_sunsets
from impasto.gui import desktop, words
from impasto.gui.state import preferences
from impasto.gui.state.curves import reduced, round_ticks, smoothed
from impasto.gui.state.estimate import estimate
from impasto.gui.state.form import SettingsForm
from impasto.gui.state.gallery import Request, Selection, read_gallery
from impasto.gui.state.run_view import RunViewer
from impasto.models.library import comfyui_loras
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_specs
from impasto.planning.resolve import resolve
from impasto.runs import events
from impasto.runs.summary import summarise_run
from impasto.settings.config_file import read_config
from impasto.settings.fields import form_fields
from impasto.settings.overrides import (
    BadSetting,
    as_overrides,
    build_settings,
    known_keys,
    merge,
    parse_assignments,
)
from impasto.settings.presets import purposes, write_preset
from impasto_system.errors import Refused
from impasto_system.files import WriteFailed
from tests.support.recorded_runs import record_run


@pytest.fixture
def layer(model, pictures):
    return {
        "model": {"source": str(model)},
        "data": {"folders": [str(pictures)], "resolution": 32},
        "train": {"steps": 1000, "batch_size": 2},
        "device": {"backend": "cpu"},
    }


def test_every_setting_has_a_field_that_explains_it():
    assert list(form_fields()) == known_keys()
    assert all(field.explanation for field in form_fields().values())
    assert form_fields()["data.flip"].choices == ("yes", "no")
    assert form_fields()["train.precision"].choices == ("bf16", "fp16", "fp32")
    assert form_fields()["train.learning_rate"].matches("Learning RATE")


@pytest.mark.parametrize("typed", ["0,0001", "0.0001", "1e-4"])
def test_a_rate_in_any_notation(typed):
    draft = SettingsForm(values={"train.learning_rate": typed})
    assert build_settings(draft.layer()).train.learning_rate == 0.0001


def test_all_wrong_fields_are_named_at_once():
    values = {"adapter.rank": "0", "train.seed": "4", "train.steps": "5", "train.epochs": "2"}
    assert list(SettingsForm(values=values).problems()) == ["adapter.rank", "train.epochs"]


def test_a_value_counts_as_changed_against_the_purpose():
    draft = SettingsForm(purpose="style")
    draft.set("data.flip", "yes")
    assert draft.values == {}
    draft.set("data.flip", "no")
    assert build_settings(draft.layer()).data.flip is False


@pytest.mark.parametrize("family", family_specs())
def test_the_purposes_differ_and_suit_every_family(family, pictures, tmp_path):
    source = str(write_random_model(family_specs()[family], "tiny", tmp_path / "model").path)
    given = {"model": {"source": source}, "data": {"folders": [str(pictures)]}}
    results = {resolve(merge({"train": {"purpose": name}}, given)).settings for name in purposes()}
    assert len({each.adapter.rank for each in results}) == len(purposes()) == 3
    drafts = (merge(SettingsForm(purpose=name).layer(), given) for name in purposes())
    assert {resolve(layer).settings for layer in drafts} == results
    assert resolve(merge(SettingsForm().layer(), given)).settings == resolve(given).settings


def test_a_preset_and_a_duplicate_keep_every_value(layer, tmp_path):
    whole = as_overrides(resolve(layer).settings)
    layer["data"]["folders"] = [{"path": layer["data"]["folders"][0], "repeats": 3, "trigger": "x"}]
    layer["data"]["folders"][0]["masks"] = layer["data"]["folders"][0]["path"]
    for source in (layer, whole, {"sample": {"prompts": ["a, b", "c"]}}):
        write_preset(tmp_path / "preset.toml", SettingsForm.of(source).layer())
        assert build_settings(read_config(tmp_path / "preset.toml")) == build_settings(source)


def test_a_folder_inside_another_is_not_counted_twice(tmp_path):
    draft = SettingsForm()
    for folder in ("a/b", "c", "a", "a/d", "c"):
        draft.add_folder(tmp_path / folder)
    assert [each.path for each in draft.folders] == [str(tmp_path / "c"), str(tmp_path / "a")]


@pytest.mark.parametrize(
    "content",
    [b"", b'{"format": 1, "the', b"[]", b"\xff", b'{"format": 1, "theme": 3}', b'{"format": 2}'],
)
def test_bad_preferences_are_kept_aside_and_the_last_good_ones_loaded(content, home):
    preferences.save_preferences(preferences.Preferences(theme="light"))
    preferences.preferences_file().write_bytes(content)
    loaded, problem = preferences.load_preferences()
    (aside,) = home.glob("preferences.bad-*")
    assert (loaded.theme, aside.read_bytes()) == ("light", content)
    assert str(aside) in problem
    assert preferences.load_preferences() == (loaded, None)


def test_preferences_that_cannot_be_written_whole_stay_as_they_were(monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    preferences.save_preferences(preferences.Preferences(theme="light"))
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(WriteFailed):
        preferences.save_preferences(preferences.Preferences(theme="dark"))
    loaded, problem = preferences.load_preferences()
    assert (loaded.theme, problem) == ("light", None)


@pytest.mark.parametrize(
    ("system", "resources", "height", "scale"),
    [
        ("linux", "Xcursor.size:\t24\nXft.dpi:\t144\n", 1080, 1.5),
        ("linux", "Xft.dpi:\t96\n", 2160, 1),
        ("linux", "", 2160, 2),
        ("linux", "", 1440, 1),
        ("win32", "", 2160, 1.75),
    ],
)
def test_the_scale_is_the_desktops(monkeypatch, system, resources, height, scale):
    for name in ("GDK_SCALE", "QT_SCALE_FACTOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(desktop, "_x_resources", lambda: resources)
    screen = SimpleNamespace(winfo_screenheight=lambda: height, winfo_fpixels=lambda _: 168)
    assert desktop.desktop_scale(screen) == scale


def test_preferences_of_a_later_release_survive():
    preferences.preferences_file().write_text('{"format": 1, "new": 5}')
    preferences.save_preferences(preferences.load_preferences()[0])
    assert json.loads(preferences.preferences_file().read_text())["new"] == 5


def test_a_caption_that_changed_elsewhere_is_not_overwritten(tmp_path):
    file = tmp_path / "a.txt"
    save_caption(file, " one \n\n two", was="")
    assert file.read_bytes() == b"one\ntwo\n"
    with pytest.raises(CaptionChanged) as change:
        save_caption(file, "mine", was="")
    assert change.value.theirs == "one\ntwo"
    file.chmod(0o444)
    with pytest.raises(WriteFailed, match="read-only"):
        save_caption(file, "mine", was="one\ntwo")
    assert file.read_bytes() == b"one\ntwo\n"


def test_a_caption_in_a_guessed_encoding_keeps_its_original(tmp_path):
    (tmp_path / "a.txt").write_bytes(original := "un café à Genève".encode("cp1252"))
    save_caption(tmp_path / "a.txt", "un thé", was="un café à Genève")
    assert (tmp_path / "a.txt").read_text("utf-8") == "un thé\n"
    assert [file.read_bytes() for file in tmp_path.glob("*.original")] == [original]


@pytest.mark.skipif(sys.platform == "win32", reason="Links need a privilege there.")
def test_a_linked_caption_stays_linked_and_keeps_its_mode(tmp_path):
    (tmp_path / "real.txt").write_text("old")
    (tmp_path / "real.txt").chmod(0o640)
    (tmp_path / "a.txt").symlink_to("real.txt")
    save_caption(tmp_path / "a.txt", "new", was="old")
    assert (tmp_path / "real.txt").read_text() == "new\n"
    assert (tmp_path / "real.txt").stat().st_mode & 0o777 == 0o640


def test_the_gallery_filters_and_frames_as_training_does(layer, pictures, tmp_path):
    (pictures / "a-broken.png").write_bytes(b"")
    (pictures / "sunset-00002.txt").unlink()
    (pictures / "sunset-00002.jpg").write_bytes((pictures / "sunset-00002.png").read_bytes())
    draft = SettingsForm.of(layer)
    draft.set("data.resolution", "")
    buckets = {example.framing.bucket for example in resolve(draft.layer()).data.train}
    draft.add_folder(tmp_path / "gone")
    gallery = read_gallery(Request.of(draft))
    assert gallery.buckets == {buckets.pop(): 13}
    assert "does not exist" in gallery.notices[0]
    assert gallery.matching("skipped") == [13]
    assert gallery.matching("uncaptioned") == [2, 3]
    gallery.note_caption(gallery.entries[2], "A Heron")
    assert gallery.entries[2].caption_name == "sunset-00002.jpg.txt"
    assert gallery.matching("uncaptioned") == [3]
    assert gallery.matching("all", "heron JPG") == [2]
    (pictures / "sunset-00002.txt").write_text("shared")
    gallery = read_gallery(Request.of(draft))
    gallery.note_caption(gallery.entries[2], "A Heron")
    assert gallery.matching("all", "heron") == [2, 3]


def test_selection():
    selection = Selection()
    selection.move_to(4)
    selection.move_to(2, extend=True)
    selection.move_to(7, toggle=True)
    selection.move_to(3, toggle=True)
    assert (selection.chosen, selection.current) == ({2, 4, 7}, 2)


def test_curves():
    assert reduced({}, 5) == ()
    assert reduced({1: 4.0, 2: None, 3: math.inf, 4: 2.0}, 5) == ((1, 4), (4, 2))
    assert reduced({n: float(n) for n in range(1, 101)}, 2) == ((25.5, 25.5), (75.5, 75.5))
    zigzag = tuple((n, 1 + (-1) ** n) for n in range(100))
    assert all(abs(loss - 1) < 0.2 for _, loss in smoothed(zigzag))
    assert round_ticks(0, 150, 4) == [0, 50, 100, 150]


def test_a_long_run_is_read_in_slices_and_glanced_at_from_its_end(layer, tmp_path):
    run = record_run(tmp_path / "run", layer, 5000, outcome="paused")
    with run.events.open("ab") as file:
        sampling = events.Started(task="sample", pid=2, owner=None, backend="cpu", device="CPU")
        drawing = [events.Progress(stage="Drawing samples")] * 2000
        file.writelines(map(events.encode, [sampling, *drawing, events.Ended(outcome="finished")]))
    seen, viewer = summarise_run(run), RunViewer(run)
    assert (seen.status, seen.step, seen.seconds_per_step) == ("paused", 5000, 0.5)
    assert viewer.read() is None
    while (view := viewer.read()) is None:
        pass
    assert (view.status, view.step, len(view.losses)) == ("paused", 5000, 400)
    assert (
        summarise_run(record_run(tmp_path / "dead", layer, 5000, outcome=None)).status == "failed"
    )


def test_the_estimate_claims_only_what_it_knows(layer, tmp_path):
    record_run(tmp_path / "other-card", layer, 20, device="RTX 4090")
    record_run(tmp_path / "other-family", layer, 20, family="sdxl")
    first = estimate(layer)
    assert (first.settings.train.steps, first.seconds.value) == (1000, None)
    assert "Planned" in first.memory_gib.basis

    record_run(tmp_path / "same", layer, 20)
    assert estimate(layer).seconds.value == 500
    larger = estimate(merge(layer, {"data": {"resolution": 64}, "train": {"batch_size": 4}}))
    assert larger.seconds.value == 500 * 4 * 2
    assert larger.memory_gib.value > first.memory_gib.value


def test_the_estimate_tells_what_was_chosen(layer):
    expected = estimate(merge(layer, {"adapter": {"rank": 6}, "validation": {"pictures": 3}}))
    assert (expected.pictures, expected.held_out) == (9, 3)
    chosen = expected.chosen()
    assert (chosen["adapter.alpha"], chosen["save.every"]) == ("6", "100")
    assert (chosen["memory.weights"], chosen["memory.offload"]) == ("full", "no")
    assert not {"memory.attention", "train.epochs"} & set(chosen)


def test_progress_in_bytes_is_given_as_a_size():
    assert words.progress("Downloading", 2**29, 2**31) == "Downloading: 512 MiB of 2.0 GiB"
    assert words.progress("Reading", 9, 30_000) == "Reading: 9 of 30,000"


def test_the_window_names_its_own_remedies(layer):
    with pytest.raises(BadSetting) as refusal:
        estimate(merge(layer, {"model": {"source": "gone.safetensors"}}))
    assert words.plain(refusal.value).endswith("add its folder under My models.")
    for remedy in (
        "Update the driver, or run `impasto setup` for another backend.",
        "Name GPUs of one maker. `impasto doctor` lists them.",
        "Run `impasto setup --backend zluda`.",
    ):
        assert "System page" in words.plain(remedy)
        assert "`" not in words.plain(remedy)


def test_the_estimate_passes_on_the_plans_notices(layer, tmp_path, monkeypatch):
    monkeypatch.setattr("impasto.planning.forecast.free_ram_gib", lambda: 64)
    sd15 = write_random_model(family_specs()["sd15"], "tiny", tmp_path / "sd15").path
    inexact = {"model": {"source": str(sd15)}, "memory": {"weights": "nf4"}}
    memory = estimate(merge(layer, inexact)).memory_gib
    assert any("nf4" in notice for notice in memory.notices)


def test_the_estimate_names_the_field_at_fault(layer, tmp_path):
    for key, change in (
        ("model.source", {"model": {"source": str(tmp_path)}}),
        ("data.folders", {"data": {"folders": [str(tmp_path / "gone")]}}),
        ("validation.pictures", {"validation": {"pictures": 50}}),
    ):
        with pytest.raises(BadSetting) as refusal:
            estimate(merge(layer, change))
        assert refusal.value.key == key


def test_comfyui_is_found_from_any_of_its_folders(tmp_path):
    loras = tmp_path / "portable" / "ComfyUI" / "models" / "loras"
    loras.mkdir(parents=True)
    assert {comfyui_loras(folder) for folder in (loras, *loras.parents[:3])} == {loras}
    with pytest.raises(Refused):
        comfyui_loras(tmp_path)


def test_lists_methods_and_folder_options_survive_the_form():
    folders = [{"path": "/a", "before": "../b"}, {"path": "/a/c", "regularisation": True}]
    layer = {
        "model": {"image_to_video": False},
        "data": {"folders": folders, "extra_resolutions": [512, 768], "frames": 33, "fps": 16},
        "adapter": {"include": ["[0-9]{1,2}", "to_q"], "exclude": ["ff"], "start": "/x"},
        "prior": {"target": "model", "subject": "dog"},
        "train": {"method": "full", "optimizer": "adamw", "ema": 0.99},
    }
    assert build_settings(SettingsForm.of(layer).layer()) == build_settings(layer)
    assert build_settings(SettingsForm(values={"adapter.start": "/x"}).layer()).adapter.rank is None
    typed = SettingsForm(values={"data.extra_resolutions": "512, 768\n256"})
    assert build_settings(typed.layer()).data.extra_resolutions == (512, 768, 256)


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("data.extra_resolutions=[512, 768]", (512, 768)),
        ("data.extra_resolutions=512", (512,)),
        ("adapter.include=['a', 'b']", ("a", "b")),
        ("adapter.include=[0-9]+", ("[0-9]+",)),
        ("adapter.exclude=[]", ()),
    ],
)
def test_lists_can_be_assigned(assignment, value):
    settings = build_settings(parse_assignments([assignment]))
    assert attrgetter(assignment.partition("=")[0])(settings) == value


def test_regularisation_pictures_may_lie_among_the_others(pictures):
    paint_sunsets(pictures / "old", 2, seed=1)
    draft = SettingsForm(values={"data.trigger": "ohwx"})
    draft.add_folder(pictures)
    draft.add_folder(pictures / "old", regularisation=True)
    gallery = read_gallery(Request.of(draft))
    assert [entry.is_prior for entry in gallery.entries] == [False] * 12 + [True] * 2
    assert list(gallery.triggers.values()) == ["ohwx", ""]
