"""The one training loop, for every family."""

import contextlib
import math
from collections import deque
from dataclasses import dataclass, field

import torch
from torch._dynamo.exc import TorchDynamoException

from impasto.dataset.threads import map_in_threads
from impasto.engine.batches import Batches
from impasto.engine.encoding import CacheEntryLost
from impasto.engine.link import Interrupted, RunLink
from impasto.engine.memory.shortage import is_shortage
from impasto.engine.sampling import Sampler
from impasto.engine.saving import Saver
from impasto.engine.step import Diverged, PendingResult, Training
from impasto.engine.turns import expert_count, expert_of_step, rate_of_step
from impasto.runs import events
from impasto.runs.resolve import resolved
from impasto.settings.model import Settings

_MOST_SKIPS_IN_A_ROW = 10


@dataclass(kw_only=True)
class Loop:
    settings: Settings
    batches: Batches
    take_step: Training
    saver: Saver
    sampler: Sampler
    link: RunLink
    # Steps done.
    step: int
    _validation_loss: float | None = None
    _skips_in_a_row: int = 0
    _unread: deque[tuple[int, PendingResult]] = field(default_factory=deque)

    def run(self) -> None:
        try:
            self._train()
        except (Interrupted, CacheEntryLost, RuntimeError) as reason:
            # These come between updates, where the state is whole. After others it may not be.
            is_foreseen = not isinstance(reason, RuntimeError) or is_shortage(reason)
            is_foreseen |= isinstance(reason, TorchDynamoException)
            if is_foreseen and self.take_step.is_whole:
                self._record_steps()
                self.saver.save_last(self.step, self._validation_loss, export=False)
            raise

    def _train(self) -> None:
        self._validation_loss = self.link.state().validations.get(self.step)
        if self._between_steps():
            return
        family = self.take_step.denoiser.family
        steps = range(self.step + 1, resolved(self.settings.train.steps) + 1)
        with contextlib.closing(
            map_in_threads(self.batches.training, steps, threads=1)
        ) as upcoming:
            for step, batches in zip(steps, upcoming, strict=True):
                self.link.check_interrupted()
                self.take_step.use_expert(expert_of_step(family, step))
                result = self.take_step(batches, rate_of_step(family, step))
                self.step, self._validation_loss = step, None
                self._unread.append((step, result))
                # One step stays in flight, so that the GPU never waits for the host.
                self._record_steps(leave=1 if self.take_step.denoiser.runner.use_graphs else 0)
                if self._between_steps():
                    return

    def _between_steps(self) -> bool:
        """Returns whether the run is over."""
        settings, is_last = self.settings, self.step == self.settings.train.steps
        validates = self._is_due(settings.validation.every) and self._validation_loss is None
        saves = self._is_due(settings.save.every) or self.link.take("save")
        was_asked_to_sample = self.link.take("sample")
        samples = was_asked_to_sample or (
            bool(settings.sample.every) and self._is_due(settings.sample.every)
        )
        if validates or saves or samples:
            self._record_steps()
        if validates:
            self._validate()
        if not is_last and self._validation_loss is not None and self._has_stopped_improving():
            is_last, samples = True, samples or bool(settings.sample.every)
        if is_last:
            self.saver.save_last(self.step, self._validation_loss, export=True)
        elif saves or self.saver.is_best(self._validation_loss):
            self.saver.save(self.step, self._validation_loss)
        if samples:
            self.sampler.draw(self.step, again=was_asked_to_sample)
        return is_last

    def _has_stopped_improving(self) -> bool:
        patience, best = self.settings.validation.patience, self.saver.best_step
        if not patience or best is None or self.saver.is_best(self._validation_loss):
            return False
        if sum(step > best for step in self.link.state().validations) < patience:
            return False
        self.link.notice(
            f"The run ends early: the validation loss has not fallen since step {best}. "
            "To go on, resume it with a higher validation.patience."
        )
        return True

    def _is_due(self, every: int | None) -> bool:
        is_an_end = self.step in (0, self.settings.train.steps)
        return is_an_end or bool(every and self.step % every == 0)

    def _validate(self) -> None:
        losses = []
        for expert in range(expert_count(self.take_step.denoiser.family)):
            with self.take_step.showing(expert):
                for batch in self.batches.validation(expert):
                    self.link.progress("Validating")
                    losses.append(self.take_step.denoiser.evaluate(batch))
        loss = torch.stack(losses).sum().item()
        self.link.emit(events.Validation(step=self.step, loss=loss))
        self._validation_loss = loss if math.isfinite(loss) else None
        if self._validation_loss is not None:
            return
        # One picture can overflow in fp16 while the weights are sound.
        if not torch.stack(losses).isfinite().any():
            raise Diverged(f"The validation loss at step {self.step} is not finite")
        self.link.notice(
            f"The validation loss at step {self.step} is not finite for some pictures."
        )

    def _record_steps(self, leave: int = 0) -> None:
        while len(self._unread) > leave:
            step, pending = self._unread.popleft()
            result = pending.read()
            self.link.emit(
                events.Step(
                    step=step,
                    loss=result.loss / self.batches.step_weight(step),
                    learning_rate=rate_of_step(self.take_step.denoiser.family, step),
                    gradient_norm=result.gradient_norm,
                    epoch=self.batches.epoch(step),
                    skipped=result.skipped,
                )
            )
            self._skips_in_a_row = self._skips_in_a_row + 1 if result.skipped else 0
            if self._skips_in_a_row == _MOST_SKIPS_IN_A_ROW:
                raise Diverged(f"The loss or gradient was not finite {_MOST_SKIPS_IN_A_ROW} times")
