"""Snapshots of one run, which a window can draw while another thread reads on."""

from collections.abc import Mapping
from dataclasses import dataclass

from impasto.gui.state.curves import Points, reduced
from impasto.runs import events
from impasto.runs.folder import RunFolder
from impasto.runs.state import RunWatcher, Status

_SLICE_BYTES = 256_000
_CHART_POINTS = 400


@dataclass(frozen=True, kw_only=True)
class RunView:
    run: RunFolder
    status: Status
    is_sampling: bool
    device: str | None
    step: int
    total: int | None
    progress: events.Progress | None
    seconds_per_step: float | None
    seconds_left: float | None
    # Of the latest engine, if it failed.
    failure: events.Ended | None
    losses: Points
    validations: Points
    # The steps after which validation losses no longer compare, each with what changed.
    breaks: Mapping[int, tuple[str, ...]]
    change_by_noise: str
    held_out: bool
    waiting: str | None
    samples: tuple[events.Sample, ...]
    saved_step: int | None
    best_step: int | None
    likeness: Points
    last_judgement: events.Judgement | None
    verdict: events.Verdict | None
    # The latest engine judged the run, on more pictures than training draws.
    was_judged_closely: bool
    notices: tuple[str, ...]
    log: str


class RunViewer:
    """For one thread at a time."""

    def __init__(self, run: RunFolder) -> None:
        self._watcher = RunWatcher(run)
        self._losses: Points | None = None

    def read(self) -> RunView | None:
        """Read a slice of what is new. None means that there is more: call it again."""
        watcher = self._watcher
        if watcher.poll(_SLICE_BYTES):
            self._losses = None
        if watcher.is_behind:
            return None
        state = watcher.state
        if self._losses is None:
            self._losses = reduced(state.losses, _CHART_POINTS)
        return RunView(
            run=watcher.run,
            status=state.status,
            is_sampling=bool(state.is_active and state.started and state.started.task != "train"),
            device=state.started.device if state.started else None,
            step=state.step,
            total=state.total,
            progress=state.progress,
            seconds_per_step=state.seconds_per_step,
            seconds_left=state.seconds_left,
            failure=state.ended if state.ended and state.ended.outcome == "failed" else None,
            losses=self._losses,
            validations=reduced(state.validations, _CHART_POINTS),
            breaks=dict(state.breaks),
            change_by_noise=state.change_by_noise,
            held_out=state.held_out,
            waiting=state.waiting,
            samples=tuple(state.samples.values()),
            saved_step=state.saved_step,
            best_step=state.best_step,
            likeness=reduced(
                {s: each.likeness for s, each in state.judgements.items()}, _CHART_POINTS
            ),
            last_judgement=state.judgements.get(max(state.judgements, default=0) or -1),
            verdict=state.verdict,
            was_judged_closely=state.was_judged_closely,
            notices=tuple(state.notices),
            log=watcher.run.log_tail(),
        )
