"""What a slider is given, what it refuses, and how it is planned."""

import shutil

import pytest

from impasto.dataset.synthetic import paint_sunsets
from impasto.gui.state.guidance import Guidance
from impasto.models.specs import family_spec
from impasto.planning.applicability import unused_settings
from impasto.planning.length import expected_plan
from impasto.planning.resolve import resolve, resolve_recipe, resolve_sketch
from impasto.settings.form import SettingsForm
from impasto.settings.overrides import BadSetting, build_settings, parse_assignments
from impasto.settings.slider import SliderSettings
from tests.support.sliders import PROMPTS, pairs_of
from tests.support.variant_runs import TOYLAND

ON_TOYLAND = f"model.source={TOYLAND}", "data.resolution=64"


@pytest.fixture
def photos(tmp_path):
    paint_sunsets(tmp_path / "photos", 3, ((64, 64),))
    return tmp_path / "photos"


def resolved(*assignments):
    return resolve(parse_assignments([*ON_TOYLAND, *assignments]))


@pytest.mark.parametrize(
    ("less", "more", "subject"),
    [
        ("a small toy", "a large toy", "a toy"),
        ("a young person", "an old person", "person"),
        ("Photo of a cat, thin", "photo of a cat, very fat", "Photo of a cat"),
        ("1girl, smile", "1girl", "1girl"),
        ("dark", "bright", ""),
    ],
)
def test_the_neutral_prompt_is_what_both_ends_share(less, more, subject):
    assert SliderSettings(less=less, more=more).subject == subject
    assert SliderSettings(less=less, more=more, neutral="a dog").subject == "a dog"


def test_two_prompts_need_no_pictures_and_resolve_again_to_the_same():
    job = resolved(*PROMPTS)
    captions = [example.captions for example in job.data.train]
    assert captions == [("a sky",), ("a pale sky",), ("a dark red sky",)] * 8
    assert len({example.seed for example in job.data.train}) == 24
    assert (job.settings.sample.prompts, job.settings.judge.rounds) == (("a sky",), 0)
    again = resolve(job.settings.model_dump(exclude_none=True))
    assert (again.settings, again.data) == (job.settings, job.data)
    assert resolved(*PROMPTS, "train.seed=1").data.fingerprint != job.data.fingerprint


def test_prompts_use_the_pictures_that_they_are_given(photos):
    data = resolved(*PROMPTS, f"data.folders=['{photos}']").data
    assert {example.file.parent for example in data.train} == {photos}


def test_a_changed_picture_for_less_changes_the_data(photos):
    pairs = pairs_of(photos)
    before = resolved(*pairs).data.fingerprint
    first, second, _ = sorted(photos.with_name("less").iterdir())
    shutil.copy(first, second.with_suffix(first.suffix))
    assert resolved(*pairs).data.fingerprint != before


@pytest.mark.parametrize(
    ("assignments", "key", "words"),
    [
        (["slider.less= "], "slider.less", "slider.less is empty"),
        (["slider.more=a pale  sky"], "slider.more", "are the same"),
        (["slider.more=A pale sky"], "slider.more", "are the same"),
        (["slider.strengths=[]"], "slider.strengths", "is empty"),
        (["train.method=lora"], "slider.less", "unless train.method is slider"),
        (["model.source=wan2.2-ti2v-5b"], "train.method", "makes videos"),
        (["model.source=qwen-image-edit"], "train.method", "only edits"),
        (["model.source=ddpm-cifar10"], "slider.less", "does not apply"),
        (["data.folders=[{path = 'a', before = 'b'}]"], "data.folders", "prompts or from pairs"),
        (["data.folders=[{path = 'a', regularisation = true}]"], "data.folders", "no use"),
        (["data.trigger=ohwx"], "data.trigger", "a slider without pictures"),
        (["train.until=good"], "train.until", "nothing for a slider"),
        (["train.purpose=style"], "train.purpose", "nothing for a slider"),
        (["prior.target=model"], "prior.target", "nothing for a slider"),
        (["judge.rounds=2"], "judge.rounds", "nothing for a slider"),
    ],
)
def test_a_slider_refuses_what_cannot_work(assignments, key, words):
    with pytest.raises(BadSetting, match=words) as refusal:
        resolve_recipe(parse_assignments(["model.source=sdxl", *PROMPTS, *assignments]))
    assert refusal.value.key == key


def test_two_prompts_without_the_method_ask_for_it_and_not_for_pictures():
    with pytest.raises(BadSetting, match="the method is lora") as refusal:
        resolved(*PROMPTS, "train.method=lora")
    assert refusal.value.key == "train.method"


def test_pictures_without_prompts_must_be_pairs_that_differ(photos):
    with pytest.raises(BadSetting, match="no `before` folder"):
        resolved("train.method=slider", f"data.folders=['{photos}']")
    pairs = pairs_of(photos)
    shutil.copytree(photos, photos.with_name("less"), dirs_exist_ok=True)
    with pytest.raises(BadSetting, match="of every pair are the same"):
        resolved(*pairs)


def test_each_kind_of_slider_hides_what_it_does_not_use():
    def unused(*assignments):
        return unused_settings(build_settings(parse_assignments(assignments)), None).keys()

    some = {"slider.less", "slider.strengths", "data.trigger", "train.purpose", "adapter.rank"}
    pairs = "train.method=slider", "data.folders=[{path = 'a', before = 'b'}]"
    assert some & unused() == {"slider.less", "slider.strengths"}
    assert some & unused(*PROMPTS) == {"data.trigger", "train.purpose"}
    assert some & unused(*pairs) == {"slider.less", "train.purpose"}


@pytest.mark.parametrize("method", ["lora", "slider"])
def test_the_window_hides_the_logit_settings_that_a_sliders_noise_lacks(method):
    form = SettingsForm(values={"train.method": method})
    unused = Guidance.of(form, {}, family_spec("ideogram4"), None).unused
    assert ("noise.logit_std" in unused) == (method == "slider")


def test_a_slider_takes_a_loras_memory_and_the_time_of_its_further_passes():
    def planned(*assignments):
        same = "model.source=flux2-klein-4b", "adapter.rank=4", "train.steps=400"
        job, _ = resolve_sketch(parse_assignments([*same, *assignments]))
        memory, timing = expected_plan(job.settings, job.model, job.data, 24, 64)
        return memory.vram_gib, timing.pace(job.settings)

    (vram, lora), (same_vram, prompts) = planned(), planned(*PROMPTS)
    pairs_vram, pairs = planned("train.method=slider", "data.folders=[{path='a', before='b'}]")
    assert vram == same_vram == pairs_vram
    assert pairs.step == pytest.approx(2 * lora.step)
    assert 2.5 * lora.step < prompts.step < 4 * lora.step
    assert prompts.start - lora.start > 20 * lora.picture
