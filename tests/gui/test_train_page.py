"""The Train page in the real window, on Toyland."""

import pytest

from impasto.dataset.synthetic import paint_sunsets
from impasto.runs import history
from tests.support.model_files import write_comfyui
from tests.support.train_page import choose_model, field_below, type_below
from tests.support.variant_runs import TOYLAND
from tests.support.window_steps import PATIENCE

pytestmark = pytest.mark.slow


def test_pony_asks_for_the_users_file(open_window, remember, pictures, tiny_model, tmp_path):
    file = write_comfyui(tiny_model("sdxl"), tmp_path).rename(tmp_path / "ponyV6.safetensors")
    remember(pictures, {"device.backend": "cpu"})
    window = open_window()
    window.click("Train")
    choose_model(window, "pony")
    window.give_path(file)
    window.see(file.name)
    window.see("score_9, score_8_up.*", PATIENCE)


def test_what_is_typed_in_basics_is_what_the_run_holds(open_window, remember, pictures, tmp_path):
    paint_sunsets(tmp_path / "dawns", 6, ((64, 64),), seed=1)
    remember(pictures, {"model.source": TOYLAND, "device.backend": "cpu", "validation.pictures": 0})
    window = open_window()
    window.click("Train")
    start = window.see("Start training")
    window.click("Add a folder")
    window.give_path(tmp_path / "dawns")
    window.click("dawns")
    window.see("Repeats")
    window.type("6")
    window.press("Return")
    window.click("such as ohwx")
    window.type("ohwx")
    window.see("ohwx, .*on a sandy beach", PATIENCE)
    window.see("Automatic: a caption, a new scene, no trigger word.*")
    window.see("6 pictures . 6 repeats")
    assert [each.text for each in window.shown(r"\d+ %")] == ["25 %", "75 %"]
    automatic = [field_below(window, name).text for name in ("Rank", "Learning rate", "Resolution")]
    assert automatic == ["auto: 16", "auto: 0.0001", "auto: 1024"]
    assert window.shown("2 changes in Advanced")
    assert not window.shown("Motion")
    assert window.shown("Held-out pictures: 0")

    type_below(window, "Rank", "many")
    problems = window.until(lambda: window.shown("Rank cannot be 'many'.*"))
    assert 0 < problems[0].y - field_below(window, "Rank").y < 40
    assert window.see("Start training") == start
    type_below(window, "Rank", "6")
    type_below(window, "Learning rate", "3e-4")
    type_below(window, "Resolution", "64")
    type_below(window, "Steps", "7")
    type_below(window, "or epochs", "2")
    window.until(lambda: field_below(window, "Steps").text == "auto: 96", "steps", PATIENCE)
    window.click("Finest")
    window.click("ohwx, .*on a sandy beach")
    window.type("x")
    window.until(lambda: not window.shown("Edit these"), "the typing")
    window.press("BackSpace")
    window.click("Edit these")
    window.press("ctrl+a")
    window.type("[trigger] at sea --n fog\na toy --d 4")
    window.click("as the folder of pictures")
    window.type("mine")
    window.click("Start training")
    window.see("More", PATIENCE)

    (run,) = history.known_runs()
    settings = run.settings()
    train, data = settings.train, settings.data
    assert (train.steps, train.learning_rate, train.quality) == (96, 3e-4, "finest")
    assert (settings.adapter.rank, data.resolution, data.trigger) == (6, 64, "ohwx")
    assert settings.sample.prompts == ("[trigger] at sea --n fog", "a toy --d 4")
    assert ([each.repeats for each in data.folders], run.path.name) == ([1, 6], "mine")


def test_advanced_shows_what_applies_and_finds_it(open_window, remember, tmp_path):
    def keys():
        return [each.text for each in window.shown(r"[a-z]+\.\w+") if each.kind == "Label"]

    remember(values={"model.source": TOYLAND, "noise.shift": 3})
    window = open_window(HF_HOME=str(tmp_path / "hf"))
    window.click("Train")
    window.click("Advanced")
    first = ["model.source", "model.vae", "model.text_encoders", "model.is_base"]
    window.until(lambda: keys()[:4] == first)
    unused, middle = (
        "Not used by this run: .*Low-noise expert.*Prediction type.*",
        window.see("VAE"),
    )
    window.until(lambda: window.scroll(middle, 3) or window.shown(unused))
    assert keys()[-2:] == ["model.training_adapter", "model.loras"]
    window.click("Search every setting")
    window.type("lr")
    window.until(lambda: keys()[:1] == ["train.learning_rate"])
    absent = ".*Text encoder learning rate is not shown. It does not apply to Chroma.*"
    window.until(lambda: window.shown(absent) or window.scroll(middle, 3))
    window.click("LoRA network")
    window.see("Layers")
    window.until(lambda: window.shown("Browse…") or window.scroll(middle, 3))
    window.click("Browse…")
    (tmp_path / "old.safetensors").touch()
    window.give_path(tmp_path / "old.safetensors")
    window.see(str(tmp_path / "old.safetensors"))

    window.click("Basics")
    choose_model(window, "sdxl any medium", shown="model")
    window.see("Characters and styles.*Licence: CreativeML.*")
    window.click("Show")
    window.see("It does not apply to .*XL.*")
    assert keys() == ["model.source", "adapter.start", "noise.shift"]
    reset = window.shown("Reset")[-1]
    window.click_at(reset.x, reset.y)
    window.see("1 change in Advanced")
    window.click("Noise")
    window.see("Min-SNR gamma")
    assert "noise.shift" not in keys()
