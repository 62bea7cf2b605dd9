"""A drive that another program fills to the last byte, at each moment that an engine writes."""

import contextlib
import errno
import io
import math
import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from safetensors.torch import load_file

from impasto.engine.link import RunLink
from impasto.runs import events
from impasto.runs.checkpoints import list_checkpoints
from impasto.runs.folder import RunFolder
from impasto.runs.state import read_state
from impasto_system.files import WriteFailed
from tests.support.rig import assert_same

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("short_validation")]

FULL = os.strerror(errno.ENOSPC)


class Drive:
    """As a real one, it takes the part of a write that fits. Mounting one would need root."""

    def __init__(self, monkeypatch):
        self.room, drive, open_path = math.inf, self, Path.open

        class File(io.FileIO):
            def write(self, content):
                if not drive.room:
                    raise OSError(errno.ENOSPC, FULL)
                content = bytes(content)
                drive.room -= (count := super().write(content[: min(len(content), drive.room)]))
                return count

        class Temporary(io.BytesIO):
            def close(self):
                drive.room += 0 if self.closed else self.tell()
                super().close()

        def open_on_it(path, mode="r", buffering=-1, *arguments, **options):
            if mode not in ("wb", "a+b"):
                return open_path(path, mode, buffering, *arguments, **options)
            return io.BufferedWriter(File(path, mode)) if buffering else File(path, mode)

        monkeypatch.setattr(Path, "open", open_on_it)
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Temporary())


@pytest.fixture
def drive(monkeypatch):
    return Drive(monkeypatch)


@pytest.mark.parametrize(
    ("after", "named", "saves"),
    [
        (("progress", "Encoding pictures"), r"encoded.latents.\w\w.\w{38}", []),
        (("validation", 4), r"step-000004\.optimizer", [2]),
        (("validation", 4), r"step-000004\.weights", [2]),
        (("checkpoint", 4), r"tiny\.safetensors", [2, 4]),
    ],
    ids=["caching", "saving", "half saved", "exporting"],
)
def test_the_cause_is_named_and_the_run_resumes_once_there_is_room(
    rig, drive, home, after, named, saves
):
    broken = rig("ddpm", "train.batch_size=1", "save.every=2", "validation.every=0")

    def fill(event, link):
        # What the events hold back is of no use to other files here: the other program takes it.
        link._writer._spare.close()
        if (event.kind, getattr(event, "step", getattr(event, "stage", None))) == after:
            drive.room = 100
            if "weights" in named:
                drive.room += list_checkpoints(broken.run)[0].optimizer_path.stat().st_size

    with pytest.raises(WriteFailed, match=rf"{named}: {re.escape(FULL)}\. Free some space"):
        broken.train(fill)
    left = [f"step-{step:06}.{kind}" for step in saves for kind in ("optimizer", "weights")]
    assert sorted(path.name for path in broken.run.checkpoints.glob("*")) == left
    assert not [*home.rglob("*.partial"), *broken.run.path.rglob("*.partial")]
    assert not list(broken.run.path.glob("*.safetensors"))

    drive.room = math.inf
    broken.train()
    assert broken.events("training")[-1].step == max(saves, default=0)
    unbroken = rig("ddpm", "train.batch_size=1", name="unbroken").train()
    assert_same(broken.weights(), unbroken.weights())
    assert_same(*(load_file(each.run.adapter("tiny")) for each in (broken, unbroken)))


@pytest.fixture
def link(drive, tmp_path):
    run = RunFolder(tmp_path)
    run.config.touch()
    with contextlib.closing(RunLink(run)) as link:
        link.emit(events.Started(task="train", pid=1, owner=None, backend="cpu", device="CPU"))
        yield link


def take_steps(link, steps):
    for step in steps:
        link.emit(events.Step(step=step, loss=1, learning_rate=1, gradient_norm=1, epoch=1))


def test_a_full_drive_can_still_be_told_of(link, drive):
    drive.room = 10
    link.notice("The drive is full.")
    assert link.state().notices == ["The drive is full."]


def test_events_wait_for_room(link, drive):
    drive.room = 10
    take_steps(link, range(1, 4000))
    assert link.state().step < 3999
    drive.room = math.inf
    take_steps(link, [4000])
    assert list(link.state().losses) == list(range(1, 4001))


@pytest.mark.parametrize("steps", [0, 4000])
def test_the_true_cause_is_recorded_on_a_drive_that_stays_full(link, drive, steps):
    link._writer._spare.close()
    drive.room = 10
    take_steps(link, range(1, steps + 1))
    link.emit(ended := events.Ended(outcome="failed", cause="The loss is not a number."))
    assert read_state(link.run).ended == ended
    assert link.run.events.read_bytes().count(b'"ended"') == 1


def test_an_engine_that_could_write_nothing_is_explained_by_its_drive(link, monkeypatch):
    assert "is full" not in read_state(link.run).ended.cause
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
    assert f"The drive of {link.run.path} is full." in read_state(link.run).ended.cause
