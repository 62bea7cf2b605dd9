"""The settings that follow from the number of GPUs, also when that changes as a run resumes."""

from dataclasses import replace

from impasto.dataset.examples.sampler import BatchSampler
from impasto.planning.resolve import ResolvedRun
from impasto.runs.checkpoints import last_checkpoint
from impasto.runs.folder import RunFolder
from impasto.runs.processes.ranks import Torchrun
from impasto.settings.overrides import BadSetting, Overrides, build_settings, changed, merge
from impasto.settings.resolved import ResolvedSettings
from impasto_system.progress import Reporter


def with_torchrun_ranks(overrides: Overrides) -> Overrides:
    """Set device.ranks from torchrun's world size, or unset it when not under torchrun."""
    given, torchrun = overrides.get("device", {}), Torchrun.here()
    if torchrun is None and given.get("ranks") not in (None, "auto"):
        raise BadSetting(
            "device.ranks",
            "Only torchrun sets device.ranks.",
            "Remove it, and name the GPUs in device.gpus.",
        )
    device = {"gpus": None} | given | {"ranks": torchrun.count} if torchrun else {"ranks": None}
    return merge(overrides, {"device": device})


def with_same_batches(run: RunFolder, overrides: Overrides, changes: Overrides) -> Overrides:
    """Keep the run's global batch on another number of GPUs, if it divides among them."""
    share, rest = divmod(_global_batch(run.settings()), build_settings(overrides).device.replicas)
    if rest or "batch_size" in changes.get("train", {}):
        return overrides
    return merge(overrides, {"train": {"batch_size": share}})


def with_same_data_position(run: RunFolder, job: ResolvedRun, reporter: Reporter) -> ResolvedRun:
    """Set train.order_shift, so that the run goes on at the same point of the same epoch."""
    before, now = run.settings(), job.settings
    if before.device.count == now.device.count == 1:
        return job
    step = last.step if (last := last_checkpoint(run)) else 0
    done = step * before.train.accumulation + before.train.order_shift
    place = round(done * _batches_per_epoch(now, job) / _batches_per_epoch(before, job))
    shift = place - step * now.train.accumulation
    now = changed(now, {"train": {"order_shift": shift}})
    if before.device.replicas != now.device.replicas:
        was, becomes = (_global_batch(each) * each.train.accumulation for each in (before, now))
        change = f"stays at {was}" if was == becomes else f"changes from {was} to {becomes}"
        reporter.notice(
            f"The global batch {change}, with train.batch_size = {now.train.batch_size}."
        )
    return replace(job, settings=now)


def _global_batch(settings: ResolvedSettings) -> int:
    return settings.train.batch_size * settings.device.replicas


def _batches_per_epoch(settings: ResolvedSettings, job: ResolvedRun) -> int:
    sampler = BatchSampler(job.data.train, _global_batch(settings), settings.train.seed)
    return sampler.batches_per_epoch
