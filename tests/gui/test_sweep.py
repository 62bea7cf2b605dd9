"""A sweep from the Train page, and its runs while they wait, on Toyland."""

import psutil
import pytest
from filelock import FileLock

from impasto.runs.processes import queue
from impasto.runs.state import read_state
from tests.support.window_steps import QUICK

pytestmark = pytest.mark.slow


def names():
    return [place.run.path.name.rpartition("_")[2] for place in queue.places()]


def test_a_sweep_is_queued_edited_and_taken_up_again(open_window, remember, toy, home):
    known = toy.settings()
    values = {"model.source": known.model.source, "data.resolution": 64, "train.steps": 100_000}
    remember(known.data.folders[0].path, QUICK | values)
    window = open_window()
    with FileLock(home / "device-cpu.lock"):
        window.click("Train")
        window.click("Sweep…")
        window.click("such as 8, 16, 32")
        window.type("1, 2, x")
        window.see("Rank cannot be 'x'.*")
        window.press("BackSpace", "3")
        window.see(r"3 runs: about .*, until \d\d:\d\d.*")
        window.click("Queue the runs")
        window.see(r"2 runs are waiting. All done at about .*", 90)
        assert names() == ["rank-1", "rank-2", "rank-3"]

        runs = [place.run for place in queue.places()]
        window.until(lambda: not runs[2].is_alive())
        engines = [psutil.Process(read_state(run).started.pid) for run in runs[:2]]
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for engine in engines:
                end(engine)
        window.see("3 runs are on hold.*")

        window.click("Show the queue")
        last = window.until(lambda: window.shown("On hold")[2:])[-1]
        window.right_click(last)
        window.click("Train it next")
        window.until(lambda: names() == ["rank-3", "rank-1", "rank-2"])
        window.until(lambda: window.shown(".*rank-.")[0].text.endswith("rank-3"))
        window.click("Move down")
        window.until(lambda: names() == ["rank-1", "rank-3", "rank-2"])
        edit = window.shown("Edit…")[-1]
        window.click_at(edit.x, edit.y)
        window.see("Save")
        steps = next(each for each in window.shown("100000") if each.kind == "Entry")
        window.click_at(steps.x, steps.y)
        window.press("ctrl+a")
        window.type("many")
        window.press("Return")
        window.see("Steps cannot be 'many'.*")
        window.press("ctrl+a")
        window.type("77")
        window.press("Return")
        window.until(lambda: not window.shown("Save"))
        assert [run.settings().train.steps for run in runs] == [100_000, 100_000, 77]
        window.click("Close")

        assert not any(run.is_alive() for run in runs)
        window.click("Resume the queue")
        window.see("2 runs are waiting.*")
        window.until(lambda: [run.is_alive() for run in runs] == [True, False, True])
        assert names() == ["rank-1", "rank-3", "rank-2"]
