"""A run as the Runs page draws it."""

import math

from impasto.gui.state.curves import reduced, round_ticks, smoothed
from impasto.gui.state.run_view import RunViewer
from impasto.runs import events
from impasto.runs.summary import summarise_run
from tests.support.recorded_runs import record_run


def test_curves():
    assert reduced({}, 5) == ()
    assert reduced({1: 4.0, 2: None, 3: math.inf, 4: 2.0}, 5) == ((1, 4), (4, 2))
    assert reduced({n: float(n) for n in range(1, 101)}, 2) == ((25.5, 25.5), (75.5, 75.5))
    zigzag = tuple((n, 1 + (-1) ** n) for n in range(100))
    assert all(abs(loss - 1) < 0.2 for _, loss in smoothed(zigzag))
    assert round_ticks(0, 150, 4) == [0, 50, 100, 150]


def test_a_long_run_is_read_in_slices_and_glanced_at_from_its_end(overrides, tmp_path):
    run = record_run(tmp_path / "run", overrides, 5000, outcome="paused")
    with run.events.open("ab") as file:
        sampling = events.Started(task="sample", pid=2, owner=None, backend="cpu", device="CPU")
        drawing = [events.Progress(stage="Drawing samples")] * 2000
        file.writelines(map(events.encode, [sampling, *drawing, events.Ended(outcome="finished")]))
    seen, viewer = summarise_run(run).state, RunViewer(run)
    assert (seen.status, seen.step, seen.seconds_per_step) == ("paused", 5000, 0.5)
    assert viewer.read() is None
    while (view := viewer.read()) is None:
        pass
    assert (view.state.status, view.state.step, len(view.losses)) == ("paused", 5000, 400)
    assert viewer.read() is view
    assert (
        summarise_run(record_run(tmp_path / "dead", overrides, 5000, outcome=None)).state.status
        == "failed"
    )
