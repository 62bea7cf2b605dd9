import pytest

from impasto.runs import history
from impasto.runs.state import read_state
from tests.support.waiting import wait_for_step
from tests.support.window_steps import PATIENCE, QUICK

pytestmark = pytest.mark.heavy


@pytest.mark.slow
def test_a_run_outlives_its_killed_window_and_the_next_one_takes_it_over(
    open_window, remember, pictures, model
):
    remember(pictures, QUICK | {"model.source": model, "train.steps": 100_000})
    window = open_window()
    window.click("Train")
    window.click("Start training")
    window.see(r"step [1-9][\d,]* of 100,000.*", PATIENCE)
    (run,) = history.known_runs()
    window.process.kill()
    window.process.wait()
    before = read_state(run)
    wait_for_step(run.path, before.step + 10)

    window = open_window()
    shown = window.see(r"step [1-9][\d,]* of 100,000.*")
    assert int(shown.text.split()[1].replace(",", "")) >= before.step + 10
    window.click("Pause")
    window.see("Resume")
    after = read_state(run)
    assert (after.started, after.status, after.saved_step) == (before.started, "paused", after.step)
