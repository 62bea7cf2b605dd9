import pytest

from tests.support.fake_wheels import write_torch
from tests.support.window.driver import WINDOW_SCRIPTS

pytestmark = pytest.mark.heavy


def test_folder_of_wheels_and_menu_entry_are_offered(open_window, tmp_path):
    entry = tmp_path / "share/applications/impasto.desktop"
    write_torch(tmp_path / "stick", "2.13.0+cpu")
    script = WINDOW_SCRIPTS / "observed_radeon.py"
    window = open_window(script=script, XDG_DATA_HOME=str(tmp_path / "share"))
    window.see("Other choices")
    assert not entry.exists()
    window.click("Show Impasto in the applications menu")
    window.until(entry.exists)
    window.click("Show Impasto in the applications menu")
    window.until(lambda: not entry.exists())
    window.choose("Other choices", "Install from a folder.*")
    window.give_path(tmp_path / "stick")
    window.see(".*stick has no PyTorch .*rocm.* only torch-2.13.0.*")
    window.choose("Other choices", "CPU.*")
    window.see("Impasto installs from .*stick.*")
    window.choose("Other choices", "Download instead")
    window.see("Impasto downloads about.*")


def test_set_up_waits_for_the_cpp_runtime(open_window, home):
    (home / "System32").mkdir(parents=True)
    window = open_window(script=WINDOW_SCRIPTS / "observed_radeon.py")
    window.see("Install Microsoft's Visual C.. runtime from https://aka.ms/.*")
    window.click("Download ZLUDA.*")
    window.click("Set up")
    (home / "System32/msvcp140.dll").touch()
    window.click("Check again")
    window.until(lambda: not window.shown(".*Visual C.. runtime.*"))
    assert not (home / "attempts").exists()


@pytest.mark.slow
def test_a_set_up_is_followed_from_another_page(open_window, home):
    home.mkdir(exist_ok=True)
    (home / "hold").touch()
    window = open_window(script=WINDOW_SCRIPTS / "observed_radeon.py")
    window.click("Download ZLUDA.*")
    window.click("Set up")
    window.see("Installing: 50 %")
    window.click("Data")
    window.click("Setting up")
    window.see("Installing: 50 %")
    window.click("Data")
    window.see("Choose a folder")
    (home / "hold").unlink()
    window.see("The set-up has failed.")
    window.click("Show")
    window.see("The mirror did not answer.")
    window.until(lambda: not window.shown("Setting up"))
