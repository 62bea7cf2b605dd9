"""Where a run's time went, from a log whose samples and saves end in the background."""

import pytest

from impasto.dataset.synthetic import paint_sunsets
from impasto.machine.bench import measure
from impasto.machine.whole_run import time_whole_run, whole_run_settings
from impasto.planning.footprint import Speeds
from impasto.planning.resolve import resolve
from impasto.planning.speed_records import keep_speeds
from impasto.runs import events
from impasto.runs.state import RunState
from tests.support.recorded_runs import record_run


def step(number, time):
    return events.Step(step=number, loss=1, learning_rate=1, gradient_norm=1, epoch=1, time=time)


LOG = [
    events.Progress(stage="Loading the model", time=2),
    events.TrainingBegan(step=0, total=12, plan={}, time=10),
    *(step(number, 10 + number) for number in range(1, 7)),
    events.Progress(stage="Validating", time=16),
    events.Progress(stage="Saving", time=19),
    events.Progress(stage="Drawing samples", time=19.5),
    events.CheckpointSaved(step=6, best_step=6, time=21),
    step(7, 27.5),
    step(8, 28.5),
    events.Sample(step=6, column="a", prompt="", seed=0, file="a.png", time=28.5),
    step(9, 29.5),
]


def test_the_stages_add_up_to_the_wall_time():
    timed = time_whole_run(LOG, began=0, ended=30)
    assert timed["stages"] == {
        "launch": 2,
        "loading the model": 8,
        "steps": 9,
        "validation": 3,
        "checkpoints": 0.5,
        "samples": 7,
        "exit": 0.5,
    }
    keys = "wall_s", "first_step_s", "sample_round_s"
    assert [timed[key] for key in keys] == [30, 11, 7]


def test_a_sample_that_is_written_late_still_counts_in_the_time_left():
    state = RunState(sample_every=6)
    for event in LOG:
        state.apply(event)
    assert state.seconds_left == pytest.approx(3 + 11.5)


def test_a_second_benchmark_finds_the_same_files(home):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in home.rglob("bench/**/*.*")}

    settings = whole_run_settings("sd15", "tiny", {"train": {"steps": 7}})
    first = stamps()
    assert whole_run_settings("sd15", "tiny", {"train": {"steps": 7}}) == settings
    assert stamps() == first != {}
    job = resolve(settings)
    assert (job.settings.train.steps, tuple(job.data.triggers)) == (7, ("ohwx",))
    assert len({example.file for example in (*job.data.train, *job.data.validation)}) == 24


def test_a_pause_between_steps_is_no_part_of_a_steps_time(tiny_model, tmp_path):
    paint_sunsets(tmp_path / "pictures", 3, ((64, 64),))
    layer = {
        "model": {"source": str(tiny_model("sd15"))},
        "data": {"folders": [tmp_path / "pictures"]},
    }
    run = record_run(tmp_path / "run", layer, 20)
    log = events.EventReader(run.events).read()
    for event in log:
        if isinstance(event, events.Step) and event.step > 5:
            event.time += 60
    run.events.write_bytes(b"".join(map(events.encode, log)))
    state = RunState(
        plan={"precision": "fp32", "attention": "math", "recompute": 0, "graph": False}
    )
    state.ended = log[-1]
    measured = measure(run, state)
    assert (measured["ms_per_step"], measured["planned_ms"]) == (500, None)
    planned = []
    for card, tflops in (("slow", 0.01), ("fast", 1)):
        keep_speeds(card, Speeds(tflops=tflops))
        state.started = events.Started(task="train", pid=1, owner=None, backend="cuda", device=card)
        planned.append(measure(run, state)["planned_ms"])
    assert planned[0] > planned[1] > 0
