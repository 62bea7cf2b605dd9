"""Choosing a quality and a time on the Train page."""

import pytest

from impasto.dataset.synthetic import paint_sunsets
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_spec
from tests.support.train_page import type_below

pytestmark = pytest.mark.slow


def test_the_page_says_what_a_quality_and_a_time_come_to(open_window, remember, tmp_path):
    paint_sunsets(tmp_path / "large", 4, ((1024, 1024),))
    model = write_random_model(family_spec("sdxl"), "tiny", tmp_path / "tiny").path
    remember(tmp_path / "large", {"model.source": model, "device.backend": "cpu"})
    window = open_window()
    window.click("Train")
    window.see("Standard: 700 steps. All are at full size.")
    window.see("With loading and samples. A rough guess.*")
    window.click("Draft")
    window.see("Draft: 350 steps. The noisiest 75 % use 512 px copies.*")
    type_below(window, "or minutes", "0,1")
    window.see("Too little time")
    window.type("x")
    window.see("Minutes cannot be '0,1x'.*")
