import pytest

from impasto.gui.state.preferences import load_preferences
from impasto.models.library import library_folders
from tests.support.model_files import write_hollow
from tests.support.window.driver import WINDOW_SCRIPTS

pytestmark = pytest.mark.heavy


def test_a_folder_is_added_and_its_model_is_chosen(open_window, remember, tmp_path):
    shapes = {"head.modulation": [1], "patch_embedding.weight": [1536, 16]}
    file = write_hollow(tmp_path / "models" / "diffusion_models" / "mine.safetensors", shapes)
    file.with_name("page.safetensors").write_text("<html></html>")
    remember()
    window = open_window(HF_HOME=str(tmp_path / "hf"))
    window.click("Train")
    window.click("Choose a model")
    window.choose("My folders", "Add ComfyUI's or another folder of models…")
    window.give_path(tmp_path / "models")
    window.see("1 model found. 1 file cannot be trained.", 60)
    window.see("5.2 GiB download.*CircleStone.*")
    window.see("On the CPU|Fits.+|Does not fit", 120)
    window.choose("My folders", "Why 1 file cannot be trained…")
    window.see(".*page.safetensors.It is a web page.*")
    window.click("Close")
    window.click("On this computer")
    window.see("Downloads .*UMT5.*")
    assert not window.shown("Anima.*")
    window.double_click("Your own Wan 2.1 T2V 1.3B.")
    window.until(lambda: load_preferences()[0].draft.get("model.source") == str(file))
    window.click("mine.safetensors")
    window.choose("My folders", "Forget .*/models")
    window.see("No model of your own was found.", 60)
    assert (library_folders(), file.exists()) == ([], True)


def test_cards_that_can_work_together_are_ticked_together(open_window, remember):
    remember()
    window = open_window(script=WINDOW_SCRIPTS / "observed_cards.py")
    window.click("Train")
    method = window.see("Method")
    window.until(lambda: window.scroll(method, 10) or window.shown("GPUs"), "row of GPUs")
    for card, values in (
        ("0: RTX 4090, 24 GiB", {"device.gpu": "0"}),
        ("1: RTX 3090.*", {"device.gpus": "0\n1"}),
        ("2: Radeon.*", {"device.gpu": "2"}),
    ):
        window.click(card)
        window.until(lambda values=values: load_preferences()[0].draft.values == values)


def test_a_folders_caption_files_are_named_and_then_edited(open_window, remember, pictures):
    for file in pictures.glob("*.txt"):
        file.rename(file.with_suffix(".tags"))
    remember(pictures)
    window = open_window()
    window.click("Train")
    window.choose("Options", "Options for sunsets…")
    window.click(r"\.txt, or .*")
    window.type("tags")
    window.click("Save")
    window.click("Data")
    window.see("No caption  0", 60)
    window.choose("Captions", "Add a tag…")
    window.see("Cancel")
    window.type("sea")
    window.press("Return")
    window.see(".*changed 12 captions.*", 60)
    assert not list(pictures.glob("*.txt"))
    assert all(file.read_text().endswith(", sea\n") for file in pictures.glob("*.tags"))
