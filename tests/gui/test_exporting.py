"""How the real window tells the end of an export."""

import time

import pytest

from impasto.models import library
from impasto.runs import events
from tests.support.recorded_runs import record_run
from tests.support.window.driver import WINDOW_SCRIPTS

pytestmark = pytest.mark.heavy


@pytest.fixture
def offering(open_window, remember, pictures, model, tmp_path):
    """With a run that can be exported."""
    remember()
    layer = {"model": {"source": str(model)}, "data": {"folders": [str(pictures)]}}
    run = record_run(tmp_path / "run", layer, 2)
    saved = events.encode(events.CheckpointSaved(step=2, best_step=None))
    *before, ended = run.events.read_bytes().splitlines(keepends=True)
    run.events.write_bytes(b"".join([*before, saved, ended]))
    window = open_window(script=WINDOW_SCRIPTS / "observed_export.py")
    window.click("Runs")
    return window


@pytest.fixture
def window(offering, tmp_path):
    """In the middle of an export."""
    window = offering
    (tmp_path / "loras").mkdir()
    window.click("Export")
    window.click("Send to ComfyUI")
    window.give_path(tmp_path / "loras")
    window.see("Export")
    return window


@pytest.mark.slow
def test_comfyui_in_the_library_is_not_asked_for(offering, home, tmp_path):
    (tmp_path / "ComfyUI/models/loras").mkdir(parents=True)
    for folder in (tmp_path / "sunsets", tmp_path / "ComfyUI"):
        library.add_folder(folder)
    (home / "export-works").touch()
    offering.click("Export")
    offering.see("ComfyUI's models are in .*ComfyUI/models.")
    offering.click("Send to ComfyUI")
    offering.see(".*ComfyUI/models/loras/run-step-000002.safetensors")


def test_closing_waits_for_it(window, home):
    window.press("ctrl+q")
    window.see("Impasto closes as soon as .*")
    (home / "export-works").touch()
    assert window.process.wait(30) == 0


def test_a_failure_keeps_the_closing_window_open(window, home):
    window.press("ctrl+q")
    window.see("Impasto closes as soon as .*")
    (home / "export-fails").touch()
    window.see("The drive is full.")
    window.close()


def test_its_button_stays_and_names_a_missing_file_manager(window, home):
    (home / "export-works").touch()
    window.see("Open folder")
    time.sleep(1)  # Other good news is gone by then.
    window.click("Open folder")
    window.see("Could not open a file manager.*", seconds=5)
