"""What differs between desktops."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from impasto.gui import desktop
from impasto_system.errors import Refused
from tests.support.pictures import put


@pytest.mark.parametrize(
    ("system", "resources", "height", "scale"),
    [
        ("linux", "Xcursor.size:\t24\nXft.dpi:\t144\n", 1080, 1.5),
        ("linux", "Xft.dpi:\t96\n", 2160, 1),
        ("linux", "", 2160, 2),
        ("linux", "", 1440, 1),
        ("win32", "", 2160, 1.75),
    ],
)
def test_the_scale_is_the_desktops(monkeypatch, system, resources, height, scale):
    for name in ("GDK_SCALE", "QT_SCALE_FACTOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(desktop, "_x_resources", lambda: resources)
    screen = SimpleNamespace(winfo_screenheight=lambda: height, winfo_fpixels=lambda _: 168)
    assert desktop.desktop_scale(screen) == scale


@pytest.fixture
def opened(monkeypatch, tmp_path):
    calls = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(desktop, "start_child", lambda command, **_: calls.append(command))
    monkeypatch.setattr("os.startfile", lambda *words: calls.append([*words]), raising=False)
    return calls


@pytest.mark.parametrize(
    ("system", "before", "after"),
    [("linux", ["xdg-open"], []), ("darwin", ["open", "-R"], []), ("win32", [], ["explore"])],
)
def test_a_folder_is_only_shown(opened, monkeypatch, tmp_path, system, before, after):
    monkeypatch.setattr(sys, "platform", system)
    desktop.show_folder(Path("-a $(b).app"))
    assert opened == [[*before, tmp_path / "-a $(b).app", *after]]


@pytest.mark.parametrize("name", ["a.bat", "a.mp4.exe", "a.desktop", "a"])
def test_a_program_is_not_played_as_a_clip(opened, tmp_path, name):
    with pytest.raises(Refused, match="not a sample"):
        desktop.play_clip(put(tmp_path / name, b""))
    assert opened == []
