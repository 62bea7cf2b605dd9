"""The one training loop, for every family."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from torch._dynamo.exc import TorchDynamoException

from impasto.dataset.folders.notices import counted
from impasto.engine.device.oom import Replan, is_oom
from impasto.engine.encoding.stages import CacheEntryLost
from impasto.engine.judging.judge import Judge
from impasto.engine.link import Interrupted, RunLink
from impasto.engine.sampling.sampler import Sampler
from impasto.engine.training.batches import Batches
from impasto.engine.training.checkpointing import Checkpointer
from impasto.engine.training.expert_schedule import expert_count, expert_of_step, rate_of_step
from impasto.engine.training.trainer import Diverged, PendingResult, Trainer
from impasto.planning.judge_prompts import steps_between_judgements
from impasto.runs import events
from impasto.runs.noise_mix import BANDS, NoiseMix
from impasto.runs.verdict import has_stopped_improving, judged_since_the_top
from impasto.settings.resolved import (
    ResolvedSettings,
)
from impasto_system.threads import map_in_threads

_MOST_SKIPS_IN_A_ROW = 10


@dataclass(kw_only=True)
class TrainingLoop:
    settings: ResolvedSettings
    batches: Batches
    take_step: Trainer
    saver: Checkpointer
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
        try:
            self._train()
        except (Interrupted, CacheEntryLost, Replan, RuntimeError) as reason:
            # These come between updates, where the state is whole. After others it may not be.
            is_foreseen = not isinstance(reason, RuntimeError) or is_oom(reason)
            is_foreseen |= isinstance(reason, TorchDynamoException)
            if is_foreseen and self.take_step.is_whole:
                self._record_steps()
                self.saver.save_last(self.step, self._validation_loss)
            raise

    def _train(self) -> None:
        self._validation_loss = self.link.state().validations.get(self.step)
        self._use_mix(self.saver.noise_mix)
        if self._between_steps():
            return
        family = self.take_step.denoiser.family
        steps = range(self.step + 1, self.settings.train.steps + 1)
        with contextlib.closing(
            map_in_threads(self.batches.training, steps, threads=1)
        ) as upcoming:
            for step, batches in zip(steps, upcoming, strict=True):
                self.link.check_interrupted()
                self.take_step.use_expert(expert_of_step(family, step))
                began = time.monotonic()
                result = self.take_step(batches, rate_of_step(family, step))
                self.step, self._validation_loss = step, None
                self._unread.append((step, result))
                # One step stays in flight, so that the GPU never waits for the host.
                self._record_steps(leave=1 if self.take_step.denoiser.runner.use_graphs else 0)
                seconds = time.monotonic() - began
                if self._between_steps():
                    return
                self.after_step(seconds)

    def _between_steps(self) -> bool:
        """Returns whether the run is over."""
        settings, is_last = self.settings, self.step == self.settings.train.steps
        validates = self._is_due(settings.validation.every) and self._validation_loss is None
        saves = self._is_due(settings.save.every) or self.link.take("save")
        was_asked_to_sample = self.link.take("sample")
        samples = was_asked_to_sample or (
            bool(settings.sample.every) and self._is_due(settings.sample.every)
        )
        judges = self.judge.is_working and self._is_due(steps_between_judgements(settings))
        reviews = self.settings.noise.mix == "adaptive" and self.batches.mix.is_due(self.step)
        if validates or reviews or saves or samples or judges:
            self._record_steps()
        if validates or reviews:
            self._validate(is_shown=validates)
        # The result is safe before anything is drawn.
        if is_last:
            self._export_last()
        elif saves:
            self.saver.save(self.step, self._validation_loss)
        if samples:
            self.sampler.draw(self.step, again=was_asked_to_sample)
        verdict = self._judge() if judges else None
        if not is_last and (why := self._reason_to_end(verdict)):
            self.link.notice(f"The run ends early, since {why}.")
            self._export_last()
            is_last = True
        if is_last:
            self.saver.export("best")
        return is_last

    def _export_last(self) -> None:
        self.saver.save_last(self.step, self._validation_loss)
        self.saver.export("last")

    def _judge(self) -> events.Verdict | None:
        verdict = self.judge.try_to_judge(self.step, self.saver.saved_steps() | {self.step})
        if verdict:
            if verdict.best == self.step:
                self.saver.save(self.step, self._validation_loss)
            self.link.emit(verdict)
            self.saver.prune()
            self.sampler.write_grid()
        return verdict

    def _reason_to_end(self, verdict: events.Verdict | None) -> str | None:
        judgements, patience = self.judge.judgements, self.settings.validation.patience
        if verdict and patience and judged_since_the_top(judgements) >= patience:
            return f"likeness has not risen in {counted(patience, 'judgement')}"
        if verdict and self.settings.train.until == "good":
            return (
                "it has stopped improving" if has_stopped_improving(judgements, verdict) else None
            )
        if patience and self._validation_loss is not None and not self.judge.is_working:
            state = self.link.state()
            since = max(state.breaks, default=0)
            losses = {n: x for n, x in state.validations.items() if n > since and x is not None}
            lowest = min(losses, key=losses.__getitem__, default=self.step)
            if sum(step > lowest for step in losses) >= patience:
                return f"the validation loss has not fallen since step {lowest}"
        return None

    def _is_due(self, every: int | None) -> bool:
        is_an_end = self.step in (0, self.settings.train.steps)
        return is_an_end or bool(every and self.step % every == 0)

    def _use_mix(self, mix: NoiseMix) -> None:
        if self.settings.noise.mix == "adaptive":
            self.batches.mix = self.saver.noise_mix = mix
            self.take_step.share_mix(mix)

    def _review_mix(self, bands: tuple[float, ...]) -> None:
        if not self.step:
            self._use_mix(NoiseMix(first_losses=bands))
        elif bands and self.batches.mix.is_due(self.step):
            self._use_mix(self.batches.mix.reviewed(self.step, bands))

    def _validate(self, is_shown: bool) -> None:
        losses, sums = [], [0.0] * len(BANDS)
        for expert in range(expert_count(self.take_step.denoiser.family)):
            with self.take_step.showing(expert):
                for band, batch in self.batches.validation(expert):
                    self.link.progress("Validating")
                    losses.append(self.take_step.denoiser.evaluate(batch).item())
                    sums[band] += losses[-1]
        loss = sum(sums)
        means = (each / (high - low) for each, (low, high) in zip(sums, BANDS, strict=True))
        bands = tuple(means) if self.batches.has_bands and math.isfinite(loss) else ()
        self._review_mix(bands)
        if not is_shown:
            return
        self.link.emit(events.Validation(step=self.step, loss=loss, bands=bands))
        self._validation_loss = loss if math.isfinite(loss) else None
        if self._validation_loss is not None:
            return
        # One picture can overflow in fp16 while the weights are sound.
        if not any(map(math.isfinite, losses)):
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
