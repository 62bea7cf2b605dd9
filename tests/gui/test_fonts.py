"""An open window has its fonts mapped, and dies if a second one writes into them."""

import os
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(sys.platform != "linux", reason="Only there are fonts copied."),
]


@pytest.fixture
def fonts(tmp_path):
    return tmp_path / ".fonts"


@pytest.fixture
def start(tmp_path):
    def load_the_window():
        code = "import shutil; c = shutil.copy; import impasto.gui.window; assert shutil.copy is c"
        result = subprocess.run(
            [sys.executable, "-c", code],
            env=os.environ | {"HOME": str(tmp_path)},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        return result.stderr

    return load_the_window


def test_a_second_window_leaves_the_fonts_alone(start, fonts):
    assert start() == ""
    installed = list(fonts.iterdir())
    assert {"Roboto-Regular.ttf", "Roboto-Medium.ttf"} <= {font.name for font in installed}
    for font in installed:
        os.utime(font, (1, 1))
    assert start() == ""
    assert {font.stat().st_mtime for font in fonts.iterdir()} == {1}


def test_another_version_of_a_font_stays_whole_for_whoever_has_it_open(start, fonts):
    fonts.mkdir()
    (font := fonts / "Roboto-Regular.ttf").write_bytes(b"older")
    with font.open("rb") as held:
        start()
        assert held.read() == b"older"
    assert font.read_bytes().startswith(b"\0\1\0\0")


def test_it_starts_where_fonts_cannot_be_written(start, fonts):
    fonts.write_text("no folder")
    assert "FontManager error" in start()
    assert fonts.read_text() == "no folder"
