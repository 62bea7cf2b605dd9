"""The settings that follow from the number of GPUs, also when that changes as a run resumes."""

from dataclasses import replace

from impasto.dataset.examples.sampler import BatchSampler
from impasto.planning.resolve import ResolvedRun
from impasto.runs.checkpoints import list_checkpoints
from impasto.runs.folder import RunFolder
from impasto.runs.processes.ranks import Torchrun
from impasto.settings.overrides import (
    BadSetting,
    Overrides,
    build_settings,
    changed,
    merge,
)
from impasto.settings.resolved import (
    ResolvedSettings,
)
from impasto_system.progress import Reporter


def as_started(layer: Overrides) -> Overrides:
    """What was given, with this start's number of ranks in place of any earlier one's."""
    given, torchrun = layer.get("device", {}), Torchrun.here()
    if torchrun is None and given.get("ranks") not in (None, "auto"):
        raise BadSetting(
            "device.ranks",
            "Only torchrun sets device.ranks.",
            "Remove it, and name the GPUs in device.gpus.",
        )
    device = {"gpus": None} | given | {"ranks": torchrun.count} if torchrun else {"ranks": None}
    return merge(layer, {"device": device})


def with_same_batches(run: RunFolder, layer: Overrides, changes: Overrides) -> Overrides:
    """The run's batches are dealt out anew, where they divide among the GPUs of `layer`."""
    share, rest = divmod(_joint_batch(run.settings()), build_settings(layer).device.replicas)
    if rest or "batch_size" in changes.get("train", {}):
        return layer
    return merge(layer, {"train": {"batch_size": share}})


def with_same_place(run: RunFolder, job: ResolvedRun, reporter: Reporter) -> ResolvedRun:
    """Where the batches change, the run goes on at the same point of the same epoch."""
    before, now = run.settings(), job.settings
    if before.device.count == now.device.count == 1:
        return job
    step = max((saved.step for saved in list_checkpoints(run)), default=0)
    done = step * before.train.accumulation + before.train.order_shift
    place = round(done * _batches_per_epoch(now, job) / _batches_per_epoch(before, job))
    shift = place - step * now.train.accumulation
    now = changed(now, {"train": {"order_shift": shift}})
    if before.device.replicas != now.device.replicas:
        was, becomes = (_joint_batch(each) * each.train.accumulation for each in (before, now))
        change = f"stays at {was}" if was == becomes else f"changes from {was} to {becomes}"
        reporter.notice(
            f"The global batch {change}, with train.batch_size = {now.train.batch_size}."
        )
    return replace(job, settings=now)


def _joint_batch(settings: ResolvedSettings) -> int:
    return settings.train.batch_size * settings.device.replicas


def _batches_per_epoch(settings: ResolvedSettings, job: ResolvedRun) -> int:
    return BatchSampler(
        job.data.train, _joint_batch(settings), settings.train.seed
    ).batches_per_epoch
