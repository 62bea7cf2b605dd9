"""Pony, Illustrious and NoobAI: in the catalog, and as a user's own file."""

import shutil

import pytest
from safetensors.numpy import load_file, save_file

from impasto.captioning.instructions import form_for
from impasto.dataset.synthetic import paint_sunsets
from impasto.machine.model_list import listed_catalog
from impasto.models.habits import habits_of, with_quality_tags
from impasto.models.hub import download
from impasto.models.hub.storage import repository_name
from impasto.models.lookup import normalise_source
from impasto.models.specs import catalog_models, family_spec
from impasto.planning.resolve import resolve, resolve_recipe
from impasto_system.errors import Refused
from tests.support.model_files import write_comfyui

SCORES = "score_9, score_8_up, score_7_up, score_6_up, score_5_up, score_4_up, "


@pytest.mark.parametrize(
    ("name", "form", "guidance", "negative", "noise"),
    [
        ("sdxl", "phrases", 5, "", ("epsilon", False)),
        ("illustrious-0.1", "tags", 6, "worst quality", ("epsilon", False)),
        ("noobai-1.1", "tags", 5.5, "nsfw", ("epsilon", False)),
        ("noobai-vpred-1.0", "tags", 4.5, "nsfw", ("v", True)),
    ],
)
def test_a_catalog_model_has_its_habits_with_no_network(name, form, guidance, negative, noise):
    settings = resolve_recipe({"model": {"source": name}})[1]
    assert form_for(name) == form_for(catalog_models()[name].hub_id) == form
    assert settings.sample.guidance == guidance
    assert (settings.sample.negative or "").partition(",")[0] == negative
    assert (settings.model.prediction, settings.model.zero_terminal_snr) == noise


@pytest.mark.parametrize(
    ("source", "start"),
    [
        ("ponyDiffusionV6XL_v6StartWithThisOne.safetensors", "score_9, score_8_up, score_7_up"),
        ("someMixIllustrious_v14.safetensors", "masterpiece, best quality, fox"),
        ("illustriousNoobMix.safetensors", "masterpiece, best quality, newest"),
        ("models--Laxhar--noobai-XL-1.1/snapshots/0a1b", "masterpiece, best quality, newest"),
        ("pony/sd_xl_base_1.0.safetensors", "fox"),
        ("PonyTailsXL.safetensors", "fox"),
    ],
)
def test_a_model_goes_by_its_own_name(source, start):
    assert with_quality_tags("fox", habits_of(source, family_spec("sdxl"))).startswith(start)


def test_a_quality_tag_is_not_given_twice():
    habits = habits_of("illustrious", family_spec("sdxl"))
    assert with_quality_tags("fox, Masterpiece", habits) == "best quality, fox, Masterpiece"


@pytest.mark.heavy
def test_only_impastos_own_prompts_get_a_merges_tags(tiny_model, tmp_path):
    pictures = tmp_path / "pictures"
    paint_sunsets(pictures, 6, ((64, 64),))
    file = write_comfyui(tiny_model("sdxl"), tmp_path)
    # A file that Impasto wrote says how it was trained, whatever its name.
    save_file(load_file(file), file)
    data = {"folders": [{"path": str(pictures), "trigger": "ohwx"}], "resolution": 64}

    def settings(name, **sample):
        model = {"source": str(shutil.copy(file, tmp_path / f"{name}.safetensors"))}
        return resolve({"model": model, "data": data, "sample": sample}).settings

    plain, pony = settings("mix"), settings("mixPony_v2")
    assert list(pony.sample.prompts) == [SCORES + each for each in plain.sample.prompts]
    assert pony.sample.prompts[0] == pony.judge.subject_prompts[0]
    assert pony.sample.negative is None
    assert settings("mixPony_v2", every=0).sample.prompts[0].startswith(SCORES)
    own = settings("noobaiXLNAIXL_vPred10Version", prompts=["a fox"], negative="red")
    assert (*own.sample.prompts, own.sample.negative) == ("a fox", "red")
    assert (own.model.prediction, own.model.zero_terminal_snr) == ("v", True)


def test_pony_is_listed_and_asks_for_the_users_file():
    (pony,) = (each for each in listed_catalog() if each.matches("pony"))
    assert pony.needs_file
    with pytest.raises(Refused, match=r"does not download Pony.*civitai\.com"):
        normalise_source(pony.source)


def test_a_fine_tunes_encoder_does_not_stand_in_for_the_bases(monkeypatch, tmp_path):
    monkeypatch.setattr(download, "models_folder", lambda: tmp_path)
    places = [
        tmp_path / repository_name(catalog_models()[name].hub_id) / "snapshots/0/vae"
        for name in ("sdxl", "noobai-1.1")
    ]
    for place in places:
        place.mkdir(parents=True)
    assert download.cached_folders(family_spec("sdxl"), "vae") == places[:1]
