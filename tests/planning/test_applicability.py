"""What the window hides is what a run cannot use."""

import pytest

from impasto.models.specs import family_spec
from impasto.planning.applicability import unused_settings
from impasto.planning.resolve import resolve_recipe
from impasto.settings.overrides import BadSetting, build_settings, from_keys

TYPED = {
    "noise.shift": 3,
    "noise.logit_std": 2,
    "noise.min_snr_gamma": 5,
    "noise.debiased": True,
    "noise.pyramid_discount": 0.5,
    "noise.random_offset": True,
    "loss.huber_c": 0.2,
    "data.tag_dropout": 0.1,
    "data.frames": 9,
    "data.keep_tags": 2,
    "sample.guidance": 3,
    "train.expert_turn": 5,
    "train.text_learning_rate": 1e-5,
    "train.beta1": 0.5,
    "train.min_rate_ratio": 0.1,
    "train.guidance": 3.5,
    "model.clip_skip": 2,
    "train.ema": 0.9,
    "adapter.factor": 4,
    "embedding.tokens": 2,
    "model.image_to_video": True,
}


@pytest.mark.parametrize(
    ("model", "method"),
    [
        ("sdxl", "embedding"),
        ("sdxl", "lokr"),
        ("sd15", "lora"),
        ("flux1-dev", "full"),
        ("flux1-schnell", "lora"),
        ("wan2.2-t2v-a14b", "lora"),
        ("wan2.2-ti2v-5b", "lora"),
        ("ddpm-cifar10", "lora"),
    ],
)
def test_a_setting_is_unused_exactly_if_a_run_refuses_it(model, method):
    def is_refused(key):
        try:
            resolve_recipe(from_keys(given | {key: TYPED[key]}))
        except BadSetting as error:
            return error.key == key
        return False

    spec, given = family_spec(model), {"model.source": model, "train.method": method}
    unused = unused_settings(build_settings(spec.recipe, from_keys(given)), spec)
    assert TYPED.keys() & unused.keys() == set(filter(is_refused, TYPED))
    assert ("adapter.rank" in unused) == (method in ("embedding", "full"))


def test_a_model_files_settings_are_offered_only_with_a_file():
    def unused(source, family):
        return unused_settings(build_settings({"model": {"source": source}}), family_spec(family))

    assert "model.low_noise" not in unused("high.safetensors", "wan")
    assert "model.low_noise" in unused("pony.safetensors", "sdxl")
    assert "given as a file" in unused("wan2.2-t2v-a14b", "wan")["model.low_noise"]


@pytest.mark.parametrize(
    "data", [{"tag_dropout": 0.1}, {"folders": [{"path": "pictures", "shuffle_tags": True}]}]
)
def test_kept_tags_and_variants_go_with_tag_dropout_or_one_shuffled_folder(data):
    given = {"model": {"source": "sdxl"}, "data": data | {"keep_tags": 1, "tag_orders": 8}}
    spec, recipe = resolve_recipe(given)
    assert not {"data.keep_tags", "data.tag_orders"} & unused_settings(recipe, spec).keys()


def test_an_empty_range_of_timesteps_is_refused():
    given = {"model": {"source": "sdxl"}, "noise": {"min_timestep": 500, "max_timestep": 500}}
    with pytest.raises(BadSetting, match=r"lower than noise\.max_timestep"):
        resolve_recipe(given)
