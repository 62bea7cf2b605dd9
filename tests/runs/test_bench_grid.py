"""Which files the bench shows: none that is stale, and none that is gone."""

import os
from pathlib import Path

import pytest

from impasto.dataset.synthetic import paint_sunsets
from impasto.runs.housekeeping import rename_run
from impasto.runs.testbench.form import BenchForm, Entry
from impasto.runs.testbench.grid import lay_out
from impasto.runs.testbench.photos import photos_for
from impasto.settings.overrides import BadSetting
from tests.support.publishable import publishable_run
from tests.support.variant_runs import record_variant


def names_for(run):
    return [
        column.cells[0].file.name for column in lay_out(BenchForm(entries=[Entry(path=run.path)]))
    ]


def test_only_other_weights_make_a_runs_pictures_stale(tmp_path):
    (tmp_path / "model/unet").mkdir(parents=True)
    (weights := tmp_path / "model/unet/diffusion_pytorch_model.safetensors").touch()
    run = publishable_run(tmp_path, model={"source": str(tmp_path / "model")})
    first = names_for(run)
    (tmp_path / "model/README.md").touch()
    run = rename_run(run, "other")
    assert names_for(run) == first
    os.utime(weights, (1, 1))
    assert not set(names_for(run)) & set(first)


def test_a_deleted_photo_gives_way_to_the_next_nearest(tmp_path):
    photos = paint_sunsets(tmp_path / "photos", 3, ((64, 64),))
    for photo, caption in zip(photos, ("a dog", "a red fox", "a fox"), strict=True):
        photo.with_suffix(".txt").write_text(caption)
    run = record_variant(tmp_path / "run", tmp_path / "photos", 4)
    for photo in (photos[1], photos[2], photos[0]):
        assert photos_for(run, ["red fox"]) == [(photo, None)]
        photo.unlink()
    assert photos_for(run, ["red fox"]) == []


def test_the_form_follows_a_run_that_is_renamed_or_deleted():
    form = BenchForm(entries=[Entry(path=path) for path in ("a", "a/a.safetensors", "ab")])
    form.replace(Path("a"), Path("c"))
    form.replace(Path("ab"), None)
    assert [entry.path for entry in form.entries] == [Path("c"), Path("c/a.safetensors")]


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        ("0.5,1,2", [0.5, 1, 2]),
        ("1, 2", [1, 2]),
        ("0.6\N{FULLWIDTH COMMA}\N{MINUS SIGN}1\N{IDEOGRAPHIC COMMA}2", [0.6, -1, 2]),
    ],
)
def test_strengths_as_they_are_typed(typed, values):
    assert BenchForm(strengths=typed).strength_values() == values


@pytest.mark.parametrize("typed", ["0,8", "1,2", "0,1, 0,2", "0,5; 1"])
def test_a_decimal_comma_is_never_read_as_two_strengths(typed):
    with pytest.raises(BadSetting, match="decimal comma"):
        BenchForm(strengths=typed).strength_values()
