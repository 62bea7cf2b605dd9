"""Publishes a run and sends it to ComfyUI in the real window, on Toyland."""

import pytest
from PIL import Image

from impasto.models.tensors import read_header
from tests.support.toyland_run import copy_of, scene_at, scene_of
from tests.support.window.driver import PICTURE

pytestmark = pytest.mark.heavy


def retype(window, old, new):
    window.click(old)
    window.press("ctrl+a")
    window.type(new)


def test_publishing_and_sending_to_comfyui(open_window, remember, toy, tmp_path):
    (tmp_path / "loras").mkdir()
    remember(comfyui_folder=tmp_path / "loras")
    run = copy_of(toy, tmp_path / "secret-run")
    window = open_window()
    window.click("Runs")
    window.choose("More", "Publish…")
    window.choose(r"Step 4 \(latest\)", "Step 2")
    retype(window, "ohwx-chroma", "?")
    window.click("Next")
    window.see("The name has no letter or digit.*")
    retype(window, r"\?", "Moon")
    retype(window, "The name that you go by", "Ann")
    window.click("Next")
    window.see(".*forest background.*")
    window.click("Back")
    window.see("Ann")
    window.click("Next")

    window.click("Leave out")
    window.until(lambda: not window.shown(".*forest background.*"), "the prompt's removal")
    plain = window.shown(PICTURE)[2]
    window.until(lambda: scene_at(window, plain, 120) == "left white", "the third sample")
    window.click_at(plain.x, plain.y)
    window.click("Add a picture…")
    window.give_path(run.settings().data.folders[0].path / "00.png")
    window.see("00.png is one of your training photos.*")
    window.click("Share these prompts too")
    window.click("Make the folder")
    window.give_path(tmp_path)
    window.see("Your LoRA is ready to upload.")

    made = tmp_path / "Moon"
    shared = sorted(made.rglob("*.png"))
    assert list(map(scene_of, shared)) == ["left white", "left white", "right night"]
    (drawn,) = run.samples.glob("step-000002-a-large-*.png")
    assert Image.open(shared[0]).tobytes() == Image.open(drawn).tobytes()
    assert not [file for file in made.rglob("*.*") if b"secret" in file.read_bytes()]
    card = (made / "README.md").read_text()
    assert "ohwx, a large toy on the right with night background" in card
    assert "forest" not in card
    assert read_header(made / "Moon.safetensors").metadata["ss_steps"] == "2"
    window.choose("More", "Publish…")
    window.see("Ann")
    window.click("Cancel")

    window.click("Export")
    retype(window, "The run's name and the step", "cat")
    retype(window, "Optional, for ComfyUI.*", "../pets")
    window.press("Return")
    window.see("A subfolder is only for ComfyUI.*")
    window.click("Send to ComfyUI")
    window.see(".* cannot be a subfolder.*")
    retype(window, r"\.\./pets", "pets")
    window.click("Send to ComfyUI")
    window.see("Your LoRA is exported.")
    assert read_header(tmp_path / "loras/pets/cat.safetensors").metadata["ss_steps"] == "4"
