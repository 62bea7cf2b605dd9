"""The reasons for which a run ends before its last step."""

from collections.abc import Sequence

from impasto.runs.events import Judgement, Verdict
from impasto.runs.state import RunState
from impasto.runs.verdict import has_stopped_improving, judged_since_the_top
from impasto.settings.resolved import ResolvedSettings
from impasto_system.text import counted


def by_verdict(
    settings: ResolvedSettings, judgements: Sequence[Judgement], verdict: Verdict
) -> str | None:
    patience = settings.validation.patience
    if patience and judged_since_the_top(judgements) >= patience:
        return f"likeness has not risen in {counted(patience, 'judgement')}"
    if settings.train.until == "good" and has_stopped_improving(judgements, verdict):
        return "it has stopped improving"
    return None


def by_validation_loss(patience: int, state: RunState) -> str | None:
    """Return why to stop, if so. Only losses since the data or the numerics last changed count."""
    since = max(state.breaks, default=0)
    losses = {n: loss for n, loss in state.validations.items() if n > since and loss is not None}
    lowest = min(losses, key=losses.__getitem__, default=0)
    if sum(step > lowest for step in losses) >= patience:
        return f"the validation loss has not fallen since step {lowest}"
    return None
