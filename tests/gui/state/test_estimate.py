"""What the Train page says to expect."""

import pytest

from impasto.gui.state.estimate import estimate
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_specs
from impasto.settings.overrides import (
    BadSetting,
    merge,
)


def test_the_estimate_says_how_long_and_on_what_grounds(overrides):
    first = estimate(overrides)
    assert (first.settings.train.steps, first.outlook.basis) == (1000, "guess")
    assert first.memory.problem is None
    larger = estimate(merge(overrides, {"data": {"resolution": 64}, "train": {"batch_size": 4}}))
    assert larger.memory.ram_gib > first.memory.ram_gib
    longer = estimate(merge(overrides, {"train": {"steps": 5000}}))
    assert longer.outlook.seconds > first.outlook.seconds


def test_the_estimate_tells_what_was_chosen(overrides):
    expected = estimate(merge(overrides, {"adapter": {"rank": 6}, "validation": {"pictures": 3}}))
    assert (expected.pictures, expected.held_out) == (9, 3)
    chosen = expected.chosen()
    assert (chosen["adapter.alpha"], chosen["save.every"]) == ("6", "100")
    assert (chosen["memory.weights"], chosen["memory.offload"]) == ("full", "no")
    assert not {"memory.attention", "adapter.rank"} & set(chosen)


def test_the_estimate_passes_on_the_plans_notices(overrides, tmp_path, monkeypatch):
    monkeypatch.setattr("impasto.planning.forecast.free_ram_gib", lambda: 64)
    sd15 = write_random_model(family_specs()["sd15"], "tiny", tmp_path / "sd15").path
    inexact = {"model": {"source": str(sd15)}, "memory": {"weights": "nf4"}}
    memory = estimate(merge(overrides, inexact)).memory
    assert any("nf4" in notice for notice in memory.notices)


def test_the_estimate_names_the_field_at_fault(overrides, tmp_path):
    for key, change in (
        ("model.source", {"model": {"source": str(tmp_path)}}),
        ("data.folders", {"data": {"folders": [str(tmp_path / "gone")]}}),
        ("validation.pictures", {"validation": {"pictures": 50}}),
    ):
        with pytest.raises(BadSetting) as refusal:
            estimate(merge(overrides, change))
        assert refusal.value.key == key
