import json
import math

import pytest

from impasto.runs import events
from impasto.runs.event_log import EventReader, EventWriter
from impasto.runs.folder import RunFolder
from impasto.runs.state import RunWatcher, read_state
from impasto_common.errors import Refused


def step(number, loss=0.5):
    return events.Step(
        step=number, loss=loss, learning_rate=1, gradient_norm=1, epoch=1, time=number
    )


def started(task="train"):
    return events.Started(task=task, pid=1, owner=None, backend="cpu", device="CPU")


def write(run, *lines):
    run.config.touch()
    writer = EventWriter(run.events)
    for event in lines:
        writer.write(event)
    writer.close()


@pytest.fixture
def run(tmp_path):
    return RunFolder(tmp_path)


def test_a_line_cut_by_a_crash_is_neither_read_nor_left(run):
    whole = events.encode(step(1)) + events.encode(events.Notice(message="ü" * 5000))
    for cut in (1, 30, len(events.encode(step(1))) + 9000, len(whole) - 1):
        run.events.write_bytes(whole[:cut])
        reader = EventReader(run.events)
        before = reader.read()
        write(run, step(2))
        assert [e.step for e in before + reader.read()] == ([1, 2] if cut > 30 else [2])
        assert all(json.loads(line) for line in run.events.read_text().splitlines())


def test_every_line_is_strict_json(run):
    write(run, step(1, math.nan), events.Notice(message="bad name \udcff"))
    first, _ = (json.loads(line, parse_constant=pytest.fail) for line in run.events.open())
    assert (first["type"], first["loss"]) == ("step", None)


def test_what_a_later_release_adds_is_passed_over_but_its_format_is_refused(run):
    lines = [{"type": "new"}, {"type": "validation", "step": 0, "loss": 1, "new": 1}, [], "x"]
    run.events.write_text("".join(json.dumps(line) + "\n" for line in lines) + "\0\0\n")
    assert read_state(run).validations == {0: 1}
    run.events.write_text('{"type": "started", "format": 2}\n')
    with pytest.raises(Refused, match="Update Impasto"):
        read_state(run)


def test_steps_that_are_redone_count_once(run):
    training = [events.Training(step=start, total=9, plan={}) for start in (0, 2)]
    write(
        run, started(), training[0], *map(step, range(1, 6)), started(), training[1], step(3, 0.1)
    )
    with run.engine_lock():
        state = read_state(run)
    assert (state.status, state.losses) == ("running", {1: 0.5, 2: 0.5, 3: 0.1})


def test_time_left_ignores_one_slow_step(run):
    slow = step(4)
    slow.time = 100
    write(run, started(), events.Training(step=0, total=14, plan={}), *map(step, (1, 2, 3)), slow)
    with run.engine_lock():
        assert read_state(run).seconds_left == 10


def test_a_dead_engine_is_a_failure_with_its_cause(run):
    write(run, started())
    run.log.write_text("torch.OutOfMemoryError: CUDA out of memory\n--- Engine exited with code 1")
    ended = read_state(run).ended
    assert ended.outcome == "failed"
    assert "exit code 1" in ended.cause
    assert "memory" in ended.cause


def test_drawing_samples_does_not_change_how_training_ended(run):
    write(run, started(), events.Ended(outcome="paused"), started("sample"))
    assert read_state(run).status == "paused"


def test_a_long_history_is_read_in_pieces(run):
    write(run, started(), *map(step, range(1, 101)), events.Ended(outcome="finished"))
    watcher = RunWatcher(run)
    watcher.poll(500)
    assert (watcher.is_behind, watcher.state.status) == (True, "running")
    while watcher.is_behind:
        watcher.poll(500)
    assert (len(watcher.state.losses), watcher.state.status) == (100, "finished")
