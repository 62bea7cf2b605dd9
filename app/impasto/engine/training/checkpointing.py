"""Saves and restores training, and sees to it that a failing disk does not cost the run."""

import errno
import math
import shutil
import time
from collections.abc import Callable
from typing import Literal

from impasto.engine.link import RunLink
from impasto.engine.training.trainer import Diverged as Diverged
from impasto.engine.training.trainer import Trainer
from impasto.planning.judge_prompts import steps_between_judgements
from impasto.planning.optimizers import stored_bytes
from impasto.runs import events
from impasto.runs.checkpoints import (
    RESUMABLE,
    Checkpoint,
    CheckpointMetadata,
    checkpoint_path,
    kept_steps,
    list_checkpoints,
    numerics,
    prune,
    write_checkpoint,
)
from impasto.runs.folder import RunFolder
from impasto.runs.noise_mix import NoiseMix
from impasto.runs.outputs.export import adapter_name, export_warning
from impasto.runs.outputs.full_export import export_bytes
from impasto.runs.outputs.results import export_results
from impasto.runs.starting.provenance import basis_changes
from impasto.runs.verdict import best_step
from impasto.settings.resolved import (
    ResolvedSettings,
)
from impasto_system.errors import ImpastoError, Refused
from impasto_system.files import WriteFailed

# For a failure that more room would not mend.
_RETRY_SECONDS = 60


class Discarded(ImpastoError):
    def __init__(self, failure: WriteFailed) -> None:
        super().__init__(f"{failure.cause} The unsaved steps were given up.", failure.remedy)


def check_space(
    run: RunFolder, settings: ResolvedSettings, weight_count: int, precision: str = "bf16"
) -> None:
    steps, sample, train = settings.train.steps, settings.sample, settings.train
    # A judged step is saved too, if it is the best so far.
    rhythms = settings.save.every, steps_between_judgements(settings), steps
    saves = math.ceil(steps / min(filter(None, rhythms)))
    if train.method == "full":
        # The best one and the one being written.
        each = 4 if precision == "fp32" else 2
        weights = each * min(saves, settings.save.keep + 2)
        # Of the last one and of the best.
        exports = 2 * export_bytes(run, settings, each * weight_count)
    else:
        # The best one, the one being written, and two exported files.
        weights, exports = 4 * (min(saves, settings.save.keep) + 2 + 2), 0
    needed = exports + weight_count * (weights + stored_bytes(train) * min(saves, RESUMABLE + 1))
    pictures = len(sample.prompts or [""]) * sample.count
    pictures *= steps // sample.every + 2 if sample.every else 0
    needed += 2 * pictures * sample.width * sample.height
    # Checkpoints that are kept for good make no room for later ones.
    spared = {checkpoint_path(run, step) for step in kept_steps(run)}
    there = [*run.checkpoints.glob("step-*"), *run.samples.glob("step-*")]
    needed -= sum(path.stat().st_size for path in there if path not in spared)
    if needed > (free := shutil.disk_usage(run.path).free):
        raise Refused(
            f"The run needs {needed / 2**20:,.0f} MiB in {run.path}, "
            f"and {free / 2**20:,.0f} MiB are free.",
            "Free some space, choose another output folder, or lower save.keep.",
        )


class Checkpointer:
    def __init__(
        self, step: Trainer, about: CheckpointMetadata, settings: ResolvedSettings, link: RunLink
    ) -> None:
        self._training = step
        self._about, self._settings, self._link = about, settings, link
        self._saved: tuple[int, float | None] = 0, None
        # What keeps this run's losses from comparing with those of the restored checkpoint.
        self.changes: tuple[str, ...] = ()
        self.noise_mix = NoiseMix()

    def restore(self) -> int:
        """Load the newest complete checkpoint, and return its step: 0 if there is none."""
        run = self._link.run
        checkpoints = list_checkpoints(run)
        if not checkpoints:
            if damaged := sorted(run.checkpoints.glob("step-*.weights")):
                raise Refused(
                    f"{damaged[-1]} is damaged, and there is no good checkpoint beside it.",
                    "Restore it from a backup, or start a new run in another folder.",
                )
            return 0
        saved = next((each for each in checkpoints[::-1] if each.has_optimizer()), checkpoints[-1])
        if not self._training.restore(saved):
            why = "is another optimizer's" if saved.has_optimizer() else "is gone"
            self._link.notice(f"The optimizer's saved state {why}, so it starts afresh.")
        then = saved.about.model_copy(update={"numerics": self._numerics_of(saved)})
        self.changes = tuple(basis_changes(then, self._about))
        self.noise_mix = saved.about.noise_mix
        if self.changes:
            # The mix stays as it is, since later losses do not compare with the first.
            self.noise_mix = self.noise_mix.model_copy(update={"first_losses": ()})
            self._link.notice(
                f"Validation losses after step {saved.step} do not compare with earlier ones. "
                f"What has changed: {'; '.join(self.changes)}."
            )
        self._saved = saved.step, saved.about.validation_loss
        if saved is checkpoints[-1] and saved.step != self._link.state().saved_step:
            # The last engine died between writing it and saying so.
            self._announce(saved.step)
        return saved.step

    def save(self, step: int, validation_loss: float | None) -> None:
        """On a full drive it waits for room. Any other failure is left to the next save."""
        try:
            self._insist(lambda: self._write(step, validation_loss), other_failures=0)
        except WriteFailed as error:
            self._link.notice(f"{error} Training goes on, and the last good save is untouched.")

    def save_last(self, step: int, validation_loss: float | None) -> None:
        self._insist(lambda: self._write(step, validation_loss))

    def export(self, which: Literal["last", "best"]) -> None:
        link, settings = self._link, self._settings
        self._insist(lambda: export_results(link.folder_to_save_in(), settings, link, [which]))
        path = link.run.adapter(adapter_name(link.run, settings))
        last = list_checkpoints(link.run)[-1]
        if which == "last" and (warning := export_warning(last, settings, path)):
            link.notice(warning)

    def saved_steps(self) -> set[int]:
        return {saved.step for saved in list_checkpoints(self._link.run)}

    def prune(self) -> None:
        verdict = self._link.state().verdict
        prune(self._link.run, self._settings.save.keep, verdict.best if verdict else None)

    def _numerics_of(self, saved: Checkpoint) -> str | None:
        """0.1.0 had them only in its events."""
        plan = self._link.state().plan
        return saved.about.numerics or (numerics(plan) if plan else None)

    def _write(self, step: int, validation_loss: float | None) -> None:
        if step == 0:
            return
        run = self._link.folder_to_save_in()
        is_saved = step == self._saved[0] and validation_loss in (None, self._saved[1])
        if is_saved and checkpoint_path(run, step).exists():
            return
        news = {"step": step, "validation_loss": validation_loss, "noise_mix": self.noise_mix}
        about = self._about.model_copy(update=news)
        write_checkpoint(run, about, *self._training.snapshot())
        self._saved = step, validation_loss
        self._announce(step)

    def _announce(self, step: int) -> None:
        self.prune()
        best = best_step(self._link.state().verdict, step)
        self._link.emit(events.CheckpointSaved(step=step, best_step=best))

    def _insist(self, write: Callable[[], None], other_failures: float = _RETRY_SECONDS) -> None:
        """Try until there is room, or for `other_failures` seconds if the cause is another."""
        began, said, limit = time.monotonic(), None, self._settings.save.retry_seconds
        while True:
            tried = time.monotonic()
            try:
                write()
            except WriteFailed as error:
                # With no folder, nobody could see that it waits, or tell it to give up.
                can_wait = _is_for_want_of_room(error) and not self._link.is_homeless
                usual = math.inf if can_wait else other_failures
                patience = usual if limit is None or not usual else limit
                if time.monotonic() - began >= patience:
                    raise
                if str(error) != said:
                    said = str(error)
                    self._link.emit(events.Waiting(cause=error.cause))
                # Each try may write gigabytes before it fails.
                self._rest(max(1, 4 * (time.monotonic() - tried)), error)
            else:
                return

    def _rest(self, seconds: float, failure: WriteFailed) -> None:
        """A pause or a stop has to wait too, since it would lose the unsaved steps."""
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            self._link.poll()
            if self._link.take("discard"):
                raise Discarded(failure)
            time.sleep(0.1)


def _is_for_want_of_room(error: WriteFailed) -> bool:
    return getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
