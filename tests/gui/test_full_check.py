"""The full check in the real window."""

import json
import os
import time

import pytest

from impasto.runs import history
from tests.support.probing import seed_fault
from tests.support.window_steps import PATIENCE

pytestmark = pytest.mark.slow


def test_a_check_is_cancelled_cleanly_and_the_next_shows_its_result(
    open_window, remember, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    report, scratch = tmp_path / "report.json", tmp_path / "scratch"
    scratch.mkdir()
    remember()
    window = open_window(TMPDIR=str(scratch))

    def start():
        window.click("Full check")
        window.click("Go on")
        window.give_path(report)

    window.click("System")
    start()
    window.see("Training .* on random weights.*", PATIENCE)
    (run,) = history.known_runs()
    # The window looks for runs twice a second.
    time.sleep(1.5)
    window.click("Runs")
    window.see("No runs yet")
    window.click("Full check")
    window.press("ctrl+q")
    window.see(r"Cancel the full check\?")
    window.click("Cancel")
    window.click("Cancel the check")
    window.see("The full check was cancelled.", PATIENCE)
    assert not run.is_alive()
    assert not report.exists()
    assert not list(scratch.glob("impasto-check-*"))

    # A fault ends the check before its trainings.
    seed_fault(tmp_path, "right = F.linear\nF.linear = lambda *inputs: right(*inputs) * 1.01")
    start()
    window.see("The full check found a fault.", PATIENCE)
    window.see(".*wrong numbers in fp32.*Saved .*report.json.*")
    assert json.loads(report.read_text())["full_check"]["problems"]
    window.close()
