import pytest

from impasto.dataset.examples.training_set import build_training_set
from impasto.gui.state.preferences import load_preferences
from impasto.settings.overrides import build_settings

pytestmark = pytest.mark.heavy


def test_more_options_reach_the_folder(open_window, remember, pictures):
    remember(pictures)
    window = open_window()
    window.click("Train")
    window.choose("Options", "More options for sunsets…")
    window.see("Repeats from the name")
    window.choose("as on the Train page", "yes")
    window.click("Save")
    window.until(lambda: load_preferences()[0].draft.folders[0].options == {"flip": "yes"})


def test_typed_caption_options_are_what_is_trained(open_window, remember, pictures):
    (pictures / "sunset-00000.txt").write_text("{red|blue} sky. f1.4. sea")
    remember(pictures, {"data.resolution": 64, "validation.pictures": 0})
    window = open_window()
    window.click("Train")
    window.choose("Options", "More options for sunsets…")
    typed = {"Loss weight": "0,5", "Caption prefix": "oil.", "Caption suffix": "view"}
    typed |= {"Tag dropout": "0.9", "Keep tags": "3", "Tag separator": ". "}
    over = window.see("Repeats from the name")
    for label, text in typed.items():
        window.until(lambda label=label: window.shown(label) or window.scroll(over, 2))
        if label != "Loss weight":
            # Bring the row clear of the dialog's lower edge.
            window.scroll(over, 1)
        place = window.see(label)
        window.click_at(place.x + 300, place.y)
        window.type(text)
    window.click("Save")
    window.until(lambda: load_preferences()[0].draft.folders[0].options)
    settings = build_settings(load_preferences()[0].draft.overrides())
    example = build_training_set(settings, 8).train[0]
    assert example.loss_weight == 0.5
    kept = "oil, {red|blue} sky, f1.4"
    assert set(example.captions) == {kept, f"{kept}, sea view"}
