import platform
import sys

import pytest

from impasto_installers import interpreters


@pytest.mark.skipif(sys.platform != "linux", reason="Tk has smooth fonts everywhere else")
def test_window_gets_the_python_whose_tk_has_smooth_fonts(tmp_path, monkeypatch):
    smooth = tmp_path / "python3.13"
    smooth.touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(interpreters, "has_smooth_fonts", lambda python: python == smooth)
    assert interpreters.python_for_window() == smooth
    smooth.unlink()
    assert interpreters.python_for_window() == interpreters.base_python()


@pytest.mark.parametrize(
    ("release", "advice"),
    [
        ({"ID": "linuxmint", "ID_LIKE": "ubuntu debian"}, "apt install python3-tk"),
        ({"ID": "fedora"}, "dnf install python3-tkinter"),
        ({"ID": "nixos"}, "your system's Tk package"),
    ],
)
def test_tk_advice_names_this_systems_package(monkeypatch, release, advice):
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: release)
    assert advice in interpreters.how_to_install_tk()
