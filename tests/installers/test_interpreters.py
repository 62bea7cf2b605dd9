import platform
import runpy
import sys
from pathlib import Path

import pytest

from impasto_installers import interpreters, launcher
from impasto_system.errors import ImpastoError
from tests.support.checkout import ROOT

pytestmark = pytest.mark.heavy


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
    monkeypatch.setattr(interpreters, "_SYSTEM_PYTHON", Path(sys.executable))
    assert advice in interpreters.how_to_install_tk()


def test_python_that_is_too_old_is_named_with_those_that_will_do(monkeypatch, capsys):
    main = runpy.run_path(ROOT / "installers/bootstrap.py")["main"]
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 9, 18))
        status = main()
    assert status == 1
    assert "needs Python 3.11 or later, and this is 3.9.18" in capsys.readouterr().err


def test_tk_advice_passes_over_a_system_python_that_is_too_old(monkeypatch):
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"ID": "debian"})
    monkeypatch.setattr(interpreters, "succeeds", lambda *_: True)
    assert "python3.11-tk" in interpreters.how_to_install_tk()


@pytest.mark.skipif(sys.platform != "linux", reason="Tk has smooth fonts everywhere else")
@pytest.mark.parametrize(
    ("smooth", "online", "started", "said"),
    [
        ([".venv"], True, ".venv", ""),
        ([], True, ".venv", "then start again"),
        (["system"], True, ".venv-window", ""),
        (["system"], False, ".venv", "without smooth fonts"),
    ],
)
def test_window_has_smooth_fonts_or_the_user_is_told(
    tmp_path, monkeypatch, capsys, smooth, online, started, said
):
    def prepare(root, environment, install):
        if not online and environment.name != ".venv":
            raise ImpastoError("No network.", "Connect.")
        return environment

    monkeypatch.setenv("DISPLAY", ":0")
    monkeypatch.setenv("IMPASTO_COMMAND", "")
    monkeypatch.setattr(interpreters, "has_smooth_fonts", lambda python: python.name in smooth)
    monkeypatch.setattr(interpreters, "python_for_window", lambda: Path("system"))
    monkeypatch.setattr(interpreters, "succeeds", lambda *_: True)
    monkeypatch.setattr(launcher, "_prepare", prepare)
    monkeypatch.setattr(launcher, "_become", lambda command: Path(command[0]).name)
    assert launcher.launch(tmp_path, []) == started
    message = capsys.readouterr().err
    assert said in message if said else message == ""
