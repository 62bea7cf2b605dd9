"""The settings as they are typed into the window."""

import pytest

from impasto.models.random_model import write_random_model
from impasto.models.specs import family_specs
from impasto.planning.resolve import resolve
from impasto.settings.config_file import read_config
from impasto.settings.fields import form_fields
from impasto.settings.form import FolderForm, SettingsForm
from impasto.settings.overrides import (
    BadSetting,
    as_overrides,
    build_settings,
    known_keys,
    merge,
)
from impasto.settings.presets import purposes, write_preset


def test_every_setting_has_a_field_that_explains_it():
    assert list(form_fields()) == known_keys()
    assert all(field.explanation for field in form_fields().values())
    assert form_fields()["data.flip"].choices == ("yes", "no")
    assert form_fields()["train.precision"].choices == ("bf16", "fp16", "fp32")
    assert form_fields()["train.learning_rate"].matches("Learning RATE")


@pytest.mark.parametrize("typed", ["0,0001", "0.0001", "1e-4"])
def test_a_rate_in_any_notation(typed):
    form = SettingsForm(values={"train.learning_rate": typed})
    assert build_settings(form.overrides()).train.learning_rate == 0.0001


def test_all_wrong_fields_are_named_at_once():
    values = {"adapter.rank": "0", "train.seed": "4", "train.steps": "5", "train.epochs": "2"}
    assert list(SettingsForm(values=values).problems()) == ["adapter.rank", "train.epochs"]


def test_a_value_counts_as_changed_against_the_purpose():
    form = SettingsForm(purpose="style")
    form.set("data.flip", "yes")
    assert form.values == {}
    form.set("data.flip", "no")
    assert build_settings(form.overrides()).data.flip is False


@pytest.mark.parametrize("family", family_specs())
def test_the_purposes_differ_and_suit_every_family(family, pictures, tmp_path):
    source = str(write_random_model(family_specs()[family], "tiny", tmp_path / "model").path)
    given = {"model": {"source": source}, "data": {"folders": [str(pictures)]}}
    of_stills = purposes().keys() - {"motion"}
    results = {resolve(merge({"train": {"purpose": name}}, given)).settings for name in of_stills}
    assert len({each.adapter.rank for each in results}) == len(of_stills) == 3
    with pytest.raises(BadSetting, match=r"cannot learn a motion|has only stills"):
        resolve(merge({"train": {"purpose": "motion"}}, given))
    forms = (merge(SettingsForm(purpose=name).overrides(), given) for name in of_stills)
    assert {resolve(overrides).settings for overrides in forms} == results
    assert resolve(merge(SettingsForm().overrides(), given)).settings == resolve(given).settings


def test_a_preset_and_a_duplicate_keep_every_value(overrides, tmp_path):
    whole = as_overrides(resolve(overrides).settings)
    overrides["data"]["folders"] = [
        {"path": overrides["data"]["folders"][0], "repeats": 3, "trigger": "x"}
    ]
    overrides["data"]["folders"][0]["masks"] = overrides["data"]["folders"][0]["path"]
    for source in (overrides, whole, {"sample": {"prompts": ["a, b", "c"]}}):
        write_preset(tmp_path / "preset.toml", SettingsForm.of(source).overrides())
        assert build_settings(read_config(tmp_path / "preset.toml")) == build_settings(source)


def test_a_folder_inside_another_is_not_counted_twice(tmp_path):
    form = SettingsForm()
    for folder in ("a/b", "c", "a", "a/d", "c"):
        form.add_folder(tmp_path / folder)
    assert [each.path for each in form.folders] == [str(tmp_path / "c"), str(tmp_path / "a")]


def test_lists_methods_and_folder_options_survive_the_form():
    folders = [{"path": "/a", "before": "../b"}, {"path": "/a/c", "regularisation": True}]
    overrides = {
        "model": {"image_to_video": False},
        "data": {"folders": folders, "extra_resolutions": [512, 768], "frames": 33, "fps": 16},
        "adapter": {"include": ["[0-9]{1,2}", "to_q"], "exclude": ["ff"], "start": "/x"},
        "prior": {"target": "model", "subject": "dog"},
        "train": {"method": "full", "optimizer": "adamw", "ema": 0.99},
    }
    assert build_settings(SettingsForm.of(overrides).overrides()) == build_settings(overrides)
    assert (
        build_settings(SettingsForm(values={"adapter.start": "/x"}).overrides()).adapter.rank
        is None
    )
    typed = SettingsForm(values={"data.extra_resolutions": "512, 768\n256"})
    assert build_settings(typed.overrides()).data.extra_resolutions == (512, 768, 256)


def test_bad_folder_options_can_be_corrected_one_at_a_time():
    folder = FolderForm(path="cats", options={"repeats": "many", "flip": "maybe"})
    folder.set_options({"repeats": "2"})
    assert folder.options == {"repeats": "2", "flip": "maybe"}
    folder.set_options({"flip": ""})
    assert folder.options == {"repeats": "2"}
