"""The queue's bookkeeping, with locks in place of engines."""

import contextlib
import json
import os
import shutil
from unittest.mock import Mock

import psutil
import pytest

from impasto.runs import events
from impasto.runs.folder import RunFolder
from impasto.runs.processes import commands, launch, queue, sleepers, turns
from impasto.runs.starting.timetable import last_done, seconds_until_done
from impasto.runs.state import read_state
from impasto_system.errors import Refused


class WouldWait(Exception):
    pass


def give_up(ahead):
    raise WouldWait(ahead)


class Engines:
    def __init__(self, folder):
        self.folder, self.living = folder, {}

    def run(self, name):
        return RunFolder(self.folder / name)

    def start(self, name, joins=True):
        run = self.run(name)
        run.path.mkdir(exist_ok=True)
        run.config.touch()
        started = events.Started(task="train", pid=1, owner=None, backend="cpu", device="CPU")
        run.events.write_bytes(events.encode(started))
        self.living[name] = contextlib.ExitStack()
        self.living[name].enter_context(run.engine_lock())
        if joins:
            self.join(name)

    def join(self, name, can_sleep=True):
        ticket = {"any": "ticket"} if can_sleep else None
        turn = queue.acquire_devices(self.run(name), ["cpu"], give_up, ticket)
        try:
            self.living[name].enter_context(turn)
        except WouldWait:
            if queue.fall_asleep(self.run(name)):
                self.kill(name)

    def kill(self, *names):
        for name in names:
            self.living.pop(name).close()


@pytest.fixture
def engines(tmp_path):
    """With a running, b next, and c and d asleep."""
    engines = Engines(tmp_path)
    for name in "abcd":
        engines.start(name)
    yield engines
    engines.kill(*engines.living)


def line():
    """Those on hold are in capitals."""
    return "".join(
        place.run.path.name.upper() if place.is_held else place.run.path.name
        for place in queue.places()
    )


def test_only_the_first_two_keep_their_engines(engines):
    assert (line(), list(engines.living), queue.due()) == ("abcd", ["a", "b"], [])
    engines.kill("a")
    assert (line(), queue.due()) == ("bcd", [engines.run("c")])


def test_after_a_restart_a_new_run_wakes_no_other(engines):
    engines.kill("a", "b")
    assert line() == "ABCD"
    sleepers.record_places()
    assert {read_state(engines.run(name)).status for name in "abcd"} == {"queued"}
    engines.start("e")
    assert (line(), queue.due(), queue.places()[0].ahead) == ("eABCD", [], 0)
    with queue.releasing({engines.run(name): (["cpu"], {"new": "ticket"}) for name in "abcd"}):
        assert (line(), queue.due()) == ("eabcd", [engines.run("a")])


def test_after_a_restart_a_terminals_run_wakes_no_other(tmp_path, monkeypatch):
    engines = Engines(tmp_path)
    engines.start("a", joins=False)
    engines.join("a", can_sleep=False)
    for name in "bc":
        engines.start(name)
    engines.kill("a", "b")
    monkeypatch.setattr(launch, "ticket_for", Mock())
    monkeypatch.setattr(launch, "launch_again", lambda *_: engines.start("a"))
    launch.launch(engines.run("a"), Mock(), launch.Assignment())
    assert (line(), queue.due()) == ("aBC", [])
    engines.kill("a")


def test_a_run_that_an_engine_wakes_during_a_release_is_woken_once(engines, monkeypatch):
    engines.kill("a", "b")
    other = queue._Process(pid=os.getppid(), created=psutil.Process(os.getppid()).create_time())
    with contextlib.ExitStack() as engine:
        with queue.releasing({engines.run(name): (["cpu"], {"new": "ticket"}) for name in "ab"}):
            engines.start("a")
            monkeypatch.setattr(queue._Process, "this", lambda: other)
            assert engine.enter_context(queue.waking(engines.run("b")))
        assert queue.due() == []


def test_an_engine_wakes_the_sleepers_that_a_crash_left_ahead_of_it(engines, monkeypatch):
    woken, polls = [], []

    def wake(run, _):
        woken.append(run.path.name)
        queue.withdraw(run)

    def while_waiting(ahead):
        polls.append(ahead)
        if len(polls) > 1:
            raise WouldWait(ahead)
        engines.kill("a", "b")

    monkeypatch.setattr(turns, "_wake", wake)
    monkeypatch.setattr(turns, "_note_termination", Mock())
    engines.start("e", joins=False)
    watched = Mock(assignment=launch.Assignment(owner=os.getpid()), devices=["cpu"])
    with turns.take_turn(engines.run("e"), watched, while_waiting, Mock()):
        assert woken == ["b", "c", "d"]


def test_a_crash_beside_runs_on_hold_is_no_restart(engines):
    engines.kill("a", "b")
    engines.start("e")
    engines.kill("e")
    sleepers.record_places()
    assert (line(), read_state(engines.run("e")).status) == ("ABCD", "failed")


def test_a_run_on_an_unplugged_drive_keeps_its_place(engines, tmp_path):
    (tmp_path / "c").rename(tmp_path / "away")
    engines.start("e")
    assert line() == "abde"
    (tmp_path / "away").rename(tmp_path / "c")
    assert line() == "abcde"


def test_a_run_that_comes_back_waits_for_the_one_that_passed_it(engines, tmp_path):
    (tmp_path / "c").rename(tmp_path / "away")
    engines.kill("a")
    assert queue.due() == [engines.run("d")]
    with queue.waking(engines.run("d")):
        engines.start("d")
    engines.join("b")
    engines.kill("b")
    engines.join("d")
    (tmp_path / "away").rename(tmp_path / "c")
    assert (line(), queue.due()) == ("dc", [engines.run("c")])


def test_a_new_run_does_not_get_the_place_of_a_deleted_one(engines, tmp_path, monkeypatch):
    shutil.rmtree(tmp_path / "c")
    engines.start("c", joins=False)
    monkeypatch.setattr(launch, "ticket_for", Mock())
    monkeypatch.setattr(launch, "launch_again", lambda *_: engines.join("c"))
    launch.launch(engines.run("c"), Mock(), launch.Assignment())
    assert line() == "abdc"


def test_a_woken_run_has_its_own_variables_and_the_queue_no_secret(engines, monkeypatch, home):
    own = {"HSA_OVERRIDE_GFX_VERSION": "10.3.0", "HF_HOME": "own"}
    secret = {"HF_TOKEN": "secret", "HF_ENDPOINT": "https://ann:secret@hub", "BANK": "secret"}
    wakers = {"CUDA_VISIBLE_DEVICES": "1", "HF_HOME": "other", "HF_TOKEN": "now", "LANG": "C"}
    asked = launch.Launch(
        run="", assignment={}, backend="cpu", gpu=None, device_key="cpu", device_name="CPU"
    )
    monkeypatch.setattr(turns, "_FIRST_ENVIRON", own | secret)
    monkeypatch.setattr(turns, "_note_termination", Mock())
    monkeypatch.setattr(turns, "launch_again", started := Mock())
    engines.start("e", joins=False)
    asleep = Mock(side_effect=WouldWait)
    with pytest.raises(WouldWait), turns.take_turn(engines.run("e"), asked, Mock(), asleep):
        pass
    engines.kill("e")
    assert "secret" not in (home / "queue.json").read_text()
    queue.move(engines.run("e"), 1)
    turns._wake(engines.run("e"), wakers)
    assert started.call_args.args[2] == own | {"HF_TOKEN": "now", "LANG": "C"}


def test_a_shutdown_that_pauses_the_engines_loses_no_place(engines):
    for name in "ab":
        queue.leave(engines.run(name), is_forced=True)
    engines.kill("a", "b")
    assert line() == "ABCD"


def test_runs_on_hold_can_be_moved_and_taken_out(engines):
    engines.kill("a", "b")
    queue.move(engines.run("d"), 0)
    commands.send(engines.run("b"), "pause")
    assert (line(), read_state(engines.run("b")).status) == ("DAC", "paused")


@pytest.mark.parametrize(("keeps_turn", "expected"), [(True, "abcd"), (False, "bcda")])
def test_a_run_that_is_paused_and_resumed(engines, keeps_turn, expected):
    with queue.keeping_turn(engines.run("a")) if keeps_turn else contextlib.nullcontext():
        queue.leave(engines.run("a"), is_forced=False)
        engines.kill("a")
        engines.start("a", joins=False)
    engines.join("a")
    assert line() == expected


def test_a_borrower_waits_only_for_the_running_run(engines):
    with queue.borrow_device("cpu", lambda _: engines.kill("a")):
        assert list(engines.living) == ["b"]
    assert (line(), queue.is_wanted("cpu"), queue.is_wanted("other")) == ("bcd", True, False)


def test_only_a_waiting_run_can_be_kept_waiting(engines):
    with pytest.raises(Refused, match="is not waiting"), queue.kept_waiting(engines.run("a")):
        pass


def test_the_first_releases_entries_are_respected(tmp_path, home):
    engines = Engines(tmp_path)
    engines.start("a", joins=False)
    home.mkdir(exist_ok=True)
    entries = [{"run": str(tmp_path / name), "device": "cpu"} for name in ("gone", "a")]
    (home / "queue.json").write_text(json.dumps({"format": 1, "entries": entries}))
    engines.start("b")
    assert [(place.run.path.name, place.ahead) for place in queue.places()] == [("a", 0), ("b", 1)]
    engines.kill("a", "b")


def test_times_add_up_along_each_device():
    wants = {"a": "0", "b": "1", "both": "01", "unknown": "0", "after": "0", "c": "1"}
    places = [queue.Place(run, device, 0) for run, devices in wants.items() for device in devices]
    done = seconds_until_done(places, {"a": 10, "b": 30, "both": 5, "after": 1, "c": 2})
    assert done == {"a": 10, "b": 30, "both": 35, "unknown": None, "after": None, "c": 37}
    assert (last_done(done, ["a", "c"]), last_done(done, done)) == (37, None)
