import pytest

from impasto.gui.state.preferences import load_preferences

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
