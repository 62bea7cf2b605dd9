"""The verdict in the real window: its sentence, its button, and the switches that it names."""

import pytest

from impasto.gui.state.preferences import load_preferences
from impasto.runs import events, history
from impasto.runs.state import read_state
from tests.support.window_steps import PATIENCE

pytestmark = pytest.mark.slow


def test_the_verdicts_buttons_do_what_it_says(
    open_window, remember, impasto, pictures, model, tmp_path
):
    quick = ["device.backend=cpu", "sample.every=0", "save.every=2", "sample.steps=2"]
    settings = [word for each in (*quick, "judge.model=none") for word in ("--set", each)]
    places = "--model", model, "--data", pictures, "--out", tmp_path / "cat"
    impasto("train", *places, "--steps", 4, "--trigger", "ohwx", *settings)
    (run,) = history.known_runs()
    remember()
    window = open_window()
    window.click("Runs")
    window.see("Train longer")
    window.choose("More", "Judge closely")
    window.see("Stop drawing")
    window.see("Not like your photos yet: train 4 more steps.", PATIENCE)
    window.see("Likeness was judged by colours and shapes alone.")
    window.see("Train 4 more", PATIENCE)
    window.click("Train 4 more")
    window.until(lambda: read_state(run).result_steps == {4, 8}, "the end", PATIENCE)

    window.until(lambda: not run.is_alive(), "the engine's end", PATIENCE)
    leaks = events.Verdict(step=8, verdict="good", best=6, sentence="Leaks.", action="keep_others")
    with run.events.open("ab") as file:
        file.write(events.encode(leaks))
    window.see("Leaks.")
    window.click("Export")
    window.see(r"Step 6 \(best\)")
    window.click("Cancel")
    window.click("Set up that run")
    window.click("Train until it is good")
    wanted = {"prior.target": "model", "train.until": "good"}
    window.until(lambda: wanted.items() <= load_preferences()[0].draft.values.items(), "both")
