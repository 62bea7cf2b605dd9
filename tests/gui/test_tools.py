"""The Tools page, and strengths by block on the Test page, in the real window."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from benchmarks.toyland.trial import MODEL
from impasto.adapters.reading import read_adapter
from impasto.models.tensors import read_header
from tests.support.loras import write_lora
from tests.support.toyland_run import copy_of
from tests.support.window.driver import PICTURE
from tests.support.window_steps import PATIENCE

pytestmark = pytest.mark.slow


def type_at(window, place, text):
    window.click_at(place.x, place.y)
    window.press("ctrl+a", "BackSpace")
    window.type(text)


def choose_file(window, button, path, item="A LoRA file…"):
    window.choose(button, item)
    window.give_path(path)


def write(window, verb, path):
    window.click(f"{verb}…")
    window.give_path(path)
    window.until(lambda: window.shown(path.name) and window.shown("Open folder"), path, PATIENCE)
    return read_header(path).metadata.get("modelspec.description")


def test_a_run_is_shrunk_combined_and_weighted_by_block(open_window, remember, toy, tmp_path):
    copy_of(toy, tmp_path / "toy")
    remember()
    window = open_window()
    window.click("Runs")
    window.choose("More", "Shrink or combine…")
    window.see("Chroma.*LoRA of rank 4.*step 4")
    type_at(window, window.see("2"), "4")
    window.click("Shrink…")
    window.see("It has rank 4 already.*")
    type_at(window, window.see("4"), "1")
    told = write(window, "Shrink", small := tmp_path / "small.safetensors")
    assert told.startswith("Shrunk from rank 4 to 1")
    window.see(r"Rank 1, .* It keeps [\d.]+ % of the change.*")
    window.see("The likeness may not be kept.*")

    window.click("Combine")
    window.click("Combine…")
    window.see("There is nothing to combine.*")
    choose_file(window, "Choose a LoRA", small)
    window.see("Chroma.*LoRA of rank 1.*")
    type_at(window, window.shown("1")[1], "0.5")
    told = write(window, "Combine", both := tmp_path / "both.safetensors")
    assert told == "Combined from 2 LoRAs, with the weights 1, 0.5."
    assert read_adapter(both).rank == 5

    window.click("Test")
    step = window.see("Latest")
    window.click_at(step.x + 88, step.y)
    left = window.see("single")
    window.drag([(left.x - 10, left.y - 14), (left.x + 140, left.y - 14)])
    type_at(window, window.see("single.0-1=0"), "single.9=0")
    window.click("Apply")
    window.see("The adapter has no block single.9.*")
    type_at(window, window.see("single.9=0"), "single=0 double.1=0.5")
    window.click("Apply")
    window.click("Generate")
    column = window.see("Step 4 · strength 1 · .*")
    window.until(lambda: window.shown("Unload the model"), "the pictures", PATIENCE)
    window.right_click(
        window.until(lambda: [p for p in window.shown(PICTURE) if p.y > column.y])[2]
    )
    told = write(window, "Save at these strengths", saved := tmp_path / "saved.safetensors")
    assert told == "Strengths by block: double.1=0.5, single=0."
    assert not any("single" in key for key in load_file(saved))
    window.click("Try it")
    window.see("saved")


def test_any_file_is_converted_merged_and_extracted(open_window, remember, tmp_path):
    write_lora(MODEL, theirs := tmp_path / "theirs.safetensors", layers="to_q")
    diff = {"diffusion_model.proj_out.diff_b": np.ones(16, "f4")}
    save_file(load_file(theirs) | diff, theirs)
    remember()
    window = open_window()
    window.click("Tools")
    window.click("Convert")
    choose_file(window, "Choose a LoRA", MODEL.with_name("judge.safetensors"))
    window.see(".*is not an adapter.*")
    window.click("Convert…")
    window.see("judge cannot be used.*")
    choose_file(window, "judge", theirs)
    window.choose("Any that fits", "Chroma.*")
    window.click("Leave out its diff tensors.*")
    told = write(window, "Convert", ours := tmp_path / "ours.safetensors")
    assert told == "Its diff tensors were left out."

    window.click("Merge")
    choose_file(window, "Choose a LoRA", ours)
    choose_file(window, "Choose the model", MODEL, "A folder on this computer…")
    write(window, "Merge", tmp_path / "merged.safetensors")
    window.see("6 layers merged into Chroma.*")

    tuned = shutil.copytree(MODEL, tmp_path / "tuned")
    weights = load_file(file := tuned / "transformer" / "diffusion_pytorch_model.safetensors")
    weights["transformer_blocks.0.attn.to_q.weight"][:2] += 1
    save_file(weights, file)
    window.click("Extract")
    choose_file(window, "Choose the fine-tune", tuned, "A folder on this computer…")
    choose_file(window, "Choose the base model", MODEL, "A folder on this computer…")
    window.click("Extract…")
    window.give_path(cancelled := tmp_path / "cancelled.safetensors")
    window.see("Starting…")
    window.click("Cancel")
    write(window, "Extract", again := tmp_path / "again.safetensors")
    window.see("Rank 32, .* It keeps 100 % of the difference between the models.")
    assert (len(read_adapter(again).layers), cancelled.exists()) == (1, False)
