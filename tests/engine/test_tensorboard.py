import contextlib
import io
import time

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboardX import RecordWriter

from impasto.engine.link import RunLink
from impasto.engine.probe.inputs import nominal_settings
from impasto.runs import events
from impasto.runs.events import EventReader
from impasto.runs.folder import RunFolder
from impasto.settings.config_file import write_config

pytestmark = pytest.mark.heavy


def configure(run, tensorboard):
    settings = nominal_settings({"log": {"tensorboard": tensorboard}})
    write_config(run.config, settings)


@pytest.fixture
def run(tmp_path):
    run = RunFolder(tmp_path / "run")
    configure(run, tensorboard=True)
    run.samples.mkdir()
    return run


def train(run, start, end, loss):
    """An engine's life, which validates and draws at every other step."""
    with contextlib.closing(RunLink(run)) as link:
        link.emit(events.TrainingBegan(step=start, total=9, plan={}))
        for step in range(start, end + 1):
            if step > start:
                figures = {
                    "loss": loss,
                    "learning_rate": step / 8,
                    "gradient_norm": None if step == 3 else 2.0,
                }
                link.emit(events.Step(step=step, epoch=0, **figures))
            # What was done at a checkpoint is not done again on resuming from it.
            if step % 2 == 0 and (step > start or not start):
                Image.new("RGB", (64, 32), "red").save(run.samples / f"{step}.png")
                link.emit(events.Validation(step=step, loss=loss))
                link.emit(
                    events.Sample(step=step, column="a", prompt="", seed=0, file=f"{step}.png")
                )


def notices(run):
    return [e.message for e in EventReader(run.events).read() if isinstance(e, events.Notice)]


def test_steps_that_are_redone_appear_once(run):
    train(run, 0, 5, loss=0.5)
    train(run, 2, 4, loss=0.25)
    board = EventAccumulator(str(run.path / "tensorboard")).Reload()

    def curve(tag):
        return [(point.step, point.value) for point in board.Scalars(tag)]

    assert curve("loss/train") == [(1, 0.5), (2, 0.5), (3, 0.25), (4, 0.25)]
    assert curve("loss/validation") == [(0, 0.5), (2, 0.5), (4, 0.25)]
    assert curve("optimizer/learning_rate")[-1] == (4, 0.5)
    assert curve("optimizer/gradient_norm") == [(1, 2), (2, 2), (4, 2)]
    pictures = board.Images("samples/a")
    assert [picture.step for picture in pictures] == [0, 2, 4]
    picture = Image.open(io.BytesIO(pictures[-1].encoded_image_string))
    assert (picture.size, picture.getpixel((9, 9))) == ((64, 32), pytest.approx((255, 0, 0), abs=3))
    assert notices(run) == []


def test_it_is_off_unless_asked_for(run):
    configure(run, tensorboard=False)
    train(run, 0, 2, loss=0.5)
    assert not (run.path / "tensorboard").exists()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_costs_only_the_log(run, monkeypatch):
    room = iter(range(4))

    def write(self, data):
        if next(room, None) is None:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(RecordWriter, "write", write)
    with contextlib.closing(RunLink(run)) as link:
        link.emit(events.TrainingBegan(step=0, total=100, plan={}))
        for step in range(1, 101):
            link.emit(events.Step(step=step, loss=1, learning_rate=1, gradient_norm=1, epoch=1))
            time.sleep(0.01)
    (notice,) = notices(run)
    assert "may be full" in notice
    assert EventReader(run.events).read()[-1].step == 100
