"""Calls into a child process, under a named Python and as a copy of this program."""

import contextlib
import importlib
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from impasto.settings.overrides import BadSetting
from impasto_system.actions import action
from impasto_system.errors import ImpastoError, Refused
from impasto_system.progress import Cancelled, Noted, Throttle
from impasto_system.worker import Worker, WorkerBug, WorkerFailed, WorkerHung

SERVED = """
import os, sys, time
from impasto_system.actions import action
from impasto_system.errors import Refused
from impasto_system.worker import serve

def echo(value, caller):
    print("noise", end="")
    os.write(1, b'\\x1e["return", "forged"]\\n')
    caller.notice("On it.")
    return value

def refuse(caller):
    raise Refused("No.", "Mend it.", action("go on", "resume", "my run"))

def bad_setting(caller):
    from impasto.settings.overrides import BadSetting
    raise BadSetting("train.steps", "No.", "Mend it.")

def count(total, caller):
    for done in range(total):
        caller.progress("Counting", done, total)

def loop(caller):
    while True:
        caller.progress("Waiting")
        time.sleep(0.01)

def crash(caller): os._exit(7)
def hang(caller): time.sleep(600)
def bug(caller): 1 / 0

FUNCTIONS = {f.__name__: f for f in (echo, refuse, bad_setting, count, loop, crash, hang, bug)}

if __name__ == "__main__":
    print("printed before it serves", end="")
    serve(**FUNCTIONS)
"""


@pytest.fixture
def served(tmp_path, monkeypatch):
    (tmp_path / "served.py").write_text(SERVED)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("served")
    del sys.modules["served"]


@pytest.fixture(params=["under", "spawned"])
def worker(request, served):
    if request.param == "under":
        worker = Worker.under(Path(sys.executable), "served", log=subprocess.DEVNULL, detached=True)
    else:
        worker = Worker.spawned(**served.FUNCTIONS)
    with contextlib.closing(worker):
        yield worker


def has_ended(pid, within_s=20):
    deadline = time.monotonic() + within_s
    try:
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.02)
    except psutil.NoSuchProcess:
        return True
    return time.monotonic() < deadline


def test_results_and_errors_arrive_whatever_is_printed(worker):
    value = {"text": "猫\udcff\n", "raw": [b"\n\x1e\0\r\n" * 50_000, b""]}
    assert worker.call("echo", value, reporter=(noted := Noted())) == value
    assert noted.notices == ["On it."]
    with pytest.raises(Refused) as refusal:
        worker.call("refuse")
    assert (refusal.value.cause, refusal.value.advice) == ("No.", "Mend it.")
    assert refusal.value.actions == (action("go on", "resume", "my run"),)
    with pytest.raises(WorkerBug, match="ZeroDivisionError") as bug:
        worker.call("bug")
    assert "served.py" in bug.value.traceback

    reports = []
    worker.call("count", 10_000, reporter=SimpleNamespace(progress=lambda *r: reports.append(r)))
    assert len(reports) < 1000
    assert (reports[0], reports[-1]) == (("Counting", 0, 10_000), ("Counting", 9_999, 10_000))

    assert worker.takes_calls
    with pytest.raises(WorkerFailed, match="exit code 7"):
        worker.call("crash")
    assert not worker.takes_calls
    with pytest.raises(WorkerFailed, match="exit code 7"):
        worker.call("echo", 1)


def test_a_spawned_workers_error_keeps_its_class(served):
    worker = Worker.spawned(**served.FUNCTIONS)
    with contextlib.closing(worker), pytest.raises(BadSetting, match=r"No\. Mend it") as error:
        worker.call("bad_setting")
    assert error.value.key == "train.steps"


def test_a_reporter_that_raises_ends_the_child(worker):
    def progress(*report):
        reports.append(report)
        if len(reports) == 3:
            raise Cancelled

    reports = []
    with pytest.raises(Cancelled):
        worker.call("loop", reporter=SimpleNamespace(progress=progress))
    assert has_ended(worker.pid)


def test_a_silent_child_times_out_and_is_killed(worker):
    with pytest.raises(WorkerHung, match=r"no answer in 0\.3 s"):
        worker.call("hang", timeout_s=0.3)
    worker.close()
    assert has_ended(worker.pid)


def test_a_child_ends_with_its_parent(served):
    parent = """if True:
        import os, sys, types
        from impasto_system.worker import Worker
        worker = Worker.under(sys.executable, "served", log=None, detached=True)
        print(worker.pid, flush=True)
        worker.call("loop", reporter=types.SimpleNamespace(progress=lambda *_: os._exit(0)))
    """
    assert has_ended(int(subprocess.check_output([sys.executable, "-c", parent])))


def test_a_missing_python_is_explained(tmp_path):
    with pytest.raises(ImpastoError, match=r"Could not start.*impasto setup"):
        Worker.under(tmp_path / "python", "served", log=None, detached=False)


def test_the_start_and_the_end_of_a_stage_pass_the_throttle():
    throttle = Throttle(interval_s=600)
    reports = [("a", 0, 3), ("a", 1, 3), ("a", 3, 3), ("a", 0, 3), ("b", 1, 3), ("b", 2, 3)]
    assert [throttle.is_due(*each) for each in reports] == [True, False, True, True, True, False]
