"""The one training loop, for every family."""

import contextlib
import time
import traceback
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
from impasto.engine.training.checkpointing import Checkpointer, Discarded
from impasto.engine.training.expert_schedule import expert_of_step, rate_of_step
from impasto.engine.training.trainer import Diverged, PendingResult, Trainer
from impasto.engine.training.validation import validate
from impasto.planning.judge_prompts import ends_by_verdict, steps_between_judgements
from impasto.runs import events
from impasto.runs.checkpoints import checkpoint_path, list_checkpoints
from impasto.settings.resolved import ResolvedSettings
from impasto_system.threads import map_in_threads

_MOST_SKIPS_IN_A_ROW = 10
# Step 0's validation and samples wait for this many steps, so that the pace shows early.
_OPENING_STEPS = 5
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
    # Verdicts that the judge has reached, and that have yet to be acted on.
    _verdicts: deque[events.Verdict] = field(default_factory=deque)
    # The step after which the untrained model is validated, sampled and judged.
    _baseline_step: int | None = None

    def run(self) -> None:
        """Train to the end. If that is cut short, save first if the weights are consistent."""
        backlog = self.link.backlog
        # Training on the CPU leaves no core idle for other work.
        with contextlib.nullcontext() if self.trainer.is_on_cpu else backlog.in_background():
            try:
                self._train()
            except BaseException as reason:
                if (isinstance(reason, _FORESEEN) or is_oom(reason)) and self.trainer.can_save:
                    self._record_steps()
                    self._catch_up_whatever_fails()
                    self.checkpointer.save_last(self.step, self._validation_loss)
                raise

    def _train(self) -> None:
        self._validation_loss = self.link.state().validations.get(self.step)
        self._baseline_step = self._plan_baseline()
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
        self.link.backlog.poll()
        self._follow_up()
        if self.step == self._baseline_step:
            self._take_baseline()
        if self.step == 0:
            return False
        settings, is_last = self.settings, self.step == self.settings.train.steps
        validates = self._is_due(settings.validation.every) and self._validation_loss is None
        reviews_mix = settings.noise.mix == "adaptive" and self.batches.noise_mix.is_due(self.step)
        saves = self._is_due(settings.save.every) or self.link.take("save")
        asked_to_sample = self.link.take("sample")
        samples = asked_to_sample or (settings.sample.every and self._is_due(settings.sample.every))
        judges = self.judge.is_active and self._is_due(steps_between_judgements(settings))
        if validates or reviews_mix or saves or samples or judges:
            self._record_steps()
            self._catch_up()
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
        verdict = self._judge(may_be_late=saves and not is_last) if judges else None
        if not is_last and (why := self._reason_to_stop(verdict)):
            self.link.notice(f"The run ends early, since {why}.")
            self._export_last()
            is_last = True
        if is_last:
            self.checkpointer.export("best")
        return is_last

    def _is_due(self, every: int) -> bool:
        return self.step == self.settings.train.steps or (every > 0 and self.step % every == 0)

    def _plan_baseline(self) -> int | None:
        """Choose when to measure the untrained model. Return None if that is past."""
        settings = self.settings
        if self.step > _OPENING_STEPS:
            return None
        is_measured = 0 in self.link.state().validations
        if not self.trainer.can_rewind:
            if self.step and not is_measured:
                self.link.notice(
                    "The untrained model had not been measured yet, and cannot be now. So the run "
                    "has no samples of step 0, and its noise levels do not adapt."
                )
            return None if self.step else 0
        intervals = settings.validation.every, settings.save.every, settings.sample.every
        if min(filter(None, (*intervals, settings.train.steps))) > _OPENING_STEPS:
            return _OPENING_STEPS
        return None if is_measured else self.step

    def _take_baseline(self) -> None:
        """Validate, sample and judge step 0. A resumed run may have done some of it."""
        self._record_steps()
        self._catch_up()
        lacks_mix = (
            self.settings.noise.mix == "adaptive" and not self.batches.noise_mix.first_losses
        )
        with self.trainer.rewound() if self.step else contextlib.nullcontext():
            if lacks_mix or 0 not in self.link.state().validations:
                validate(self.trainer, self.batches, self.link, 0, reports=True)
            if self.settings.sample.every:
                self.sampler.draw(0, again=False)
            if self.judge.is_active:
                self.judge.try_to_judge(0, self._verdicts.append)

    def _export_last(self) -> None:
        self.checkpointer.save_last(self.step, self._validation_loss)
        self.checkpointer.export("last")

    def _judge(self, may_be_late: bool) -> events.Verdict | None:
        """Judge this step. Wait for the verdict, unless nothing that it decides is still open."""
        self.judge.try_to_judge(self.step, self._verdicts.append)
        if not may_be_late or ends_by_verdict(self.settings):
            self.link.backlog.finish()
        return self._follow_up()

    def _catch_up(self) -> None:
        self.link.backlog.finish()
        self._follow_up()
        self.link.backlog.finish()

    def _catch_up_whatever_fails(self) -> None:
        """Empty the backlog before the last save, which none of its failures may prevent."""
        # This ends, since each failure takes its piece of work out of the backlog.
        while True:
            try:
                return self._catch_up()
            except Discarded:
                raise
            except Exception:
                traceback.print_exc()

    def _follow_up(self) -> events.Verdict | None:
        """Act on what the backlog has handed back. Return its verdict, if there is one."""
        self.checkpointer.settle()
        if not self._verdicts:
            return None
        verdict = self._verdicts.popleft()
        if verdict.best == self.step:
            self.checkpointer.save(self.step, self._validation_loss)
            self.link.backlog.finish()
            self.checkpointer.settle()
        if not checkpoint_path(self.link.run, verdict.best).exists():
            # Its save has failed, and must not cost the best checkpoint that there is.
            verdict = self.judge.verdict({each.step for each in list_checkpoints(self.link.run)})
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
                    rows=tuple(self.batches.row_losses(step, result.row_losses)),
                )
            )
            self._skips_in_a_row = self._skips_in_a_row + 1 if result.skipped else 0
            if self._skips_in_a_row == _MOST_SKIPS_IN_A_ROW:
                raise Diverged(f"The loss or gradient was not finite {_MOST_SKIPS_IN_A_ROW} times")
