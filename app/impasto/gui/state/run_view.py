"""Snapshots of one run, which the window can draw while another thread keeps reading."""

from dataclasses import dataclass

from impasto.gui.state.curves import Points, reduced
from impasto.runs.folder import RunFolder
from impasto.runs.state import RunState, RunWatcher

_SLICE_BYTES = 256_000
_CHART_POINTS = 400


@dataclass(frozen=True, kw_only=True, eq=False)
class RunView:
    """A run's state, with its curves ready for a chart, and the end of its log."""

    run: RunFolder
    state: RunState
    losses: Points
    validations: Points
    likeness: Points
    log: str

    @property
    def best_step(self) -> int | None:
        return self.state.judged_best


class RunViewer:
    """Reads a run's events in chunks. Only one thread may use it at a time."""

    def __init__(self, run: RunFolder) -> None:
        self._watcher = RunWatcher(run)
        self._view: RunView | None = None

    def read(self) -> RunView | None:
        """Return the run's view, which is the same object until it changes.

        None means that there is more to read: call it again.
        """
        watcher = self._watcher
        if watcher.poll(_SLICE_BYTES):
            self._view = None
        if watcher.is_behind:
            return None
        log = watcher.run.log_tail()
        if self._view is None or log != self._view.log:
            state = watcher.state.snapshot()
            likeness = {step: each.likeness for step, each in state.judgements.items()}
            self._view = RunView(
                run=watcher.run,
                state=state,
                losses=reduced(state.losses, _CHART_POINTS),
                validations=reduced(state.validations, _CHART_POINTS),
                likeness=reduced(likeness, _CHART_POINTS),
                log=log,
            )
        return self._view
