import contextlib
import os
import shutil

import psutil
import pytest

from impasto.dataset.synthetic import paint_sunsets
from impasto.gui.state.preferences import Preferences, save_preferences
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_spec
from impasto.runs import history
from impasto.runs.state import read_state
from tests.support.window.driver import Driver, virtual_screen


@pytest.fixture(scope="session")
def _screen():
    if not (shutil.which("Xvfb") and shutil.which("xdotool")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Needs Xvfb and xdotool.")
    with virtual_screen() as display:
        yield display


@pytest.fixture
def open_window(_screen, home):
    """No test passes if the window met an error that it did not foresee."""
    with contextlib.ExitStack() as windows:

        def open_one(display=_screen, **options):
            options = {"OBSERVE_THREADS": "1", "HF_HUB_OFFLINE": "1"} | options
            return windows.enter_context(Driver(display, **options))

        yield open_one
    for run in history.known_runs():
        if run.is_alive() and (started := read_state(run).started):
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(started.pid).kill()
    log = home / "window.log"
    assert not log.exists(), log.read_text()


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A run that was trained on Toyland. Tests take a `copy_of` it."""
    from tests.support.toyland_run import train_toy

    folder = tmp_path_factory.mktemp("toyland")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IMPASTO_HOME", str(folder / "home"))
        return train_toy(folder)


@pytest.fixture
def pictures(tmp_path):
    paint_sunsets(tmp_path / "sunsets", 12, ((64, 64),))
    return tmp_path / "sunsets"


@pytest.fixture
def model(tmp_path):
    return write_random_model(family_spec("ddpm"), "tiny", tmp_path / "tiny").path


@pytest.fixture
def overrides(model, pictures):
    return {
        "model": {"source": str(model)},
        "data": {"folders": [str(pictures)], "resolution": 32},
        "train": {"steps": 1000, "batch_size": 2},
        "device": {"backend": "cpu"},
    }


@pytest.fixture
def remember():
    """As if the user had been here before."""

    def store(folder=None, values=None, **others):
        preferences = Preferences(welcomed=True, **others)
        preferences.draft.values = {key: str(value) for key, value in (values or {}).items()}
        if folder:
            preferences.draft.add_folder(folder)
        save_preferences(preferences)

    return store
