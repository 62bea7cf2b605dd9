"""What the model picker and `impasto models` say of each model."""

import json
import shutil

import pytest

from impasto.machine.model_list import listed_catalog, listed_own, plan_fits
from impasto.models.inventory import take_inventory
from impasto.models.specs import catalog_models
from tests.support.model_files import write_hollow
from tests.support.variant_runs import TOYLAND


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("impasto.planning.forecast.free_ram_gib", lambda: 16)
    return tmp_path / "hub"


def test_the_fit_follows_the_card():
    small = plan_fits(["sd15", "flux1", "wan/t2v-a14b"], vram_gib=8)
    assert small["sd15"].headline == plan_fits(["flux1"], vram_gib=80)["flux1"].headline == "Fits"
    assert "block swap" in small["flux1"].headline
    assert small["wan/t2v-a14b"].verdict == "does_not_fit"
    assert plan_fits(["sd15"], {"memory_gib": 1}, 8)["sd15"].verdict == "does_not_fit"


def test_a_model_is_here_only_with_its_weights(cache):
    def chroma():
        return next(each for each in listed_catalog() if each.source == "chroma1-hd").whereabouts

    assert chroma() == "25.6 GiB download"
    repository = cache / f"models--{catalog_models()['chroma1-hd'].hub_id.replace('/', '--')}"
    snapshot = shutil.copytree(TOYLAND, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    assert chroma() == "On this computer"
    next(snapshot.glob("transformer/*.safetensors")).unlink()
    assert chroma() == "25.6 GiB download"


def test_the_terminal_lists_own_models_and_the_catalog(impasto, tmp_path):
    shapes = {"head.modulation": [1], "patch_embedding.weight": [1536, 16]}
    file = write_hollow(tmp_path / "models" / "mine.safetensors", shapes)
    (own,) = listed_own(take_inventory([file.parent]))
    assert (own.source, own.is_here, own.licence) == (str(file), False, "Base model: Apache-2.0")
    assert "UMT5" in own.whereabouts
    added = json.loads(impasto("models", "add", file.parent, "--json").stdout)["models"][0]
    assert (added["source"], added["download"]) == (own.source, own.download)
    said = " ".join(impasto("models", "list", "--vram", "24").stdout.split())
    sd15 = catalog_models()["sd15"]
    assert f"{sd15.good_for} Fits. 2.0 GiB download. Licence: {sd15.licence}" in said
