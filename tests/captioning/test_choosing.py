"""Which model writes the captions, and what it is asked."""

import shutil
import sys
from pathlib import Path

import pytest

from impasto.captioning import job as jobs
from impasto.captioning.choosing import best_offer, offers
from impasto.captioning.fitting import Fit, fits
from impasto.captioning.instructions import form_for, known_purposes
from impasto.captioning.models import known_models
from impasto.captioning.request import CaptionRequest
from impasto.captioning.routing import TORCH_GPU
from impasto.models import library
from impasto.models.hub.client import STAGE
from impasto.runs.processes.queue import Place
from impasto.settings.presets import purposes
from impasto_installers.engines import Engine
from impasto_system.errors import ImpastoError, Refused
from impasto_system.worker import WorkerFailed


@pytest.fixture(autouse=True)
def no_downloads(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture
def card(monkeypatch):
    engine = Engine(Path(sys.executable), "zluda", None, "card-0", "GPU")
    monkeypatch.setattr(jobs, "choose_engine", lambda *_: engine)
    monkeypatch.setattr(jobs, "usable_vram_gib", lambda _: 11)


@pytest.mark.parametrize(
    ("card_gib", "name", "fit"),
    [
        (6, "qwen3-vl-2b", Fit("int8")),
        (8, "qwen3-vl-4b", Fit("int8")),
        (12, "qwen3-vl-4b", Fit()),
        (16, "qwen3-vl-8b", Fit("int8")),
        (24, "qwen3-vl-8b", Fit()),
    ],
)
def test_the_default_is_the_best_that_fits_the_card(card_gib, name, fit):
    best = best_offer(offers(None), card_gib - 1)
    assert (best.name, fits(best.size, "bf16", card_gib - 1, 0)[0]) == (name, fit)
    assert best.download.endswith("GiB")


def test_a_model_that_is_too_large_is_swapped_if_there_is_ram():
    size = known_models("prose")["joycaption"].size
    assert fits(size, "bf16", 7, 16)[0] == Fit("nf4", 0.5)
    assert fits(size, "bf16", 7, 1) == []
    assert best_offer(offers(None), 3).name == "smolvlm-256m"


@pytest.mark.heavy
def test_an_encoder_on_disk_is_preferred_to_a_download(tiny_model):
    library.add_folder(tiny_model("krea2"))
    found = offers(str(tiny_model("qwen-image")))
    assert best_offer(found, 23).name == str(tiny_model("qwen-image"))
    best = best_offer(found, 7)
    assert (best.title, best.download) == ("Qwen3-VL 4B, from Krea 2", "")
    assert best_offer(found, 5).name == "qwen3-vl-2b"


def test_only_a_model_that_was_named_waits_for_a_card_that_is_training(card, monkeypatch):
    def planned(**options):
        plan = jobs.plan_job(CaptionRequest(folder=Path(), **options))
        return plan.offer.name, plan.offer.library, plan.cpu_because

    assert planned() == ("qwen3-vl-4b", "transformers", None)
    assert planned(cpu=True) == ("smolvlm-256m", "onnxruntime", "you asked for it")
    assert planned(library="onnxruntime") == ("smolvlm-256m", "onnxruntime", None)
    with pytest.raises(Refused, match="JoyCaption Beta One runs only on transformers"):
        planned(model="joycaption", library="onnxruntime")
    monkeypatch.setattr(jobs.queue, "places", lambda: [Place(None, "card-0", 0)])
    assert planned() == ("smolvlm-256m", "onnxruntime", "a run is training on the GPU")
    assert planned(model="joycaption") == ("joycaption", "transformers", None)


@pytest.mark.parametrize(
    ("model", "failure", "then"),
    [
        (
            None,
            ImpastoError("No kernel.", ""),
            ("smolvlm-256m", "Qwen3-VL 4B did not start on the card"),
        ),
        (None, WorkerFailed("It died.", 139), ("smolvlm-256m", f"{TORCH_GPU} crashed")),
        (
            "qwen3-vl-2b",
            ImpastoError("No kernel.", ""),
            ("qwen3-vl-2b", "Qwen3-VL 2B did not start on the card"),
        ),
        ("qwen3-vl-2b", Refused("It is pruned.", ""), None),
    ],
)
def test_a_card_that_fails_gives_way_to_the_cpu(card, monkeypatch, model, failure, then):
    retried = []

    def call_worker(job, plan):
        if plan.cpu_because:
            return retried.append((plan.offer.name, plan.cpu_because))
        job._recorder.loading(True)
        job._recorder.routed(TORCH_GPU)
        raise failure

    monkeypatch.setattr(jobs.Job, "_call_worker", call_worker)
    status = jobs.start_job(CaptionRequest(folder=Path(), model=model)).wait(60)
    assert (retried, status.outcome) == (([then], "finished") if then else ([], "failed"))


@pytest.mark.parametrize(("bytes_so_far", "outcome"), [(0, "finished"), (2**30, "failed")])
def test_the_default_gives_way_with_no_network_but_not_in_mid_download(
    card, monkeypatch, bytes_so_far, outcome
):
    def call_worker(job, plan):
        if not plan.offer.is_small:
            job._recorder.loading(True)
            job._recorder.progress(STAGE, bytes_so_far)
            raise ImpastoError("Could not download it.", "")

    monkeypatch.setattr(jobs.Job, "_call_worker", call_worker)
    status = jobs.start_job(CaptionRequest(folder=Path())).wait(60)
    assert status.outcome == outcome
    assert ("Could not download it." in status.notices) == (outcome == "finished")


def test_the_instruction_suits_the_purpose_and_the_base_model():
    def asked(base_model, is_small=False, **options):
        return CaptionRequest(folder=Path(), **options).asking(form_for(base_model), is_small)

    length, text = asked("flux1-dev", purpose="character")
    assert (length, "one paragraph" in text, "Do not describe the face" in text) == (
        "detailed",
        True,
        True,
    )
    length, text = asked("sd15")
    assert (length, "short phrases" in text, "Do not" in text) == ("short", True, False)
    assert asked("wan", is_small=True, purpose="style") == (
        "short",
        "Write a caption for this image.",
    )
    assert asked("wan", instruction=" Mine. ", length="short") == ("short", "Mine.")
    assert form_for("anima") == "tags"
    assert set(purposes()) <= set(known_purposes())


@pytest.mark.heavy
def test_an_anime_fine_tune_gets_tags(tiny_model, tmp_path):
    shutil.copytree(tiny_model("sdxl"), tmp_path / "Illustrious-XL")
    assert form_for(str(tmp_path / "Illustrious-XL")) == "tags"
    assert form_for(str(tiny_model("sdxl"))) == "phrases"
