"""A zip, the list of captions, tag completion, losses and outliers in the real window."""

import shutil

import pytest
from PIL import Image

from impasto.planning.resolve import resolve
from tests.support.losses import record_losses
from tests.support.window_steps import PATIENCE

pytestmark = pytest.mark.slow
LONG = "a long story, " + " ".join(f"word{number}" for number in range(90))


def test_a_zip_is_proofread_from_its_worst_picture(open_window, remember, pictures, overrides):
    files = sorted(pictures.glob("*.png"))
    for number, file in enumerate(files):
        text = {0: "red sky, silver_hair, silk scarf", 1: LONG}.get(number, f"view {number}")
        file.with_suffix(".txt").write_text(text)
    archive = shutil.make_archive(pictures, "zip", pictures)
    record_losses(pictures.with_name("first"), resolve(overrides).settings, {files[9].name: 2})
    shutil.rmtree(pictures)
    remember()
    window = open_window()
    window.click("Data")
    window.click("Open a zip")
    window.give_path(archive)
    window.see("12 pictures in sunsets")

    def caption(number):
        return files[number].with_suffix(".txt").read_text().strip()

    window.choose("View", "List with captions")
    window.see(LONG)
    window.click("view 2")
    window.press("End")
    window.type(", sil")
    window.see("silver_hair")
    window.press("Down", "Return")
    window.type(", sca")
    window.click("silk scarf")
    window.type(", red")
    window.see("red sky")
    window.press("Tab")
    window.type(", vi")
    window.press("Return")
    window.type(" again")
    window.press("Return")
    window.until(lambda: caption(3) == "view 3 again", "the second caption")
    assert caption(2) == "view 2, silver_hair, silk scarf, red sky, vi"
    window.scroll(window.see("view 3 again"), 40)
    window.see("view 11")

    window.choose("View", "Highest loss first")
    window.see(r".*Loss 1\.\d\d in the run first, where 1 is usual.")
    window.type(" mended")
    window.press("Down")
    window.until(lambda: caption(9) == "view 9 mended", "the worst picture's caption")
    window.close()

    window = open_window()
    window.until(lambda: window.shown(r"Loss \d.\d\d") and window.shown("view 9 mended"), "a list")
    window.choose("View", "Medium thumbnails")
    window.until(lambda: len(window.shown(r"Loss \d.\d\d")) == 12, "the grid's losses")


@pytest.mark.heavy
def test_health_finds_the_stranger_and_remembers_it(open_window, remember, tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    shape = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
    Dinov2Model(Dinov2Config(**shape)).save_pretrained(model := tmp_path / "dino")
    (folder := tmp_path / "data").mkdir()
    for number in range(10):
        picture = Image.new("RGB", (64, 64), "grey")
        picture.paste("blue" if number == 6 else "red", (4 * number, 16, 4 * number + 24, 48))
        picture.save(folder / f"{number}.png")
    remember(folder, {"judge.model": model, "device.backend": "cpu"})
    window = open_window()
    window.click(r"Health +\d")
    window.click("Find pictures that do not belong")
    window.see("Stop looking")
    window.see("1 picture unlike the others.", PATIENCE)
    window.close()

    shutil.rmtree(model)
    window = open_window()
    window.click(r"Health +\d")
    window.click("1 picture unlike the others.")
    window.click("Picture")
    window.see("6.png")
    window.click("Leave out")
    window.click(r"Health +\d")
    window.see("No picture stands out from the others.")
    assert not window.shown(".* unlike the others.")
