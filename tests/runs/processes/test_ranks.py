"""What is settled about several GPUs before any engine starts."""

import contextlib
import threading

import pytest

from impasto.dataset.examples.sampler import BatchSampler
from impasto.dataset.synthetic import paint_sunsets
from impasto.planning import footprint
from impasto.planning.forecast import describe_workload
from impasto.planning.planner import DeviceBudget, choose_plan
from impasto.planning.resolve import resolve, resolve_recipe
from impasto.runs.checkpoints import CheckpointMetadata, write_checkpoint
from impasto.runs.folder import RunFolder
from impasto.runs.processes import queue
from impasto.runs.starting.world_size import (
    with_same_batches,
    with_same_data_position,
    with_torchrun_ranks,
)
from impasto.settings.config_file import write_config
from impasto.settings.form import SettingsForm
from impasto.settings.overrides import (
    BadSetting,
    as_overrides,
    build_settings,
    merge,
    parse_assignments,
)
from impasto_backends.host import Host
from impasto_backends.registry import get_backend
from impasto_system.progress import SILENT
from tests.support.waiting import wait_for

WAN = "model.source=wan2.1-t2v-1.3b"


@pytest.mark.parametrize(
    ("assignments", "words"),
    [
        ("model.source=sdxl device.gpus=0,0", "each GPU once"),
        ("model.source=sdxl device.gpus=0,1 device.gpu=0", "both set"),
        ("model.source=sdxl device.ranks=2", "Only torchrun"),
        ("model.source=sdxl device.gpus=0,1 device.sequence_split=2", "cannot split"),
        ("model.source=sdxl device.gpus=0,1 train.method=full memory.stream=1", "sharded"),
        (f"{WAN} device.sequence_split=2", "number of GPUs, which is 1"),
        (f"{WAN} device.gpus=0,1,2,3,4 device.sequence_split=5", "heads .* which is 12"),
    ],
)
def test_what_cannot_work_is_refused(assignments, words):
    layer = parse_assignments(assignments.split())
    with pytest.raises(BadSetting, match=words):
        resolve_recipe(with_torchrun_ranks(layer))


def test_the_window_takes_the_gpus_as_they_are_typed():
    draft = SettingsForm(values={"device.gpus": "0, 2"})
    assert build_settings(draft.overrides()).device.gpus == (0, 2)


@pytest.mark.parametrize(
    ("job", "shared"),
    [
        ("model.source=flux1-dev train.method=full train.optimizer=adamw", ""),
        (f"{WAN} data.frames=81", "device.sequence_split=4"),
    ],
)
def test_the_planner_counts_what_is_shared(job, shared):
    card = DeviceBudget(policy=get_backend("cuda").policy(Host(), None), vram_gib=500, ram_gib=500)
    needs = []
    for gpus in ("", f"device.gpus=0,1,2,3 {shared}"):
        spec, settings = resolve_recipe(parse_assignments(f"{job} {gpus}".split()))
        work = describe_workload(spec, settings)
        plan = choose_plan(work, settings, card)
        needs.append(footprint.training_gib(work, plan))
    assert needs[0] / 4 < needs[1] < needs[0] * 0.7
    assert not any([plan.graph, plan.compile, plan.stream])


@pytest.mark.parametrize(("gpus", "batch_size", "shift"), [("0", 4, 0), ("0,1,2", 2, -3)])
def test_a_run_keeps_its_place_on_other_gpus(tiny_model, tmp_path, gpus, batch_size, shift):
    paint_sunsets(tmp_path / "pictures", 12, ((32, 32),))
    first = ["device.gpus=0,1", "train.batch_size=2", "validation.pictures=0", "train.epochs=10"]
    inputs = {
        "model": {"source": str(tiny_model("ddpm"))},
        "data": {"folders": [tmp_path / "pictures"]},
    }
    run, job = RunFolder(tmp_path / "run"), resolve(merge(inputs, parse_assignments(first)))
    assert job.settings.train.steps == 30
    write_config(run.config, job.settings)
    unused = {"family": "", "prediction": "", "data_fingerprint": "", "export_names": {}}
    write_checkpoint(
        run, CheckpointMetadata(step=9, rank=1, alpha=1, triggers=(), pictures=12, **unused), {}, {}
    )

    changes = parse_assignments([f"device.gpus={gpus}"])
    layer = with_same_batches(run, merge(as_overrides(job.settings), changes), changes)
    now = with_same_data_position(run, resolve(layer), SILENT).settings
    assert (now.train.batch_size, now.train.order_shift) == (batch_size, shift)
    order = BatchSampler(job.data.train, batch_size * now.device.replicas, seed=0)
    assert [order.batch(index + shift)[0].epoch for index in (8, 9)] == [2, 3]


def test_runs_on_shared_cards_never_wait_for_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr(RunFolder, "is_alive", lambda run: run.path.name not in served)
    served, threads, wants = [], [], {"both": "ab", "second": "b", "reversed": "ba"}

    def take_turn(name):
        with queue.acquire_devices(RunFolder(tmp_path / name), wants[name], lambda _: None):
            served.append(name)

    with contextlib.ExitStack() as running:
        running.enter_context(
            queue.acquire_devices(RunFolder(tmp_path / "first"), ["a"], lambda _: None)
        )
        for name in wants:
            threads.append(threading.Thread(target=take_turn, args=[name], daemon=True))
            threads[-1].start()
            wait_for(lambda name=name: any(p.run.path.name == name for p in queue.places()))
        assert [place.ahead for place in queue.places() if place.device == "b"] == [1, 1, 2]
        queue.move(RunFolder(tmp_path / "reversed"), 1)
        served.append("first")
    for thread in threads:
        thread.join(60)
    assert served == ["first", "both", "reversed", "second"]
