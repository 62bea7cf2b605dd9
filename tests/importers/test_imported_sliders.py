"""ai-toolkit's slider jobs. The right values are read from its source."""

from pathlib import Path

import pytest

from impasto.importers.import_config import import_config
from impasto.settings.overrides import build_settings
from impasto_system.errors import Refused
from tests.support.pictures import put

PAIRS = "image_reference_slider_trainer"


def test_a_slider_from_targets():
    imported = import_config(Path(__file__).with_name("foreign") / "ai-toolkit-slider.yaml")
    settings = build_settings(imported.overrides)
    slider = settings.slider
    assert (settings.train.method, settings.adapter.rank) == ("slider", 6)
    assert (slider.less, slider.more) == ("a sleek animal", "a fluffy animal")
    assert (slider.neutral, slider.guidance, slider.strengths) == ("an animal", 1, (-2, 2))
    assert (settings.sample.prompts, settings.data.resolution) == (("a fox", "a cat"), 768)
    assert (settings.noise.levels, imported.missing, imported.differences) == ((0, 1), [], [])


@pytest.mark.parametrize(("anchor", "differs"), [(None, False), ("", True), ("a dog", True)])
def test_a_concept_slider(toolkit, tmp_path, anchor, differs):
    put(tmp_path / "img/a.png", caption="a person")
    prompts = {"positive_prompt": "glad", "negative_prompt": "sad", "anchor_class": anchor}
    run = toolkit({}, type="concept_slider", slider=prompts | {"guidance_strength": 2})
    slider = run.settings.slider
    assert (slider.less, slider.more, slider.neutral, slider.guidance) == ("sad", "glad", "", 2)
    assert ("anchor" in run.said) == differs


def test_a_slider_from_pairs(toolkit, tmp_path):
    put(tmp_path / "big/a.png")
    put(tmp_path / "small/a.png")
    pairs = {"pos_folder": "big", "neg_folder": "small", "target_class": "a toy", "size": 64}
    run = toolkit(type=PAIRS, slider={"datasets": [pairs]})
    [folder] = run.settings.data.folders
    assert (folder.path.name, folder.before.name) == ("big", "small")
    assert (run.settings.train.method, folder.default_caption) == ("slider", "a toy")


def test_what_makes_no_slider_is_refused(toolkit):
    with pytest.raises(Refused, match="side by side"):
        toolkit(type=PAIRS, slider={"datasets": [{"pair_folder": "both"}]})
    with pytest.raises(Refused, match=r"slider\.less is empty"):
        toolkit(type="concept_slider", slider={"positive_prompt": "glad"})
