"""The pictures' drive is unplugged, and comes back."""

import re

import pytest

from impasto.dataset.media.digests import PictureChanged
from impasto.dataset.synthetic import paint_sunsets
from impasto.engine.link import Interrupted
from impasto.runs.starting.start import start_training
from impasto_system.errors import Refused
from tests.support.rig import assert_same, at_step

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("short_validation")]

BUSY = ("data.flip=true", "sample.every=2", "validation.every=2")


def unplug_at(kind, stage, pictures):
    def on_event(event, _):
        if (event.kind, getattr(event, "stage", None)) == (kind, stage) and pictures.exists():
            pictures.rename(pictures.with_name("away"))

    return on_event


def test_during_caching_the_picture_is_named_and_nothing_is_trained_without_it(rig, pictures):
    # More than are read ahead.
    paint_sunsets(pictures / "more", 12, ((96, 96),))
    broken = rig("ddpm", *BUSY)
    with pytest.raises(PictureChanged, match=f"{re.escape(str(pictures))}.*changed or removed"):
        broken.train(unplug_at("progress", "Encoding pictures", pictures))
    assert not broken.events("step")
    assert not pictures.exists()
    pictures.with_name("away").rename(pictures)
    assert_same(broken.train().weights(), rig("ddpm", *BUSY, name="b").train().weights())


@pytest.mark.parametrize("family", ["ddpm", "qwen-image/edit"])
def test_during_training_they_are_not_missed(rig, pictures, family):
    busy = (
        *BUSY,
        "train.steps=2",
        "data.resolution=32" if family == "ddpm" else "data.resolution=64",
    )
    unbroken = rig(family, *busy, name="unbroken").train()
    broken = rig(family, *busy).train(unplug_at("training", None, pictures))
    assert not pictures.exists()
    assert_same(broken.weights(), unbroken.weights())
    assert len(broken.events("sample")) == 2


@pytest.mark.parametrize("leaves_its_mount_point", [False, True])
def test_before_a_resume_it_is_refused_and_the_run_is_untouched(
    rig, pictures, leaves_its_mount_point
):
    paused = rig("ddpm")
    with pytest.raises(Interrupted):
        paused.train(at_step(1, "pause"))
    pictures.rename(pictures.with_name("away"))
    if leaves_its_mount_point:
        pictures.mkdir()
    files = [paused.run.config, paused.run.events, *paused.run.checkpoints.iterdir()]
    before = [file.read_bytes() for file in files]
    with pytest.raises(Refused, match=re.escape(str(pictures))):
        start_training(paused.run, {}, resume=True)
    assert [file.read_bytes() for file in files] == before
