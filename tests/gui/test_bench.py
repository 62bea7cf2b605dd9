"""The Test page in the real window, on Toyland."""

import json
from pathlib import Path

import pytest
from PIL import Image

from impasto.machine.moving import move_folder
from impasto.models.tensors import read_header
from impasto.runs.checkpoints import kept_steps
from impasto.runs.processes import queue
from impasto_system.errors import Refused
from impasto_system.progress import SILENT
from tests.support.toyland_run import copy_of, scene_at
from tests.support.window.driver import PICTURE
from tests.support.window_steps import PATIENCE

pytestmark = pytest.mark.slow


@pytest.fixture
def run(toy, tmp_path):
    return copy_of(toy, tmp_path / "toy")


def type_below(window, label, text):
    place = window.see(label)
    window.click_at(place.x + 10, place.y + 30)
    window.press("ctrl+a", "BackSpace")
    window.type(text)


def pictures(window, count):
    left = window.see("Training photo").x - 100

    def in_grid():
        found = [each for each in window.shown(PICTURE) if each.x > left]
        return found if len(found) == count and window.shown("Generate") else None

    return window.until(in_grid, f"{count} pictures", PATIENCE)


def test_checkpoints_are_compared_kept_and_exported(open_window, remember, run, tmp_path):
    remember()
    window = open_window()
    window.click("Test")
    window.choose("Latest", "Step 2")
    window.right_click(window.see("a large toy on the left.*"))
    window.see("Paste")
    window.press("Escape")
    type_below(window, "Prompts", "[trigger], a toy --w 50")
    window.click("Generate")
    window.see(".*--w must be a multiple of.*")
    type_below(window, "Prompts", "[trigger], a large toy on the right with beach background --d 3")
    type_below(window, "Strengths", "strong")
    window.click("Generate")
    window.see(".*A strength cannot be 'strong'.*")
    type_below(window, "Strengths", "0.8")
    window.click("Generate")
    _photo, base, early, late = pictures(window, 4)
    side = early.x - base.x - 8
    for each in (base, early, late):
        window.until(lambda at=each: scene_at(window, at, side) == "right beach", "the scene")
    window.see("Step 2 · strength 0.8")
    window.see("ohwx, a large toy on the right with beach background · seed 3")
    (file,) = run.bench.glob("step-000002-*.png")
    with Image.open(file) as picture:
        assert "<lora:lora-step-000002:0.8>" in picture.info["parameters"]

    window.scroll(early, 1)
    keep = window.see("Keep")
    window.click("Prompts")
    window.click_at(keep.x, keep.y, pause=0)
    window.see("Kept")
    assert 2 in kept_steps(run)
    window.right_click(early)
    window.click("Publish step 2…")
    window.see("Publish your LoRA")
    window.see("Step 2")
    window.click("Next")
    window.see("Cover")
    cover = window.shown(PICTURE)[0]
    window.until(lambda: scene_at(window, cover, 120) == "right beach", "it as the cover")
    window.click("Cancel")
    window.scroll(early, 1)
    window.click("Export")
    window.click("Save as a file")
    window.give_path(lora := tmp_path / "early.safetensors")
    window.see("Your LoRA is exported.")
    assert read_header(lora).metadata["ss_steps"] == "2"

    window.choose("Add", "A LoRA file…")
    window.give_path(lora)
    window.click("Generate")
    window.see("Strength 0.8")
    *_, of_file = pictures(window, 5)
    window.click_at(of_file.x, of_file.y)
    window.see("Strength 0.8 · early")
    window.press("Left")
    window.see("Step 4 · strength 0.8 · toy")
    window.press("Escape")

    window.see("Unload the model")
    with pytest.raises(Refused, match="The test bench is using the cache folder"):
        move_folder("cache", tmp_path, SILENT)
    with queue.borrow_device("cpu", lambda _: window.see("Generate")):
        window.until(lambda: not window.shown("Unload the model"), "a free card")
        type_below(window, "Strengths", "0.5")
        window.click("Generate")
        window.see("Waiting for the card.*", PATIENCE)
        window.click("Stop")
        window.see("Generate")
    type_below(window, "Strengths", "0.8")
    window.close()
    window = open_window()
    pictures(window, 5)


def test_the_command_draws_each_step_at_each_strength(impasto, run):
    asked = ["--step", "2,4", "--strength", "0.5,1", "--prompt", "a [trigger] toy --w 128"]
    asked += ["--negative", "red", "--seed", "9", "--out", "pictures", "--json"]
    drawn = json.loads(impasto("sample", "toy", *asked, cwd=run.path).stdout)["pictures"]
    told = [(each["step"], each["strength"], each["prompt"], each["seed"]) for each in drawn]
    assert told == [(step, x, "a ohwx toy", 9) for step in (2, 4) for x in (0.5, 1)]
    assert {Path(each["photo"]).parent.name for each in drawn} == {"secret album"}
    images = [Image.open(each["file"]) for each in drawn]
    assert {image.size for image in images} == {(128, 64)}
    assert len({image.tobytes() for image in images}) == 4
    assert len(list((run.path / "pictures").iterdir())) == 4
    refused = impasto("sample", run.path, "--strength", "0,8", status=2)
    assert "decimal comma" in refused.stderr
