"""The one training loop, for every family."""

import contextlib
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from torch._dynamo.exc import TorchDynamoException

from impasto.engine.device.oom import Replan, is_oom
from impasto.engine.encoding.cache import CacheEntryLost
from impasto.engine.judging.judge import Judge
from impasto.engine.link import Interrupted, RunLink
from impasto.engine.sampling.sampler import Sampler
from impasto.engine.training import early_stop
from impasto.engine.training.batches import Batches
from impasto.engine.training.checkpointing import Checkpointer
from impasto.engine.training.expert_schedule import expert_of_step, rate_of_step
from impasto.engine.training.trainer import Diverged, PendingResult, Trainer
from impasto.engine.training.validation import validate
from impasto.planning.judge_prompts import steps_between_judgements
from impasto.runs import events
from impasto.settings.resolved import ResolvedSettings
from impasto_system.threads import map_in_threads

_MOST_SKIPS_IN_A_ROW = 10
# These errors come between updates, as an OOM does. Any other may leave the state inconsistent.
_FORESEEN = Interrupted, CacheEntryLost, Replan, TorchDynamoException


@dataclass(kw_only=True)
class TrainingLoop:
    settings: ResolvedSettings
    batches: Batches
    trainer: Trainer
    checkpointer: Checkpointer
    sampler: Sampler
    judge: Judge
    link: RunLink
    # Told how many seconds each step took. It may raise Replan.
    after_step: Callable[[float], None]
    # Steps done.
    step: int
    _validation_loss: float | None = None
    _skips_in_a_row: int = 0
    _unread: deque[tuple[int, PendingResult]] = field(default_factory=deque)

    def run(self) -> None:
        """Train to the end. If that is cut short, save first if the weights are consistent."""
        try:
            self._train()
        except BaseException as reason:
            if (isinstance(reason, _FORESEEN) or is_oom(reason)) and self.trainer.can_save:
                self._record_steps()
                self.checkpointer.save_last(self.step, self._validation_loss)
            raise

    def _train(self) -> None:
        self._validation_loss = self.link.state().validations.get(self.step)
        if self._between_steps():
            return
        family, steps = self.trainer.family, range(self.step + 1, self.settings.train.steps + 1)
        upcoming = map_in_threads(self.batches.training, steps, threads=1)
        with contextlib.closing(upcoming):
            for step, batches in zip(steps, upcoming, strict=True):
                self.link.check_interrupted()
                self.trainer.use_expert(expert_of_step(family, step))
                began = time.monotonic()
                result = self.trainer(batches, rate_of_step(family, step))
                self.step, self._validation_loss = step, None
                self._unread.append((step, result))
                # One step stays in flight, so that the GPU never waits for the host.
                self._record_steps(leave=1 if self.trainer.uses_graphs else 0)
                seconds = time.monotonic() - began
                if self._between_steps():
                    return
                self.after_step(seconds)

    def _between_steps(self) -> bool:
        """Validate, save, sample and judge, as each is due. Return whether the run is over."""
        settings, is_last = self.settings, self.step == self.settings.train.steps
        validates = self._is_due(settings.validation.every) and self._validation_loss is None
        reviews_mix = settings.noise.mix == "adaptive" and self.batches.noise_mix.is_due(self.step)
        saves = self._is_due(settings.save.every) or self.link.take("save")
        asked_to_sample = self.link.take("sample")
        samples = asked_to_sample or (settings.sample.every and self._is_due(settings.sample.every))
        judges = self.judge.is_active and self._is_due(steps_between_judgements(settings))
        if validates or reviews_mix or saves or samples or judges:
            self._record_steps()
        if validates or reviews_mix:
            loss = validate(self.trainer, self.batches, self.link, self.step, reports=validates)
            self._validation_loss = loss if validates else self._validation_loss
        # Save before sampling, so that a failure there cannot lose the result.
        if is_last:
            self._export_last()
        elif saves:
            self.checkpointer.save(self.step, self._validation_loss)
        if samples:
            self.sampler.draw(self.step, again=asked_to_sample)
        verdict = self._judge() if judges else None
        if not is_last and (why := self._reason_to_stop(verdict)):
            self.link.notice(f"The run ends early, since {why}.")
            self._export_last()
            is_last = True
        if is_last:
            self.checkpointer.export("best")
        return is_last

    def _is_due(self, every: int) -> bool:
        is_an_end = self.step in (0, self.settings.train.steps)
        return is_an_end or (every > 0 and self.step % every == 0)

    def _export_last(self) -> None:
        self.checkpointer.save_last(self.step, self._validation_loss)
        self.checkpointer.export("last")

    def _judge(self) -> events.Verdict | None:
        verdict = self.judge.try_to_judge(self.step)
        if verdict:
            if verdict.best == self.step:
                self.checkpointer.save(self.step, self._validation_loss)
            self.link.emit(verdict)
            self.checkpointer.prune()
            self.sampler.write_grid()
        return verdict

    def _reason_to_stop(self, verdict: events.Verdict | None) -> str | None:
        if verdict:
            return early_stop.by_verdict(self.settings, self.judge.judgements, verdict)
        patience = self.settings.validation.patience
        if patience and self._validation_loss is not None and not self.judge.is_active:
            return early_stop.by_validation_loss(patience, self.link.state())
        return None

    def _record_steps(self, leave: int = 0) -> None:
        """Read the steps' results from the device and record them, but for the last `leave`."""
        while len(self._unread) > leave:
            step, pending = self._unread.popleft()
            result = pending.read()
            self.link.emit(
                events.Step(
                    step=step,
                    loss=result.loss / self.batches.step_weight(step),
                    learning_rate=rate_of_step(self.trainer.family, step),
                    gradient_norm=result.gradient_norm,
                    epoch=self.batches.epoch(step),
                    skipped=result.skipped,
                )
            )
            self._skips_in_a_row = self._skips_in_a_row + 1 if result.skipped else 0
            if self._skips_in_a_row == _MOST_SKIPS_IN_A_ROW:
                raise Diverged(f"The loss or gradient was not finite {_MOST_SKIPS_IN_A_ROW} times")
