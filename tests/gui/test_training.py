"""The real window and the real engine, with real clicks and keys."""

import time

import numpy
import psutil
import pytest
import safetensors.numpy

from impasto.models.hub.token import store_token
from impasto.runs import history
from impasto.runs.processes import queue
from impasto.runs.state import read_state
from tests.support.train_page import choose_other_model
from tests.support.window.driver import PICTURE
from tests.support.window_steps import PATIENCE, QUICK, set_advanced

pytestmark = pytest.mark.slow


def test_from_a_folder_to_an_exported_lora(open_window, remember, pictures, model, home, tmp_path):
    store_token("hf_made_up_for_a_test")
    remember(values=QUICK | {"save.every": 10, "sample.every": 50_000})
    window = open_window()
    window.click("Choose a folder")
    window.give_path(pictures)
    window.see("12 pictures in sunsets")
    window.press("Right", "Return", "ctrl+a")
    window.type("a red sky")
    window.press("Return")
    window.see("sunset-00002.png")
    assert (pictures / "sunset-00001.txt").read_text() == "a red sky\n"

    window.click("Next: Train")
    choose_other_model(window, "A folder on this computer…")
    window.give_path(model)
    window.click("Object")
    window.click("such as ohwx")
    window.type("ohwx")
    set_advanced(window, "train.steps", "100000")
    window.see("100,000")
    window.see("With loading and samples. A rough guess.*")
    window.click("Start training")
    window.see("Before training", PATIENCE)
    window.see(r"step [1-9]\d+ of 100,000 .* left .*")
    assert not window.shown("Appears with the first steps.")
    window.see("Learns from")
    window.until(lambda: len(window.shown(PICTURE)) >= 5, "a run, 2 charts and 2 samples")
    (run,) = history.known_runs()
    assert (run.settings().data.trigger, run.settings().adapter.rank) == ("ohwx", 4)

    window.choose("More", "Sample now")
    window.see(r"Step [1-9]\d*")
    window.click("Pause")
    window.see("Resume")
    paused_at = read_state(run).step
    assert read_state(run).status == "paused"
    assert not {"torch", "diffusers"} & set(window.ask("facts")["modules"])
    window.close()

    window = open_window()
    window.click("Runs")
    window.choose("More", "Train longer…")
    window.see("It has 100000 steps.*")
    window.type("20")
    window.press("Return")
    window.see("It has 100000 steps already.*")
    window.click("Cancel")
    window.click("Resume")
    window.see("Pause")
    window.close()
    window = open_window()
    window.until(lambda: read_state(run).step > paused_at + 10, "more steps", PATIENCE)
    window.click("Stop")
    window.click("Stop it")
    window.see("Resume")

    loras = tmp_path / "ComfyUI" / "models" / "loras"
    loras.mkdir(parents=True)
    window.click("Export")
    window.click("Send to ComfyUI")
    window.give_path(tmp_path / "ComfyUI")
    window.see("Your LoRA is exported.")
    (exported,) = loras.iterdir()
    assert exported.name == f"sunsets-step-{read_state(run).step:06}.safetensors"
    weights = safetensors.numpy.load_file(exported)
    assert any(tensor.any() for name, tensor in weights.items() if "lora_B" in name)

    exported.write_bytes(b"the user's own")
    window.click("Export")
    window.click("Send to ComfyUI")
    window.see("Replace that LoRA\\?")
    window.click("Cancel")
    window.click("Samples")
    window.until(lambda: not window.shown("Training loss"))
    window.click_at(*window.shown(PICTURE)[-1][1:3])
    window.see("Scroll to zoom.")
    window.scroll(window.see(PICTURE), -3)
    window.see(r"Zoom 195 %.*")
    window.see(r"Step 0 \(before training\)")
    window.click("Close")
    assert exported.read_bytes() == b"the user's own"

    window.choose("More", "Duplicate")
    window.see(r".* From your earlier runs.*")
    files = {p for top in (home, run.path, loras) for p in top.rglob("*") if p.is_file()}
    assert run.config in files
    assert [p.name for p in files if b"hf_made" in p.read_bytes()] == ["huggingface-token.json"]


def test_the_queue_and_a_killed_engine(open_window, remember, pictures, model):
    remember(pictures, QUICK | {"model.source": model, "train.steps": 100_000})
    window = open_window()
    for name in ("sunsets", "sunsets-2", "sunsets-3"):
        window.click("Train")
        window.click("Start training")
        window.see("More")
        window.until(lambda name=name: name in [p.run.path.name for p in queue.places()])
    window.click("Move up")
    window.until(lambda: queue.places()[1].run.path.name == "sunsets-3")
    window.see("Move down")  # The buttons shift as it appears, and a click could miss.
    for name in ("sunsets-3", "sunsets-2"):
        row = next(each for each in window.shown(name) if each.kind == "Canvas")
        window.click_at(row.x, row.y)
        window.click("Take out of the queue")
        window.see("Resume", PATIENCE)  # The next in line is busy importing PyTorch.
        window.until(lambda name=name: name not in [p.run.path.name for p in queue.places()])

    (place,) = queue.places()
    window.click("sunsets")
    window.see(r"step [1-9]\d* of 100,000.*", PATIENCE)
    window.until(lambda: read_state(place.run).samples, "the first samples", PATIENCE)
    psutil.Process(read_state(place.run).started.pid).kill()
    killed = time.monotonic()
    window.see("The engine ended unexpectedly with exit code -9.*")
    assert time.monotonic() - killed < 5
    assert window.shown("Failed")
    assert window.shown("--- Engine exited with code -9")
    assert window.shown("Resume")
    assert not window.shown(".*`impasto.*")

    window.click("Samples")
    window.until(lambda: not window.shown("Training loss"))
    window.click_at(*window.shown(PICTURE)[-1][1:3])
    window.see("Scroll to zoom.")
    window.click("Train")
    window.click("Start training")
    window.see("More")
    assert not window.shown("Scroll to zoom.")


def test_a_model_file_is_chosen_and_its_fault_is_shown(open_window, remember, pictures, tmp_path):
    path = tmp_path / "style.safetensors"
    safetensors.numpy.save_file({"lora_unet_x.alpha": numpy.ones(1)}, path)
    remember(pictures)
    window = open_window()
    window.click("Next: Train")
    choose_other_model(window, "A file on this computer…")
    window.give_path(path)
    window.see(".*is a LoRA, not a model.*")
