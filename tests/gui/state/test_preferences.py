"""What the window remembers between its launches."""

import json

import pytest

from impasto.gui.state import preferences
from impasto_system.files import WriteFailed


@pytest.mark.parametrize(
    "content",
    [b"", b'{"format": 1, "the', b"[]", b"\xff", b'{"format": 1, "theme": 3}', b'{"format": 2}'],
)
def test_bad_preferences_are_kept_aside_and_the_defaults_loaded(content, home):
    preferences.save_preferences(preferences.Preferences(theme="light"))
    preferences.preferences_file().write_bytes(content)
    loaded, problem = preferences.load_preferences()
    (aside,) = home.glob("preferences.bad-*")
    assert (loaded, aside.read_bytes()) == (preferences.Preferences(), content)
    assert str(aside) in problem
    assert preferences.load_preferences() == (loaded, None)


def test_preferences_that_cannot_be_written_whole_stay_as_they_were(monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    preferences.save_preferences(preferences.Preferences(theme="light"))
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(WriteFailed):
        preferences.save_preferences(preferences.Preferences(theme="dark"))
    loaded, problem = preferences.load_preferences()
    assert (loaded.theme, problem) == ("light", None)


def test_preferences_of_a_later_release_survive():
    preferences.preferences_file().write_text('{"format": 1, "new": 5}')
    preferences.save_preferences(preferences.load_preferences()[0])
    assert json.loads(preferences.preferences_file().read_text())["new"] == 5
