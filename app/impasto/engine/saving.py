"""Saves and restores training, and sees to it that a failing disk does not cost the run."""

import math
import shutil
import time
from collections.abc import Callable

from impasto.catalog.optimizers import stored_bytes
from impasto.engine.link import RunLink
from impasto.engine.step import Diverged as Diverged
from impasto.engine.step import Training
from impasto.runs import events
from impasto.runs.checkpoints import (
    RESUMABLE,
    Description,
    best_of,
    list_checkpoints,
    prune,
    write_checkpoint,
)
from impasto.runs.export import diffusers_warning
from impasto.runs.folder import RunFolder
from impasto.runs.full_export import export_bytes
from impasto.runs.resolve import resolved
from impasto.runs.results import export_results
from impasto.settings.model import Settings
from impasto_common.errors import Refused
from impasto_common.files import WriteFailed


def check_space(
    run: RunFolder, settings: Settings, weight_count: int, precision: str = "bf16"
) -> None:
    steps, sample, train = resolved(settings.train.steps), settings.sample, settings.train
    saves = math.ceil(steps / (settings.save.every or steps))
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
    pictures = len(sample.prompts or [""]) * resolved(sample.count)
    pictures *= steps // sample.every + 2 if sample.every else 0
    needed += 2 * pictures * resolved(sample.width) * resolved(sample.height)
    kept = [*run.checkpoints.glob("step-*"), *run.samples.glob("step-*")]
    needed -= sum(path.stat().st_size for path in kept)
    if needed > (free := shutil.disk_usage(run.path).free):
        raise Refused(
            f"The run needs {needed / 2**20:,.0f} MiB in {run.path}, "
            f"and {free / 2**20:,.0f} MiB are free.",
            "Free some space, choose another output folder, or lower save.keep.",
        )


class Saver:
    def __init__(
        self, step: Training, about: Description, settings: Settings, link: RunLink
    ) -> None:
        self._training = step
        self._about, self._settings, self._link = about, settings, link
        self._saved: tuple[int, float | None] = 0, None
        self._best_loss = math.inf
        # Among those whose losses compare with this run's.
        self.best_step: int | None = None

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
        if saved.about.data_fingerprint != self._about.data_fingerprint:
            self._link.notice(
                "The data or the noise settings have changed; the run goes on with them."
            )
        elif best := best_of(checkpoints):
            self._best_loss, self.best_step = resolved(best.about.validation_loss), best.step
        self._saved = saved.step, saved.about.validation_loss
        if saved is checkpoints[-1] and saved.step != self._link.state().saved_step:
            # The last engine died between writing it and saying so.
            self._announce(saved.step)
        return saved.step

    def is_best(self, validation_loss: float | None) -> bool:
        return validation_loss is not None and validation_loss < self._best_loss

    def save(self, step: int, validation_loss: float | None) -> None:
        """A failure is reported, and the next save tries again."""
        try:
            self._write(step, validation_loss)
        except WriteFailed as error:
            self._link.notice(f"{error} Training goes on, and the last good save is untouched.")

    def save_last(self, step: int, validation_loss: float | None, export: bool) -> None:
        self._insist(lambda: self._write(step, validation_loss))
        if export:
            self._insist(lambda: export_results(self._link.run, self._settings))
            if warning := diffusers_warning(self._about):
                self._link.notice(warning)

    def _write(self, step: int, validation_loss: float | None) -> None:
        if step == 0 or (step == self._saved[0] and validation_loss in (None, self._saved[1])):
            return
        run = self._link.run
        about = self._about.model_copy(update={"step": step, "validation_loss": validation_loss})
        write_checkpoint(run, about, *self._training.snapshot())
        self._saved = step, validation_loss
        if self.is_best(validation_loss):
            self._best_loss, self.best_step = resolved(validation_loss), step
        self._announce(step)

    def _announce(self, step: int) -> None:
        best = prune(self._link.run, self._settings.save.keep)
        self._link.emit(events.Checkpoint(step=step, best_step=best.step if best else None))

    def _insist(self, write: Callable[[], None]) -> None:
        patience = self._settings.save.retry_seconds
        deadline, has_warned = time.monotonic() + patience, False
        while True:
            try:
                return write()
            except WriteFailed as error:
                if time.monotonic() >= deadline:
                    raise
                if not has_warned:
                    self._link.notice(f"{error} Impasto keeps trying for {patience} seconds.")
                has_warned = True
                time.sleep(1)
