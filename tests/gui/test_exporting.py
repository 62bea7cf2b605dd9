"""How the real window tells the end of an export."""

import time
from pathlib import Path

import pytest

from impasto.runs import events
from tests.gui.test_logic import record_run


@pytest.fixture
def window(open_window, remember, pictures, model, tmp_path):
    """In the middle of an export."""
    remember()
    layer = {"model": {"source": str(model)}, "data": {"folders": [str(pictures)]}}
    run = record_run(tmp_path / "run", layer, 2)
    saved = events.encode(events.Checkpoint(step=2, best_step=None))
    *before, ended = run.events.read_bytes().splitlines(keepends=True)
    run.events.write_bytes(b"".join([*before, saved, ended]))
    window = open_window(script=Path(__file__).with_name("observed_export.py"))
    (tmp_path / "loras").mkdir()
    window.click("Runs")
    window.click("Export")
    window.click("Send to ComfyUI")
    window.give_path(tmp_path / "loras")
    window.see("Export")
    return window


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
    time.sleep(9)  # Other good news is gone by then.
    window.click("Open folder")
    window.see("Could not open a file manager.*", seconds=5)
