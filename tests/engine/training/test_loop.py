"""What a run does between steps, and when things go wrong."""

import itertools
import math
import os
import shutil

import pytest
import torch
from PIL import Image

from impasto.engine.device.graphs import GraphRunner
from impasto.engine.families.base import Family
from impasto.engine.link import Interrupted
from impasto.engine.training.batches import Batches
from impasto.engine.training.denoiser import Denoiser
from impasto.engine.training.trainer import Diverged, Trainer
from impasto.runs import checkpoints
from impasto.runs.checkpoints import list_checkpoints
from impasto_system.errors import Refused
from impasto_system.files import WriteFailed
from tests.support.rig import assert_same, at_step
from tests.support.training import Disk, steps_of

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("short_validation")]


def test_validation_samples_and_saves_keep_their_own_rhythms(rig):
    rhythm = ["train.steps=7", "validation.every=0", "save.every=2", "sample.every=3"]
    rig = rig("ddpm", *rhythm, "sample.count=2").train()
    assert steps_of(rig.events("step")) == [1, 2, 3, 4, 5, 6, 7]
    assert steps_of(rig.events("validation")) == [0, 7]
    assert steps_of(rig.events("checkpoint")) == [2, 4, 6, 7]
    assert steps_of(rig.events("sample")) == [0, 0, 3, 3, 6, 6, 7, 7]
    first, last = rig.events("sample")[0], rig.events("sample")[-2]
    assert first.column == last.column
    assert (rig.run.samples / first.file).read_bytes() != (rig.run.samples / last.file).read_bytes()
    width, height = Image.open(rig.run.samples / "grid.png").size
    assert (width // 256, height // 256) == (2, 4)


@pytest.mark.parametrize(("command", "kind"), [("save", "checkpoint"), ("sample", "sample")])
def test_a_request_is_served_once(rig, command, kind):
    run = rig("ddpm", "train.steps=5").train(at_step(2, command))
    assert [step for step in steps_of(run.events(kind)) if step < 5] == [2]


def test_a_pause_during_sampling_leaves_no_sample_missing(rig):
    def pause_after_one(event, link):
        if event.kind == "sample" and event.step == 2:
            link.request("pause")

    rig = rig("ddpm", "sample.every=2", "sample.count=2")
    with pytest.raises(Interrupted):
        rig.train(pause_after_one)
    assert steps_of(rig.train().events("sample")) == [0, 0, 2, 2, 4, 4]


def poison_steps(monkeypatch, steps):
    training = Batches.training

    def poisoned(self, step):
        batches = training(self, step)
        batches[0].target.mul_(math.nan if step in steps else 1)
        return batches

    monkeypatch.setattr(Batches, "training", poisoned)


def test_nine_bad_steps_in_a_row_are_skipped(rig, monkeypatch):
    poison_steps(monkeypatch, {*range(2, 11), 12})
    steps = rig("ddpm", "train.steps=13").train().events("step")
    assert [event.step for event in steps if not event.skipped] == [1, 11, 13]
    assert steps[1].loss is None


def test_ten_stop_the_run_with_advice(rig, monkeypatch):
    poison_steps(monkeypatch, range(3, 99))
    rig = rig("ddpm", "train.steps=20", "save.every=2", "validation.every=0")
    with pytest.raises(Diverged, match=r"train\.learning_rate"):
        rig.train()
    assert rig.events("step")[-1].step == 12
    assert all(tensor.isfinite().all() for tensor in rig.weights().values())
    assert not rig.run.adapter("tiny").exists()


def test_weights_that_blow_up_are_never_saved(rig):
    rig = rig("ddpm", "train.learning_rate=1e30", "save.every=1")
    with pytest.raises(Diverged):
        rig.train()
    assert list_checkpoints(rig.run) == []


@pytest.mark.parametrize("tiles_fit", [True, False])
def test_running_out_of_memory_in_sampling_leaves_training_unchanged(rig, monkeypatch, tiles_fit):
    decode = Family.decode_media

    def hungry(self, autoencoder, latents):
        if not (tiles_fit and autoencoder.use_tiling):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return decode(self, autoencoder, latents)

    monkeypatch.setattr(Family, "decode_media", hungry)
    samples = ["sample.every=2", "sample.prompts=sun", "sample.width=576"]
    short = rig("sd15", "train.steps=2", *samples).train()
    assert steps_of(short.events("sample")) == ([0, 2] if tiles_fit else [])
    assert ("ran out of memory" in short.notices()) != tiles_fit
    assert_same(short.weights(), rig("sd15", "train.steps=2", name="b").train().weights())


def test_an_oom_while_denoising_is_met_by_dropping_the_graphs(rig, monkeypatch):
    has_room, predict = [], Trainer.predict

    def hungry(trainer, inputs):
        if not has_room:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")
        return predict(trainer, inputs)

    monkeypatch.setattr(Trainer, "predict", hungry)
    monkeypatch.setattr(GraphRunner, "drop_graphs", lambda _: has_room.append(True))
    run = rig("ddpm", "sample.every=2").train(lambda event, _: has_room.clear())
    assert steps_of(run.events("sample")) == [0, 2, 4]


def test_an_encoder_that_is_short_of_memory_uses_tiles(rig, monkeypatch):
    encode = Family.encode_media

    def hungry(self, autoencoder, pixels):
        if not autoencoder.use_tiling:
            raise torch.OutOfMemoryError("HIP out of memory")
        return encode(self, autoencoder, pixels)

    monkeypatch.setattr(Family, "encode_media", hungry)
    assert len(rig("sd15").batches().training(1)) == 1


def test_one_picture_that_overflows_in_validation_does_not_cost_the_run(rig, monkeypatch):
    losses = itertools.cycle([math.nan, 1.0])
    monkeypatch.setattr(Denoiser, "evaluate", lambda *_: torch.tensor([next(losses)]))
    rig = rig("ddpm").train()
    assert "not finite for some pictures" in rig.notices()
    assert (rig.run.adapter("tiny").exists(), rig.run.adapter("tiny", "best").exists()) == (1, 1)


def test_a_full_disk_costs_neither_the_last_good_save_nor_the_run(rig, monkeypatch):
    disk = Disk(monkeypatch)

    def fill(event, _):
        disk.is_full |= event.kind == "checkpoint"

    broken = rig("ddpm", "save.every=1")
    with pytest.raises(WriteFailed, match=r"step-000004.*No space left"):
        broken.train(fill)
    assert "step-000002" in broken.notices()
    assert {path.stem for path in broken.run.checkpoints.iterdir()} == {"step-000001"}
    disk.is_full = False
    assert_same(broken.train().weights(), rig("ddpm", name="b").train().weights())


@pytest.mark.parametrize(
    ("failure", "cause"),
    [(MemoryError(), "out of memory"), (PermissionError(13, "It is locked"), "It is locked")],
)
def test_a_save_that_fails_names_its_cause_and_the_next_is_made(rig, monkeypatch, failure, cause):
    write, calls = checkpoints.write_tensors, itertools.count(1)

    def fail(_):
        raise failure

    def third_fails(*arguments):
        with monkeypatch.context() as patch:
            if next(calls) == 3:
                patch.setattr(os, "fsync", fail)
            write(*arguments)

    monkeypatch.setattr(checkpoints, "write_tensors", third_fails)
    rig = rig("ddpm", "train.steps=3", "save.every=1").train()
    assert f"{rig.run.checkpoints / 'step-000002.optimizer'}: {cause}" in rig.notices()
    assert steps_of(list_checkpoints(rig.run)) == [1, 3]


def test_the_last_save_waits_for_space(rig, monkeypatch):
    disk = Disk(monkeypatch)

    def fill_then_free(event, _):
        disk.is_full = event.kind != "waiting" and (disk.is_full or event.kind == "step")

    rig = rig("ddpm", "train.steps=1", "save.retry_seconds=60").train(fill_then_free)
    assert "No space left" in rig.events("waiting")[0].cause
    assert rig.run.adapter("tiny").exists()


def test_too_little_space_is_refused_before_anything_loads(rig, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2**20))
    rig = rig("sd15", "adapter.rank=64")
    with pytest.raises(Refused, match=r"needs \d+ MiB .* and 1 MiB are free"):
        rig.train()
    assert rig.events("progress") == []


@pytest.mark.parametrize("suffix", [".weights", ".optimizer"])
def test_resume_takes_the_newest_complete_checkpoint(rig, suffix):
    broken = rig("ddpm", "save.every=1")
    with pytest.raises(Interrupted):
        broken.train(at_step(3, "pause"))
    newest = broken.run.checkpoints / f"step-000003{suffix}"
    newest.write_bytes(newest.read_bytes()[:-100])
    assert steps_of(broken.train().events("training")) == [0, 2]
    assert_same(broken.weights(), rig("ddpm", name="b").train().weights())


def test_a_run_whose_only_checkpoint_is_damaged_does_not_start_over_it(rig):
    rig = rig("ddpm", "train.steps=1").train()
    (rig.run.checkpoints / "step-000001.weights").write_bytes(b"?")
    with pytest.raises(Refused, match="is damaged"):
        rig.train()


def test_training_leaves_the_pictures_untouched(rig, pictures):
    before = {path: path.read_bytes() for path in pictures.rglob("*")}
    rig("ddpm", "data.flip=true").train()
    assert {path: path.read_bytes() for path in pictures.rglob("*")} == before
