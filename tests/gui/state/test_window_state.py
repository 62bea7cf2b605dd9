"""What the window remembers of itself, where it may open, and what a drop is taken for."""

import pytest

from impasto.gui.state.drops import Drop, sort_drop
from impasto.gui.state.screens import Area
from impasto.gui.state.window_state import (
    WindowState,
    load_window_state,
    save_window_state,
    window_state_file,
)
from impasto_system.errors import ImpastoError
from tests.support.malformed import put

MONITOR = Area(0, 0, 1920, 1040)


@pytest.mark.parametrize(
    ("frame", "monitor", "shown"),
    [
        (Area(-7, 0, 1000, 700), MONITOR, Area(-7, 0, 1000, 700)),
        (Area(-1500, 40, 1000, 700), Area(-1920, 0, 1920, 1080), Area(-1500, 40, 1000, 700)),
        (Area(-1500, 40, 1000, 700), MONITOR, None),
        (Area(2000, 40, 1000, 700), MONITOR, None),
        (Area(100, -300, 1000, 700), MONITOR, None),
        (Area(50, 50, 3000, 1600), MONITOR, MONITOR),
    ],
)
def test_a_window_opens_only_where_it_can_be_reached(frame, monitor, shown):
    assert frame.shown_in(monitor) == shown


def test_a_menu_turns_round_at_an_edge_and_stays_on_the_screen():
    assert MONITOR.fitted((100, 100), (130, 90), 200, 300) == (100, 130)
    assert MONITOR.fitted((1800, 1600), (1000, 960), 200, 300) == (1400, 660)
    assert MONITOR.fitted((0, 0), (500, 460), 200, 900) == (0, 140)


def test_a_dialog_begins_at_its_own_last_place_or_else_the_latest(tmp_path):
    state = WindowState()
    for number in range(30):
        state.note_place(str(number), tmp_path / str(number))
    save_window_state(state)
    state = load_window_state()
    assert [place.name for place in state.recent_places("15")[:3]] == ["15", "29", "28"]
    assert [place.name for place in state.recent_places("0")] == [*map(str, range(29, 9, -1))]


def test_a_later_releases_state_is_left_alone_and_a_damaged_one_is_replaced():
    put(window_state_file(), later := '{"format": 2, "page": "runs"}')
    assert load_window_state() == WindowState()
    save_window_state(WindowState(page="test"))
    assert window_state_file().read_text() == later
    put(window_state_file(), "{")
    save_window_state(WindowState(page="test"))
    assert load_window_state().page == "test"


def test_a_drop_is_sorted_by_what_it_holds(tmp_path):
    def drop(*names):
        return sort_drop([tmp_path / name for name in names])

    files = {"own.toml": "[train]\nsteps = 5", "kohya.toml": "network_dim = 8", "a.json": "{}"}
    for name in ("a.JPG", "a.txt", "b.mp4", "cat.safetensors", "base/model_index.json", *files):
        put(tmp_path / name, files.get(name, ""))
    assert drop("a.JPG", "a.txt", "a.json", "b.mp4") == Drop(picture_folders=[tmp_path])
    assert drop("cat.safetensors") == Drop(adapters=[tmp_path / "cat.safetensors"])
    assert drop("own.toml") == Drop(own_config=tmp_path / "own.toml")
    assert drop("kohya.toml") == Drop(foreign_config=tmp_path / "kohya.toml")
    refused = {("a.txt",): "cannot open a.txt", ("base",): "base model", ("gone",): "Cannot use"}
    for names, cause in (refused | {("own.toml", "kohya.toml"): "one config"}).items():
        with pytest.raises(ImpastoError, match=cause):
            drop(*names)
