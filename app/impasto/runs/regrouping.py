"""The settings that follow from the number of GPUs, also when that changes as a run resumes."""

from dataclasses import replace

from impasto.dataset.order import Order
from impasto.runs.checkpoints import list_checkpoints
from impasto.runs.folder import RunFolder
from impasto.runs.ranks import Torchrun
from impasto.runs.resolve import Resolved, resolved
from impasto.settings.layers import BadSetting, Layer, as_layer, build_settings, merge
from impasto.settings.model import Settings
from impasto_common.progress import Reporter


def as_started(layer: Layer, changes: Layer) -> Layer:
    """`layer` with this start's number of ranks. `changes` is the part that was given now."""
    given, torchrun = changes.get("device", {}), Torchrun.here()
    if torchrun is None and given.get("ranks") not in (None, "auto"):
        raise BadSetting(
            "device.ranks", "Only torchrun sets device.ranks.", "Name the GPUs in device.gpus."
        )
    device = {"gpus": None} | given | {"ranks": torchrun.count} if torchrun else {"ranks": None}
    return merge(layer, {"device": device})


def regrouped(run: RunFolder, job: Resolved, changes: Layer, reporter: Reporter) -> Resolved:
    """The same batches are dealt out anew where they divide; else the place in the epoch stays."""
    before, now = run.settings(), job.settings
    if before.device.count == now.device.count == 1:
        return job
    share, rest = divmod(_joint_batch(before), now.device.replicas)
    if not rest and "batch_size" not in changes.get("train", {}):
        now = build_settings(as_layer(now), {"train": {"batch_size": share}})
    step = max((saved.step for saved in list_checkpoints(run)), default=0)
    done = step * before.train.accumulation + before.train.order_shift
    place = round(done * _batches_per_epoch(now, job) / _batches_per_epoch(before, job))
    shift = place - step * now.train.accumulation
    now = build_settings(as_layer(now), {"train": {"order_shift": shift}})
    if before.device.replicas != now.device.replicas:
        was, becomes = (_joint_batch(each) * each.train.accumulation for each in (before, now))
        change = f"stays at {was}" if was == becomes else f"changes from {was} to {becomes}"
        reporter.notice(
            f"The global batch {change}, with train.batch_size = {now.train.batch_size}."
        )
    return replace(job, settings=now)


def _joint_batch(settings: Settings) -> int:
    return resolved(settings.train.batch_size) * settings.device.replicas


def _batches_per_epoch(settings: Settings, job: Resolved) -> int:
    return Order(job.data.train, _joint_batch(settings), settings.train.seed).batches_per_epoch
