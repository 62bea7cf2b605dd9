"""A run's state, derived from its events and its engine lock."""

import contextlib
import copy
import math
import statistics
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from impasto.runs import events
from impasto.runs.events import EventReader
from impasto.runs.folder import RunFolder
from impasto.runs.noise_mix import describe_change
from impasto.runs.processes.crash import explain_crash
from impasto.runs.verdict import best_step
from impasto_system.errors import ImpastoError

Status = Literal["new", "queued", "running"] | events.Outcome


@dataclass
class RunState:
    """All that is known of a run, built up by applying its events in order."""

    # The status of training. Sampling or judging afterwards does not change it.
    status: Status = "new"
    # The next three describe the latest engine, whatever its task.
    started: events.Started | None = None
    ended: events.Ended | None = None
    progress: events.Progress | None = None
    step: int = 0
    total: int | None = None
    plan: dict[str, Any] = field(default_factory=dict)
    losses: dict[int, float | None] = field(default_factory=dict)
    validations: dict[int, float | None] = field(default_factory=dict)
    losses_by_band: dict[int, tuple[float, ...]] = field(default_factory=dict)
    samples: dict[tuple[int, str], events.Sample] = field(default_factory=dict)
    judgements: dict[int, events.Judgement] = field(default_factory=dict)
    verdict: events.Verdict | None = None
    saved_step: int | None = None
    best_step: int | None = None
    notices: list[str] = field(default_factory=list)
    # The steps at which a change made validation losses incomparable, each with what changed.
    breaks: dict[int, tuple[str, ...]] = field(default_factory=dict)
    held_out: bool = True
    # The steps of the checkpoints that were exported, each time the run finished or was stopped.
    result_steps: set[int] = field(default_factory=set)
    # Why the running engine cannot save, and so has paused.
    waiting: str | None = None
    # Read from the run's settings, since no event carries it.
    sample_every: int | None = None
    # When the loop last took a step or began, and when it last wrote a sample.
    _stepped: float = 0
    _sampled: float | None = None
    # How long the latest round of sampling took.
    _sampling_seconds: float = 0
    # The latest gap between two steps in which other work was reported.
    _break_seconds: float = 0
    # How long the latest steps took, without sampling. A loop's first step is not timed.
    _step_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=50))
    _has_stepped: bool = False

    @property
    def is_active(self) -> bool:
        return self.started is not None and self.ended is None

    @property
    def task(self) -> events.Task | None:
        """What the latest engine was started for."""
        return self.started.task if self.started else None

    @property
    def device(self) -> str | None:
        """The name of the latest engine's device."""
        return self.started.device if self.started else None

    @property
    def is_sampling(self) -> bool:
        """Whether an engine is drawing samples or judging, outside of training."""
        return self.is_active and self.task != "train"

    @property
    def failure(self) -> ImpastoError | None:
        """Why the latest engine failed, if it did."""
        return self.ended.error if self.ended and self.ended.outcome == "failed" else None

    @property
    def last_judgement(self) -> events.Judgement | None:
        """The judgement of the highest step, unless that is the untrained model's."""
        step = max(self.judgements, default=0)
        return self.judgements[step] if step else None

    @property
    def judged_best(self) -> int | None:
        """The best step, if the run has been judged."""
        return self.best_step if self.verdict else None

    @property
    def best_or_last_step(self) -> int:
        """The step whose samples stand for the run."""
        return self.judged_best or self.step

    @property
    def change_by_noise(self) -> str:
        """How the validation loss has changed by noise level, since the last of `breaks`."""
        since = max(self.breaks, default=-1)
        bands = [self.losses_by_band[step] for step in sorted(self.validations) if step > since]
        return describe_change(bands[0], bands[-1]) if len(bands) > 1 else ""

    @property
    def was_judged_closely(self) -> bool:
        """Whether the verdict is from a separate judge task, which draws more pictures."""
        engine, verdict = self.started, self.verdict
        return bool(engine and verdict and engine.task == "judge" and verdict.time > engine.time)

    @property
    def seconds_per_step(self) -> float | None:
        """The mean step time, less the slowest and the fastest tenth, such as graph captures."""
        spans = sorted(self._step_seconds)
        cut = math.ceil(len(spans) / 10)
        # A median would not do: a run may mix steps of several sizes.
        return statistics.fmean(spans[cut:-cut]) if len(spans) >= 3 else None

    @property
    def seconds_left(self) -> float | None:
        pace = self.seconds_per_step
        if pace is None or self.total is None or self.status != "running":
            return None
        # The last step is sampled too.
        every = self.sample_every
        rounds = (self.total - 1) // every - self.step // every + 1 if every else 0
        return pace * (self.total - self.step) + rounds * self._sampling_seconds

    def snapshot(self) -> Self:
        """Return a copy that later events do not change, for another thread to read."""
        return type(self)(**{name: copy.copy(value) for name, value in vars(self).items()})

    def apply(self, event: events.Event) -> None:  # noqa: C901
        if self.waiting and not isinstance(event, events.Notice):
            self.waiting = None
            self._set_status("running")
        match event:
            case events.Step():
                self._time_step(event.time)
                self.step, self.losses[event.step], self.progress = event.step, event.loss, None
            case events.Started():
                self.started, self.ended, self.progress, self.notices = event, None, None, []
                self._set_status("running")
            case events.Queued():
                self.progress = events.Progress(stage=f"Waiting, with {event.ahead} ahead")
                self._set_status("queued")
            case events.Progress():
                self.progress = event
                self._set_status("running")
            case events.Waiting():
                self.waiting, self.progress = event.cause, None
                self._set_status("paused")
            case events.Notice():
                self.notices.append(event.message)
            case events.TrainingBegan():
                self._begin(event)
            case events.Validation():
                self.validations[event.step] = event.loss
                self.losses_by_band[event.step] = event.bands
            case events.Sample():
                self.samples[event.step, event.column] = event
                self._time_sampling(event)
            case events.Judgement():
                self.judgements = (self.judgements if event.step else {}) | {event.step: event}
            case events.Verdict():
                self.verdict = event
                self.best_step = best_step(event, self.saved_step or event.best)
                self._time_sampling(event)
            case events.CheckpointSaved():
                self.saved_step, self.best_step = event.step, event.best_step
            case events.Ended():
                self.ended, self.progress = event, None
                self._set_status(event.outcome)
                if self.status in ("finished", "stopped"):
                    self.result_steps |= set(filter(None, (self.saved_step, self.best_step)))

    def _set_status(self, status: Status) -> None:
        if self.task in (None, "train"):
            self.status = status

    def _time_sampling(self, event: events.Sample | events.Verdict) -> None:
        if self.progress is None and event.step < self.step:
            # It was finished in the background, after training had gone on.
            self._sampling_seconds = self._break_seconds
        else:
            self._sampled = event.time

    def _time_step(self, now: float) -> None:
        if self.progress:
            self._break_seconds = now - self._stepped
        if self._sampled is not None:
            self._sampling_seconds = max(0, self._sampled - self._stepped)
        if self._has_stepped:
            self._step_seconds.append(now - (self._sampled or self._stepped))
        self._stepped, self._sampled, self._has_stepped = now, None, True

    def _begin(self, event: events.TrainingBegan) -> None:
        self.step, self.total, self.plan = event.step, event.total, event.plan
        # Later steps are redone. So is step 0 of a run that starts over, maybe with other settings.
        last = event.step or -1
        self.losses = {step: loss for step, loss in self.losses.items() if step <= last}
        self.validations = {step: loss for step, loss in self.validations.items() if step <= last}
        self.samples = {key: sample for key, sample in self.samples.items() if sample.step <= last}
        self.judgements = {step: each for step, each in self.judgements.items() if step <= last}
        self.verdict = self.verdict if self.verdict and self.verdict.step <= last else None
        self.breaks = {step: why for step, why in self.breaks.items() if step < event.step}
        self.breaks |= {event.step: event.changes} if event.changes else {}
        self.held_out = event.held_out
        self._step_seconds.clear()
        self._stepped, self._sampled, self._has_stepped = event.time, None, False


class RunWatcher:
    """Follows a run from any process, whoever started it."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.state = RunState()
        self._reader = EventReader(run.events)

    @property
    def is_behind(self) -> bool:
        return self._reader.is_behind

    def poll(self, most_bytes: int | None = None) -> list[events.Event]:
        """Bring the state up to date, and return the new events."""
        news = self._read(most_bytes)
        if any(isinstance(event, events.TrainingBegan) for event in news):
            with contextlib.suppress(ImpastoError):
                self.state.sample_every = self.run.settings().sample.every
        if self.state.is_active and not self.is_behind and not self.run.is_alive():
            engine = self.state.started
            # The engine may have ended properly since the first read.
            news += self._read(None)
            if self.state.is_active and self.state.started is engine:
                news.append(events.Ended.failed(explain_crash(self.run)))
                self.state.apply(news[-1])
        return news

    def follow(self) -> Iterator[list[events.Event]]:
        """Yield the new events, which may be none, ten times a second until the engine ends."""
        while self.state.is_active:
            time.sleep(0.1)
            yield self.poll()

    def _read(self, most_bytes: int | None) -> list[events.Event]:
        news = self._reader.read(most_bytes)
        if self._reader.is_anew:
            self.state = RunState()
        for event in news:
            self.state.apply(event)
        return news


def watch(run: RunFolder) -> RunWatcher:
    """Return a watcher that has read all that the run has recorded so far."""
    watcher = RunWatcher(run)
    watcher.poll()
    return watcher


def read_state(run: RunFolder) -> RunState:
    return watch(run).state
