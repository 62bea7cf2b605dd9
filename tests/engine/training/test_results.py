"""What a run has made outlives training longer, a full drive, and the loss of its folder."""

import errno
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from impasto.engine.families.base import Family
from impasto.engine.link import Interrupted
from impasto.engine.training.checkpointing import Discarded
from impasto.runs import checkpoints, history
from impasto.runs.checkpoints import list_checkpoints
from impasto.runs.folder import RunFolder
from impasto.runs.outputs import full_export
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.outputs.export import export_checkpoint
from impasto.runs.starting.provenance import read_pictures
from impasto.runs.state import read_state
from impasto_system.errors import Refused
from impasto_system.files import WriteFailed
from impasto_system.home import cache_folder, data_folder
from tests.support.rig import assert_same, at_step
from tests.support.training import Disk, steps_of

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("short_validation")]

EVERY_STEP = "save.every=1", "save.keep=1", "validation.every=0"


@pytest.mark.parametrize("method", ["lora", "full"])
def test_training_longer_keeps_the_finished_checkpoint_and_its_file(rig, method):
    first = rig("ddpm", *EVERY_STEP, "train.steps=2", f"train.method={method}").train()
    finished, weights = first.run.adapter("tiny").read_bytes(), first.weights()
    longer = rig("ddpm", *EVERY_STEP, "train.steps=5", f"train.method={method}").train()
    assert steps_of(list_checkpoints(longer.run)) == [2, 5]
    assert_same(longer.weights("2"), weights)
    earlier = longer.run.adapter("tiny", "step-000002" if method == "lora" else "earlier")
    assert earlier.read_bytes() == finished != longer.run.adapter("tiny").read_bytes()
    assert earlier.name in longer.notices()


def test_finishing_twice_at_one_step_leaves_one_result(rig):
    run = rig("ddpm", "train.steps=1").train().train().run
    assert {p.name for p in run.path.glob("*.safetensors")} == {
        "tiny.safetensors",
        "tiny-best.safetensors",
    }


def test_a_marked_checkpoint_outlives_retention_until_it_is_released(rig):
    def mark(event, link):
        if event.kind == "checkpoint" and event.step == 2:
            checkpoints.keep(link.run, 2)

    run = rig("ddpm", *EVERY_STEP).train(mark).run
    assert steps_of(list_checkpoints(run)) == [2, 4]
    checkpoints.release(run, 2)
    checkpoints.prune(run, 1, best=None)
    assert steps_of(list_checkpoints(run)) == [4]


def test_on_a_full_drive_the_run_waits_with_its_unsaved_steps(rig, monkeypatch):
    disk, seen = Disk(monkeypatch), []

    def fill_then_free(event, link):
        disk.is_full |= event.kind == "step" and event.step == 2
        if event.kind == "waiting":
            seen.append((link.state().status, link.state().step))
            link.request("pause")
            disk.is_full = False

    waited = rig("ddpm", "save.every=2", "save.retry_seconds=auto")
    with pytest.raises(Interrupted):
        waited.train(fill_then_free)
    assert seen == [("paused", 2)]
    assert find_checkpoint(waited.run).step == 2
    assert_same(waited.train().weights(), rig("ddpm", name="b").train().weights())


def test_only_the_user_ends_that_wait(rig, monkeypatch):
    disk = Disk(monkeypatch)

    def fill(event, link):
        disk.is_full |= event.kind == "step"
        if event.kind == "waiting":
            link.request("discard")

    with pytest.raises(Discarded, match="No space left"):
        rig("ddpm", "save.every=2", "save.retry_seconds=auto").train(fill)


@pytest.mark.parametrize("what", ["captions", "pictures"])
def test_the_cache_checks_for_room_before_it_encodes(rig, monkeypatch, what):
    usage, rig = shutil.disk_usage("."), rig("sd15" if what == "captions" else "ddpm")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(Refused, match=rf"Caching \d+ {what} needs .*`impasto cache clear`"):
        rig.batches()
    assert not list(cache_folder().glob("encoded/*/*/*"))


@pytest.mark.parametrize("mishap", ["renamed", "deleted"])
def test_an_engine_that_loses_its_folder_saves_and_pauses(rig, tmp_path, mishap):
    lost = rig("ddpm", "save.every=1")

    def lose(event, link):
        if event.kind == "step" and event.step == 2:
            if mishap == "renamed":
                link.run.path.rename(tmp_path / "moved")
            else:
                shutil.rmtree(link.run.path)

    with pytest.raises(Interrupted):
        lost.train(lose)
    assert not lost.run.path.exists()
    (found,) = history.known_runs()
    assert found.path.name == ("moved" if mishap == "renamed" else "run-rescued")
    assert (find_checkpoint(found).step, read_state(found).step) == (2, 2)
    assert found.settings() == lost.settings
    assert len(read_pictures(found)) == 9
    lost.run = RunFolder(found.path)
    assert_same(lost.train().weights(), rig("ddpm", name="b").train().weights())


def test_the_engine_refuses_other_base_weights(rig, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("ddpm"), tmp_path / "ddpm")
    paused = rig("ddpm", model=model)
    with pytest.raises(Interrupted):
        paused.train(at_step(2, "pause"))
    (file,) = model.glob("unet/*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["conv_out.bias"][0] += 1e-3
    save_file(tensors, file)
    with pytest.raises(Refused, match="unet weights are not those that the run began with"):
        paused.train()


def test_the_curve_breaks_where_the_data_or_the_numerics_change(rig, pictures):
    rig("ddpm", "train.steps=1").train()
    rig("ddpm", "train.steps=2").train()
    (pictures / "sunset-00003.png").unlink()
    rig("ddpm", "train.steps=3").train()
    last = rig("ddpm", "train.steps=4", precision="bf16").train()
    state = read_state(last.run)
    assert state.breaks == {
        2: ("the data or the noise settings",),
        3: ("the numerics, from fp32 to bf16",),
    }
    assert state.best_step == 4
    assert "1 missing (sunset-00003.png)" in last.notices()


def test_latents_that_were_tiled_after_an_oom_serve_no_later_run(rig, monkeypatch):
    encode = Family.encode_media

    def hungry(self, autoencoder, pixels):
        if not autoencoder.use_tiling:
            raise torch.OutOfMemoryError("HIP out of memory")
        return encode(self, autoencoder, pixels) + 1

    with monkeypatch.context() as patch:
        patch.setattr(Family, "encode_media", hungry)
        tiled = rig("sd15").batches().training(1)[0].inputs["noisy"]
    later = rig("sd15").batches().training(1)[0].inputs["noisy"]
    assert (tiled > later).all()


def test_a_fine_tune_whose_folder_did_not_fit_goes_on_with_it(rig, monkeypatch):
    write_json, failures = full_export._write_json, [OSError(errno.ENOSPC, "No space left")]

    def once_full(path, content):
        write_json(path, content)
        if failures:
            raise WriteFailed(path, failures[0]) from failures.pop()

    monkeypatch.setattr(full_export, "_write_json", once_full)
    run = rig("sd15", "train.method=full", "train.steps=1", "save.retry_seconds=auto").train().run
    assert {path.name for path in run.path.glob("tiny*")} == {
        f"tiny{tag}{end}" for tag in ("", "-best") for end in (".safetensors", "-diffusers")
    }


def test_a_fine_tune_is_not_exported_with_another_vae(rig, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("sd15"), tmp_path / "sd15")
    tuned = rig("sd15", "train.method=full", "train.steps=1", model=model).train()
    (file,) = model.glob("vae/*.safetensors")
    other = file.read_bytes()[:-4] + b"\0\0\x80\x3f"
    file.unlink()
    file.write_bytes(other)
    with pytest.raises(Refused, match="vae weights are not those"):
        export_checkpoint(find_checkpoint(tuned.run), tuned.settings, tmp_path / "x.safetensors")


def test_a_deleted_run_is_rescued_beside_its_place_if_the_data_folder_is_no_use(rig, home):
    lost = rig("ddpm")
    data_folder().mkdir(parents=True, exist_ok=True)
    (data_folder() / "runs").write_text("in the way")
    with pytest.raises(Interrupted):
        lost.train(lambda event, link: event.kind == "step" and shutil.rmtree(lost.run.path, True))
    assert list_checkpoints(RunFolder(lost.run.path.with_name("run-rescued")))
