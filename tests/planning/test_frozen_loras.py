"""Choosing and checking training adapters, LoRAs to train on top of, and speed LoRAs."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from impasto.models.hub.storage import repository_name
from impasto.planning.footprint import training_gib
from impasto.planning.forecast import describe_workload
from impasto.planning.frozen_loras import FrozenLora, check_files, frozen_digests, frozen_loras
from impasto.planning.plan import Plan
from impasto.planning.resolve import check_new_model, resolve_recipe
from impasto.settings.overrides import BadSetting, parse_assignments
from impasto_system.progress import SILENT

Z_ADAPTER = "ostris/zimage_turbo_training_adapter/zimage_turbo_training_adapter_v2.safetensors"


@pytest.fixture(autouse=True)
def downloads(tmp_path, monkeypatch):
    """What was downloaded into an empty cache, from a hub that has two versions of one adapter."""
    fetched, name = [], Z_ADAPTER.rpartition("/")[2]

    def download(hub_id, choose, *_):
        repository = tmp_path / "hub" / repository_name(hub_id)
        for chosen in choose([name, name.replace("v2", "v1")]):
            write_lora(repository / "snapshots" / ("0" * 40) / chosen)
            fetched.append(f"{hub_id}/{chosen}")
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text("0" * 40)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("impasto.models.hub.pinned.download", download)
    return fetched


def recipe(*assignments):
    check_new_model(overrides := parse_assignments(assignments))
    return resolve_recipe(overrides)


def write_lora(path, rank=4, extra=()):
    layer, width = "diffusion_model.layers.0.attention.to_k", 3840
    shapes = {"lora_A.weight": (rank, width), "lora_B.weight": (width, rank), **dict(extra)}
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({f"{layer}.{k}": np.ones(shape, np.float16) for k, shape in shapes.items()}, path)
    return path


@pytest.mark.parametrize(
    ("name", "adapter", "steps"),
    [
        ("z-image-turbo", Z_ADAPTER, 8),
        ("https://huggingface.co/krea/Krea-2-Turbo", "ostris/krea2_turbo_training_adapter/", 8),
        ("black-forest-labs/FLUX.1-schnell", "ostris/FLUX.1-schnell-training-adapter/", 4),
    ],
)
def test_a_distilled_model_gets_its_adapter_and_its_samples_with_no_network(name, adapter, steps):
    _, settings = recipe(f"model.source={name}")
    assert settings.model.training_adapter.startswith(adapter)
    assert (settings.sample.steps, settings.sample.guidance) == (steps, 1)
    with pytest.raises(BadSetting, match=r"Without a training adapter.*Its base is"):
        recipe(f"model.source={name}", "model.training_adapter=none")


def test_a_base_model_gets_none_and_refuses_anothers():
    _, settings = recipe("model.source=z-image")
    assert (settings.model.training_adapter, settings.sample.steps) == (None, 28)
    for name in ("z-image", "krea2-turbo"):
        with pytest.raises(BadSetting, match="is for another model"):
            recipe(f"model.source={name}", f"model.training_adapter={Z_ADAPTER}")


@pytest.mark.parametrize("method", ["dora", "full"])
def test_a_method_that_cannot_hold_one_is_refused_with_the_base(method):
    with pytest.raises(BadSetting, match="Use lora, loha or lokr, or train on z-image"):
        recipe("model.source=z-image-turbo", f"train.method={method}")


def test_files_are_checked_before_the_run_starts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lora(tmp_path / "models" / "loras" / "[1] stÿle.safetensors")
    write_lora(tmp_path / "dora.safetensors", extra={"dora_scale": (1, 3840)})
    style = "model.loras=models/loras/[1] stÿle.safetensors"
    assert recipe("model.source=z-image", style)[1].model.loras[0].is_relative_to(tmp_path)
    for assignments, words in (
        (["model.training_adapter=models/loras/typo.safetensors"], "There is no file"),
        (["sample.speed_lora=typo.safetensors"], "There is no file"),
        (["model.loras=dora.safetensors"], "only a plain LoRA"),
        ([style, "model.lora_strengths=[1, 0.5]"], "one for each"),
        ([style, "model.source=flux1-dev"], "an adapter for Z-Image"),
    ):
        with pytest.raises(BadSetting, match=words):
            recipe("model.source=z-image", *assignments)


@pytest.mark.parametrize(("name", "steps"), [("Lightning-4steps-V1.0", 4), ("quick", 8)])
def test_a_speed_lora_brings_its_steps_and_no_cfg(tmp_path, name, steps):
    file = write_lora(tmp_path / f"{name}.safetensors")
    given = "model.source=z-image", f"sample.speed_lora={file}"
    sample = recipe(*given)[1].sample
    assert (sample.steps, sample.guidance) == (steps, 1)
    assert recipe(*given, "sample.steps=6")[1].sample.steps == 6


def test_the_plan_makes_room_for_them(tmp_path):
    def gib(*assignments):
        spec, settings = recipe(*assignments)
        plan = Plan(precision="bf16", attention="flash", recompute=1, graph=False)
        return training_gib(describe_workload(spec, settings), plan)

    base, file = gib("model.source=z-image"), write_lora(tmp_path / "style.safetensors", 64)
    on_top = gib("model.source=z-image", f"model.loras={file}")
    assert (on_top - base) * 2**30 == pytest.approx(2 * 64 * 3840 * 2)
    # The published file has 324 MiB.
    assert gib("model.source=z-image-turbo") - base == pytest.approx(324 / 1024, rel=0.05)


def test_an_adapter_is_downloaded_once(downloads):
    spec, settings = recipe("model.source=z-image-turbo")
    assert (frozen_digests(settings, spec), downloads) == ({}, [])
    for _ in range(2):
        check_files(FrozenLora("model.training_adapter", Z_ADAPTER), spec, SILENT)
    assert downloads == [Z_ADAPTER]
    assert [*frozen_digests(settings, spec)] == ["model.training_adapter"]
    with pytest.raises(BadSetting, match="has no file"):
        FrozenLora("model.training_adapter", Z_ADAPTER.replace("v2", "v9")).files(spec, SILENT)


@pytest.mark.parametrize(
    ("setting", "has_adapter"),
    [
        ("train.method=lora", True),
        ("train.method=dora", False),
        ("train.method=full", False),
        ("model.training_adapter=none", False),
    ],
)
def test_qwen_image_21_gets_its_adapter_wherever_one_can_be_held(setting, has_adapter):
    _, settings = recipe("model.source=qwen-image-2.1", setting)
    assert ("Fizgig" in (settings.model.training_adapter or "")) == has_adapter
    assert (settings.sample.steps, settings.sample.guidance) == (25, 1)


def test_a_stored_run_that_declined_its_adapter_does_not_get_it_later():
    _, settings = recipe("model.source=qwen-image-2.1", "model.training_adapter=none")
    _, again = resolve_recipe(settings.model_dump(exclude_none=True))
    assert (frozen_loras(again), again) == ([], settings)
