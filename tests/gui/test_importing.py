from pathlib import Path

import pytest

from impasto.gui.state.preferences import load_preferences

pytestmark = pytest.mark.heavy

FOREIGN = Path(__file__).parents[1] / "importers" / "foreign"


def test_another_trainers_config_fills_the_train_page(open_window, remember):
    remember()
    window = open_window()
    window.click("Train")
    window.click("Import…")
    window.give_path(FOREIGN / "ai-toolkit.yaml")
    window.see("Settings from ai-toolkit")
    window.see("datasets.1..folder_path .* Not found on this machine.*")
    window.click("Use these settings")
    window.see("The settings were replaced.")
    window.until(lambda: load_preferences()[0].draft.get("adapter.rank") == "32")
