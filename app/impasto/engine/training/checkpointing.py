"""Saves and restores checkpoints, and retries so that a failing disk does not lose the run."""

import contextlib
import errno
import math
import shutil
import time
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

from impasto.engine.backlog import Outcome
from impasto.engine.link import RunLink
from impasto.engine.training.batches import Batches
from impasto.engine.training.trainer import Trainer
from impasto.models.tensors import LazyTensor, Storable
from impasto.planning.judge_prompts import steps_between_judgements
from impasto.planning.optimizers import stored_bytes
from impasto.runs import checkpoints, events
from impasto.runs.checkpoints import CheckpointMetadata, checkpoint_path, list_checkpoints
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.export import adapter_name, export_warning
from impasto.runs.outputs.full_export import export_bytes
from impasto.runs.outputs.results import export_results
from impasto.runs.starting.provenance import basis_changes
from impasto.runs.verdict import best_step
from impasto.settings.resolved import ResolvedSettings
from impasto_system.errors import ImpastoError, Refused
from impasto_system.files import WriteFailed

# How long to retry a write that failed for another reason than a full disk.
_RETRY_SECONDS = 60


class Discarded(ImpastoError):
    """The user chose to discard the unsaved steps, and not to wait for disk space."""


def check_space(
    run: RunFolder, settings: ResolvedSettings, weight_count: int, precision: str
) -> None:
    """Refuse a run whose checkpoints, exports and samples will not fit on its drive."""
    steps, sample, train = settings.train.steps, settings.sample, settings.train
    # A judged step is saved too, if it is the best so far.
    intervals = settings.save.every, steps_between_judgements(settings), steps
    saves = math.ceil(steps / min(filter(None, intervals)))
    if train.method == "full":
        model = weight_count * (4 if precision == "fp32" else 2)
        # Besides the kept ones: the best, and the one being written. Two are exported.
        needed: float = model * min(saves, settings.save.keep + 2)
        needed += 2 * export_bytes(run, settings, model)
    else:
        # Besides the kept ones: the best, the one being written, and two exported files.
        needed = weight_count * 4 * (min(saves, settings.save.keep) + 4)
    needed += weight_count * stored_bytes(train) * min(saves, checkpoints.RESUMABLE + 1)
    rounds = steps // sample.every + 2 if sample.every else 0
    pictures = len(sample.prompts or [""]) * sample.count * len(settings.sample_strengths)
    needed += 2 * rounds * pictures * sample.width * sample.height
    # Existing files count towards the need, except checkpoints that are never pruned.
    spared = {checkpoint_path(run, step) for step in checkpoints.kept_steps(run)}
    there = [*run.checkpoints.glob("step-*"), *run.samples.glob("step-*")]
    needed -= sum(path.stat().st_size for path in there if path not in spared)
    if needed > (free := shutil.disk_usage(run.path).free):
        raise Refused(
            f"The run needs {needed / 2**20:,.0f} MiB in {run.path}, "
            f"and {free / 2**20:,.0f} MiB are free.",
            "Free some space, choose another output folder, or lower save.keep.",
        )


class _Snapshot(NamedTuple):
    metadata: CheckpointMetadata
    weights: Storable
    optimizer: Storable

    @property
    def is_a_copy(self) -> bool:
        """Whether training may go on while it is written. A full fine-tune is too large to copy."""
        return not any(isinstance(each, LazyTensor) for each in self.weights.values())


class Checkpointer:
    """Stores the trainer's state and the batches' noise mix, under `metadata`."""

    def __init__(
        self, trainer: Trainer, batches: Batches, metadata: CheckpointMetadata, link: RunLink
    ) -> None:
        self._trainer, self._batches, self._link = trainer, batches, link
        self._metadata, self._settings = metadata, trainer.family.settings
        self._saved_step, self._saved_loss = 0, metadata.validation_loss
        # What the backlog failed to write.
        self._unwritten: _Snapshot | None = None

    def restore(self) -> tuple[int, tuple[str, ...]]:
        """Load the newest complete checkpoint.

        Returns its step, or 0 if there is none, and any changes that make losses incomparable.
        """
        run, state = self._link.run, self._link.state()
        if not (found := list_checkpoints(run)):
            if damaged := sorted(run.checkpoints.glob("step-*.weights")):
                raise Refused(
                    f"{damaged[-1]} is damaged, and there is no good checkpoint beside it.",
                    "Restore it from a backup, or start a new run in another folder.",
                )
            return 0, ()
        checkpoint = next((each for each in reversed(found) if each.has_optimizer()), found[-1])
        if not self._trainer.restore(checkpoint):
            why = "is another optimizer's" if checkpoint.has_optimizer() else "is gone"
            self._link.notice(f"The optimizer's saved state {why}, so it starts afresh.")
        then = checkpoint.metadata
        if not then.numerics and state.plan:
            # Version 0.1.0 recorded the numerics only in its events.
            then = then.model_copy(update={"numerics": checkpoints.numerics(state.plan)})
        self._batches.noise_mix = then.noise_mix
        if changes := tuple(basis_changes(then, self._metadata)):
            # Freeze the noise mix, since later losses do not compare with the first ones.
            self._batches.noise_mix = then.noise_mix.model_copy(update={"first_losses": ()})
            self._link.notice(
                f"Validation losses after step {then.step} do not compare with earlier ones. "
                f"What has changed: {'; '.join(changes)}."
            )
        self._saved_step, self._saved_loss = then.step, then.validation_loss
        if checkpoint is found[-1] and then.step != state.saved_step:
            # The last engine died after writing this checkpoint, before announcing it.
            self.prune()
            self._announce(then)
        return then.step, changes

    def save(self, step: int, validation_loss: float | None) -> None:
        """Take a snapshot, and write it in the background if possible. Call `settle` afterwards."""
        if (snapshot := self._snapshot(step, validation_loss)) is None:
            return
        link = self._link
        link.follow_folder()
        if not (link.backlog.is_in_background and snapshot.is_a_copy) or link.is_folder_lost:
            self._write_if_possible(snapshot)
            return

        def conclude(outcome: Outcome[None]) -> None:
            self._unwritten = snapshot
            with contextlib.suppress(WriteFailed):
                outcome()
                # The run's folder may have been renamed or deleted meanwhile.
                if checkpoint_path(link.folder_to_save_in(), step).exists():
                    self._unwritten = None
                    self._announce(snapshot.metadata)

        link.backlog.add(partial(self._store, link.run, snapshot, self._best_step()), conclude)

    def settle(self) -> None:
        """Write again what the backlog failed to, this time waiting for room if it is short."""
        snapshot, self._unwritten = self._unwritten, None
        if snapshot:
            self._link.backlog.finish()
            self._write_if_possible(snapshot)

    def save_last(self, step: int, validation_loss: float | None) -> None:
        """Save before returning, or raise WriteFailed."""
        if snapshot := self._snapshot(step, validation_loss):
            self._retry(partial(self._write, snapshot))

    def export(self, which: Literal["last", "best"]) -> None:
        link, settings = self._link, self._settings
        link.backlog.finish()
        link.announce("Saving")
        self._retry(lambda: export_results(link.folder_to_save_in(), settings, link, [which]))
        path = link.run.adapter(adapter_name(link.run, settings))
        last = list_checkpoints(link.run)[-1]
        if which == "last" and (warning := export_warning(last, settings, path)):
            link.notice(warning)

    def prune(self) -> None:
        run, keep = self._link.run, self._settings.save.keep
        work = partial(checkpoints.prune, run, keep, self._best_step())
        self._link.backlog.add(work, lambda outcome: outcome())

    def _best_step(self) -> int | None:
        verdict = self._link.state().verdict
        return verdict.best if verdict else None

    def _snapshot(self, step: int, validation_loss: float | None) -> _Snapshot | None:
        """Return the state to save, unless it is saved. Only one snapshot is ever held."""
        self._link.backlog.finish()
        self.settle()
        is_saved = step == self._saved_step and validation_loss in (None, self._saved_loss)
        if step == 0 or (is_saved and checkpoint_path(self._link.run, step).exists()):
            return None
        self._link.announce("Saving")
        mix = self._batches.noise_mix
        news = {"step": step, "validation_loss": validation_loss, "noise_mix": mix}
        return _Snapshot(self._metadata.model_copy(update=news), *self._trainer.snapshot())

    def _write_if_possible(self, snapshot: _Snapshot) -> None:
        """Write, and wait for room if the drive is full. Leave other failures to the next save."""
        try:
            self._retry(partial(self._write, snapshot), only_if_full=True)
        except WriteFailed as error:
            self._link.notice(f"{error} Training goes on, and the last good save is untouched.")

    def _write(self, snapshot: _Snapshot) -> None:
        self._store(self._link.folder_to_save_in(), snapshot, self._best_step())
        self._announce(snapshot.metadata)

    def _store(self, run: RunFolder, snapshot: _Snapshot, best: int | None) -> None:
        checkpoints.write_checkpoint(run, *snapshot)
        checkpoints.prune(run, self._settings.save.keep, best)

    def _announce(self, saved: CheckpointMetadata) -> None:
        self._saved_step, self._saved_loss = saved.step, saved.validation_loss
        best = best_step(self._link.state().verdict, saved.step)
        self._link.emit(events.CheckpointSaved(step=saved.step, best_step=best))

    def _retry(self, write: Callable[[], None], only_if_full: bool = False) -> None:
        """Retry a write until there is disk space, or for a minute after any other failure."""
        began, said, limit = time.monotonic(), None, self._settings.save.retry_seconds
        while True:
            tried = time.monotonic()
            try:
                return write()
            except WriteFailed as error:
                is_full = getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
                # With the run's folder gone, nobody could see the wait, or cancel it.
                can_wait = is_full and not self._link.is_folder_lost
                usual = math.inf if can_wait else _RETRY_SECONDS
                is_late = time.monotonic() - began >= (usual if limit is None else limit)
                if is_late or (only_if_full and not can_wait):
                    raise
                if str(error) != said:
                    said = str(error)
                    self._link.emit(events.Waiting(cause=error.cause))
                # Each try may write gigabytes before it fails.
                self._wait(max(1, 4 * (time.monotonic() - tried)), error)

    def _wait(self, seconds: float, failure: WriteFailed) -> None:
        """Sleep, unless told to discard. A pause or a stop waits too, or it would lose steps."""
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            self._link.poll()
            if self._link.take("discard"):
                cause = f"{failure.cause} The unsaved steps were given up."
                raise Discarded(cause, failure.advice, *failure.actions)
            time.sleep(0.1)
