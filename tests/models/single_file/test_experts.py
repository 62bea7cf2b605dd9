"""Wan 2.2's experts: finding a pair of files, and training one alone."""

import json
import shutil

import pytest

from impasto.models.hub.download import wanted_files
from impasto.models.inventory import take_inventory
from impasto.models.lookup import sketch_model
from impasto.models.specs import family_spec
from impasto.settings.overrides import BadSetting
from impasto.settings.schema import ModelSettings
from impasto_system.errors import Refused
from tests.support.hollow_models import (
    describe,
    offline,  # noqa: F401
    wan,
)

EXPERTS = {"high_noise": "transformer", "low_noise": "transformer_2"}


@pytest.mark.parametrize(("expert", "component"), EXPERTS.items())
def test_a_folder_needs_only_the_chosen_expert(tiny_model, tmp_path, expert, component):
    folder = shutil.copytree(tiny_model("wan/i2v-a14b"), tmp_path / "model")
    names = [file.relative_to(folder).as_posix() for file in folder.rglob("*.*")]
    index = folder / "model_index.json"
    index.write_text(index.read_text().replace("_impasto_variant", "_unread"))
    (other,) = set(EXPERTS.values()) - {component}
    shutil.rmtree(folder / other)
    with pytest.raises(Refused, match="no complete set of weights"):
        describe(folder)
    model = describe(folder, expert=expert)
    assert model.spec.full_name == "wan/i2v-a14b"
    assert model.spec.components.denoiser == component
    assert model.spec.components.experts == {expert: component}
    assert family_spec(model.spec.full_name).components.experts == EXPERTS
    wanted = {name.partition("/")[0] for name in wanted_files(model, names)}
    assert wanted & set(EXPERTS.values()) == {component}


def test_a_catalog_model_is_sketched_with_one_expert_if_it_has_any():
    settings = ModelSettings(expert="low_noise")
    assert sketch_model("wan2.2-t2v-a14b", settings).spec.components.denoiser == "transformer_2"
    with pytest.raises(BadSetting, match="has no experts"):
        sketch_model("sdxl", settings)


@pytest.mark.parametrize("channels", [16, 36])
def test_a_lone_file_is_the_expert_that_its_name_or_the_setting_says(hollow, channels):
    low, unnamed = (hollow(name, wan(5120, channels)) for name in ("fox_low", "fox_LowVRAM"))
    with pytest.raises(BadSetting, match=r"set model\.expert to low_noise\."):
        describe(low)
    with pytest.raises(BadSetting, match="but its name says low"):
        describe(low, expert="high_noise")
    for file, expert in ((low, "low_noise"), (unnamed, "low_noise"), (unnamed, "high_noise")):
        model = describe(file, expert=expert)
        assert {name: part.place for name, part in model.parts.items()} == {EXPERTS[expert]: file}
    assert describe(unnamed, low_noise=low, expert="low_noise").parts["transformer_2"].place == low


@pytest.mark.parametrize(("name", "width"), [("fox", 1536), ("wan2.1_t2v_14B_fp16", 5120)])
def test_a_whole_models_file_has_no_expert(hollow, name, width):
    with pytest.raises(BadSetting, match="has no experts"):
        describe(hollow(name, wan(width, 16)), expert="low_noise")


def test_a_pair_may_differ_in_punctuation(hollow):
    names = (
        "Wan2_2-T2V-A14B_HIGH_fp8_e4m3fn_scaled_KJ",
        "Wan2_2-T2V-A14B-LOW_fp8_e4m3fn_scaled_KJ",
    )
    files = [hollow(name, wan(5120, 16)) for name in names]
    for file in files:
        assert [part.place for part in describe(file).parts.values()] == files


def test_a_lone_expert_is_listed_with_its_remedy_and_can_be_shown(impasto, hollow, tmp_path):
    low = hollow("fox_low", wan(5120, 16))
    (entry,) = take_inventory([tmp_path])
    assert "set model.expert to low_noise" in entry.title
    shown = json.loads(impasto("models", "show", low, "--expert", "low_noise", "--json").stdout)
    assert shown["parts"] == {"transformer_2": str(low)}
