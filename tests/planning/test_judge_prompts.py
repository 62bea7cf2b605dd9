"""The prompts that a run is judged on, and the runs that are not judged."""

import pytest

from impasto.dataset.synthetic import paint_sunsets
from impasto.planning.judge_prompts import judge_prompts
from impasto.planning.resolve import resolve
from impasto.settings.overrides import as_overrides, merge, parse_assignments
from impasto_system.errors import Refused


@pytest.fixture
def settings(tiny_model, tmp_path):
    folder = tmp_path / "pictures"
    paint_sunsets(folder, 5, ((64, 64),))

    def resolved(*assignments, caption="a photo of a cat in a room, view {}"):
        for number, file in enumerate(sorted(folder.glob("*.txt"))):
            file.write_text(caption.format(number))
        given = {"model": {"source": str(tiny_model("sd15"))}, "data": {"folders": [folder]}}
        return resolve(merge(given, parse_assignments(assignments))).settings

    return resolved


def test_the_samples_are_the_first_round_of_probes(settings):
    chosen = settings("data.trigger=ohwx", caption="a photo of a cat on {} chairs")
    assert chosen.sample.prompts == (
        "ohwx, a photo of a cat on 0 chairs",
        "ohwx, a photo of a cat, on a sandy beach",
        "a photo of a cat on 0 chairs",
    )
    assert tuple(probe.prompt for probe in judge_prompts(chosen, ["ohwx"])) == chosen.sample.prompts
    assert resolve(as_overrides(chosen)).settings == chosen


def test_a_scene_that_the_captions_have_is_not_asked_for(settings):
    judge = settings(caption="{} at the Beach").judge
    assert judge.scene_prompts == ("in a green forest", "in a city at night", "in a red room")
    assert judge.stranger_prompts is None


def test_without_captions_the_purpose_has_the_words(settings):
    judge = settings("data.trigger=ohwx", caption="").judge
    assert judge.subject_prompts == ("ohwx, a photo of a person",)
    assert judge.stranger_prompts == ("a photo of a person",)


def test_a_style_cannot_leak(settings):
    assert settings("data.trigger=ohwx", "train.purpose=style").judge.stranger_prompts is None


def test_until_good_raises_only_the_limit(settings):
    usual, patient = settings(), settings("train.until=good")
    assert patient.train.steps == 4 * usual.train.steps
    assert (patient.save.every, patient.judge.rounds) == (usual.save.every, 3)
    assert settings("train.until=good", "train.steps=70").train.steps == 70
    with pytest.raises(Refused, match="not judged before its end"):
        settings("train.until=good", "judge.rounds=0")


@pytest.mark.parametrize(
    ("caption", "start"),
    [("a photo of a {} ohwx", "ohwx, a photo"), ("a cat on a red sofa", "ohwx, a cat")],
)
def test_a_scene_has_the_trigger_word_and_no_other_setting(settings, caption, start):
    judge = settings("data.trigger=ohwx", caption=caption).judge
    assert judge.scene_prompts[0] == f"{start}, on a sandy beach"


def test_a_run_that_draws_no_samples_has_captions_as_its_prompts(settings):
    prompts = set(settings("sample.every=0", caption="cat {}").sample.prompts)
    assert len(prompts & {f"cat {number}" for number in range(5)}) == 3
